"""Defines the job that a compile worker receives and the result that it returns, and runs one."""

import json
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from compiler_service.compile import warming
from compiler_service.compile.compiler import compile_source
from compiler_service.compile.frames import join_frame
from guiderail_shared.grammar.frame import Frame
from guiderail_shared.grammar.snapshot import Snapshot
from guiderail_shared.grammar.source import CompileOptions, Source
from guiderail_shared.matcher.cache import GrammarCache
from guiderail_shared.tokens.vocabulary import Vocabulary

VOCABULARIES = 4  # How many a worker keeps.
_MASK_BYTES = 4 << 20  # Only the masks that many grammars share are worth keeping between jobs.


@dataclass(frozen=True)
class CompileJob:
    """All that a compile needs, as plain values that can be sent to another process."""

    source: Source
    options: CompileOptions
    references: dict[str, str] = field(default_factory=dict)  # The text of other schemas, by URI.
    compiled: bytes | None = None  # The source's snapshot, if only warming is left to do.
    vocabulary: bytes | None = None
    warm_masks: int = 0
    with_report: bool = False
    parts: dict[str, bytes] = field(default_factory=dict)  # The snapshots that a frame joins, by snapshot key.

    def documents(self) -> dict[str, Any]:
        """Parse the referenced schemas, and return them by URI."""
        return {uri: json.loads(text) for uri, text in self.references.items()}


class CompileResult(NamedTuple):
    snapshot: bytes
    report: dict[str, Any] | None = None


@lru_cache(maxsize=VOCABULARIES)
def _vocabulary(data: bytes) -> Vocabulary:
    vocabulary = Vocabulary.from_bytes(data)
    GrammarCache.of(vocabulary).limit = _MASK_BYTES
    return vocabulary


def run_job(job: CompileJob) -> CompileResult:
    """Compile a job's source or join its frame, and prepare the snapshot for serving if it has a vocabulary."""
    if job.compiled is not None:
        snapshot, report = Snapshot.from_bytes(job.compiled), None
    elif job.source.kind == "frame":
        parts = {key: Snapshot.from_bytes(data) for key, data in job.parts.items()}
        snapshot, report = join_frame(Frame.model_validate_json(job.source.text), parts), None
    else:
        snapshot = compiled = compile_source(job.source.parsed(), job.source.kind, job.options, job.documents())
        report = compiled.report.as_json() if job.with_report else None
    if job.vocabulary is not None:
        snapshot = warming.for_serving(snapshot, _vocabulary(job.vocabulary), job.warm_masks)
    return CompileResult(snapshot.to_bytes(), report)
