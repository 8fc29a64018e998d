"""The program that a compile worker runs: take a job, answer with its result or a `GrammarError`."""

import logging
import os
import resource
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache

from compiler_service import limits, warming
from compiler_service.compiler import compile_source
from compiler_service.errors import GrammarError
from compiler_service.linking import link
from compiler_service.workers import Job, Product
from shared.cache import Cache
from shared.child import Parent
from shared.frame import Frame
from shared.logs import start_logging
from shared.plan import Options, Source
from shared.snapshot import Snapshot
from shared.vocabulary import Vocabulary

_log = logging.getLogger("compiler_service.worker")
_MASK_BYTES = 4 << 20  # Only the masks that many grammars share are worth keeping between jobs.


@lru_cache(maxsize=4)
def _vocabulary(data: bytes) -> Vocabulary:
    vocabulary = Vocabulary.from_bytes(data)
    Cache.of(vocabulary).limit = _MASK_BYTES
    return vocabulary


def work(job: Job) -> Product:
    if job.compiled is not None:
        snapshot, report = Snapshot.from_bytes(job.compiled), None
    elif job.source.kind == "frame":
        parts = {key: Snapshot.from_bytes(data) for key, data in job.parts.items()}
        snapshot, report = link(Frame.model_validate_json(job.source.text), parts), None
    else:
        snapshot = compiled = compile_source(job.source.parsed(), job.source.kind, job.options, job.documents())
        report = compiled.report.as_json() if job.with_report else None
    if job.vocabulary is not None:
        snapshot = warming.for_serving(snapshot, _vocabulary(job.vocabulary), job.warm_masks)
    return Product(snapshot.to_bytes(), report)


def _outcome(job: Job | Callable[[], object]) -> object:
    """The job's result or its refusal. No job ends the worker, since others are waiting for it."""
    try:
        return work(job) if isinstance(job, Job) else job()
    except GrammarError as error:
        return error
    except MemoryError:
        return GrammarError(f"the grammar is past the limit of {limits.WORKER_BYTES >> 20:,} MiB to compile")
    except RecursionError:
        return GrammarError("the grammar is past the limit on nesting")
    except Exception as error:  # The same source would fail again, so this is no reason for a client to retry.
        _log.exception("a job failed")
        return GrammarError(f"the compiler failed on this grammar, with {type(error).__name__}: {error}")


def main() -> None:
    parent = Parent()
    start_logging()
    # One small job loads the kernels, so that no real job spends its time limit on that.
    letters = Vocabulary([b"", b"a"], [0]).to_bytes()
    work(
        Job(
            Source.of_schema({"type": "string", "maxLength": 1}),
            Options(),
            vocabulary=letters,
            warm_masks=1,
            with_report=True,
        )
    )
    os.nice(5)  # A decoder on the same machine comes first.
    with suppress(ValueError):  # Not every system lets this be set.
        resource.setrlimit(resource.RLIMIT_DATA, (limits.WORKER_BYTES, limits.WORKER_BYTES))
    parent.send(None)
    while True:
        parent.send(_outcome(parent.inbox.get()))


if __name__ == "__main__":
    main()
