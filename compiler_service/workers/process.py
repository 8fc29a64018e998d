"""Runs as a compile worker: takes a job, and answers with its result or a `GrammarError`."""

import gc
import logging
import os
import resource
from collections.abc import Callable
from contextlib import suppress

from compiler_service import limits
from compiler_service.compile.jobs import CompileJob, run_job
from compiler_service.errors import GrammarError
from compiler_service.workers.vocabularies import PackedJob, SentVocabularies
from guiderail_shared.grammar.source import CompileOptions, Source
from guiderail_shared.runtime.child import ParentProcess
from guiderail_shared.runtime.logs import start_logging
from guiderail_shared.tokens.vocabulary import Vocabulary

_YOUNG_OBJECTS = 20_000  # More than a usual job makes, so that they are freed before the collector looks at them.
_log = logging.getLogger("compiler_service.workers.process")


def _outcome(job: CompileJob | Callable[[], object]) -> object:
    """Run a job, and return its result or its error. No job ends the worker, since others are waiting for it."""
    try:
        return run_job(job) if isinstance(job, CompileJob) else job()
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
    parent = ParentProcess()
    start_logging()
    # One small job loads the kernels, so that no real job spends its time limit on that.
    letters = Vocabulary([b"", b"a"], [0]).to_bytes()
    run_job(
        CompileJob(
            Source.of_schema({"type": "string", "maxLength": 1}),
            CompileOptions(),
            vocabulary=letters,
            warm_masks=1,
            with_report=True,
        )
    )
    os.nice(5)  # A decoder on the same machine comes first.
    with suppress(ValueError):  # Not every system lets this be set.
        resource.setrlimit(resource.RLIMIT_DATA, (limits.WORKER_BYTES, limits.WORKER_BYTES))
    gc.freeze()  # Otherwise each full collection would walk through Numba's objects.
    gc.set_threshold(_YOUNG_OBJECTS)
    parent.send(None)
    vocabularies = SentVocabularies()
    while True:
        job = parent.inbox.get()
        parent.send(_outcome(vocabularies.unpack(job) if isinstance(job, PackedJob) else job))


if __name__ == "__main__":
    main()
