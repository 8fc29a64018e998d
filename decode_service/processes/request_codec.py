"""Encodes requests for the way to the engine, so that a snapshot's bytes travel with its first request alone.

Each end of a channel has an LRU cache of snapshots. Both see the same keys and sizes in the same order, so they evict
alike, and the sender knows what the receiver holds without ever being told.
"""

from contextlib import suppress
from dataclasses import fields
from operator import attrgetter
from typing import Any

from cachetools import LRUCache

from decode_service.engine.messages import EngineRequest, KeyedSnapshot

EncodedRequest = list[Any]  # The values of its fields. A snapshot that the receiver holds is only its key.

_CACHE_BYTES = 16 << 20
_NAMES = [field.name for field in fields(EngineRequest)]
_SNAPSHOT, _values_of = _NAMES.index("snapshot"), attrgetter(*_NAMES)


class RequestEncoder:
    """The sender's end. All that it encodes must be decoded, in the same order."""

    def __init__(self, cache_bytes: int = _CACHE_BYTES) -> None:
        self._sizes = LRUCache[str, int](cache_bytes, int)

    def encode(self, request: EngineRequest) -> EncodedRequest:
        values = [*_values_of(request)]
        if snapshot := request.snapshot:
            if self._sizes.get(snapshot.key) is not None:
                values[_SNAPSHOT] = snapshot.key
            else:
                with suppress(ValueError):  # It is larger than the whole cache.
                    self._sizes[snapshot.key] = len(snapshot.data)
        return values


class RequestDecoder:
    """The receiver's end, for one sender."""

    def __init__(self, cache_bytes: int = _CACHE_BYTES) -> None:
        self._snapshots = LRUCache[str, KeyedSnapshot](cache_bytes, lambda snapshot: len(snapshot.data))

    def decode(self, values: EncodedRequest) -> EngineRequest:
        if isinstance(snapshot := values[_SNAPSHOT], str):
            values[_SNAPSHOT] = self._snapshots[snapshot]
        elif snapshot:
            with suppress(ValueError):
                self._snapshots[snapshot.key] = snapshot
        return EngineRequest(*values)
