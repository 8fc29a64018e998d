"""Lists the connected decoders and what they hold. The list is in SQL, so each compiler sees the others' too."""

import time
from collections.abc import Set
from typing import Any, NamedTuple

from sqlalchemy import Connection, bindparam, delete, exists, insert, select, update

from compiler_service.registry.queries import Queries
from compiler_service.registry.tables import decoders, holdings

_ABSENT_SECONDS = 15  # A decoder that its compiler has not vouched for since then is not listed.


class RosterEntry(NamedTuple):
    """A decoder's row in the roster."""

    connection: str
    id: str
    model: str
    revision: str
    sequence: int | None  # The last change that it has acknowledged.
    pending: int  # Snapshots that it has yet to be pushed.


def record(connection: Connection, decoder: RosterEntry, held: Set[str], recorded: Set[str]) -> None:
    """Write a decoder's entry, and the digests that it holds. `recorded` is what the last call gave as `held`."""
    row, now = decoder._asdict(), time.time()
    this = decoders.c.connection == decoder.connection
    if not connection.execute(update(decoders).where(this).values(**row, seen=now)).rowcount:
        connection.execute(delete(decoders).where(decoders.c.seen < now - _ABSENT_SECONDS))
        connection.execute(insert(decoders).values(**row, seen=now))
        recorded = set()
    # A commit may have succeeded without its writer hearing so, and so each row is removed before it is added.
    if changed := [{"changed": digest} for digest in held ^ recorded]:
        ours = holdings.c.connection == decoder.connection, holdings.c.digest == bindparam("changed")
        connection.execute(delete(holdings).where(*ours), changed)
    if added := [{"connection": decoder.connection, "digest": digest} for digest in held - recorded]:
        connection.execute(insert(holdings), added)


def remove(connection: Connection, name: str) -> None:
    """Remove the entry of the connection with this name."""
    connection.execute(delete(decoders).where(decoders.c.connection == name))


def listing(connection: Connection, digest: str | None = None) -> list[dict[str, Any]]:
    """List the decoders that were seen lately. With a digest, each entry says whether it holds that snapshot."""
    holds = exists().where(holdings.c.connection == decoders.c.connection, holdings.c.digest == (digest or ""))
    query = select(decoders, holds.label("holds")).where(decoders.c.seen >= time.time() - _ABSENT_SECONDS)
    newest = {row.id: row for row in connection.execute(query.order_by(decoders.c.seen))}
    sequence = Queries(connection).sequence()
    return [
        {
            "id": row.id,
            "model": row.model,
            "revision": row.revision,
            "in_step": row.sequence == sequence and not row.pending,
            "pending": row.pending,
            **({"holds": bool(row.holds)} if digest else {}),
        }
        for _, row in sorted(newest.items())
    ]
