"""Compiles a schema for an engine that has no compiler service."""

from typing import Any

from compiler_service.compile.jobs import CompileJob, run_job
from decode_service.engine.messages import KeyedSnapshot
from guiderail_shared import Vocabulary
from guiderail_shared.grammar.source import SERVED, Source


def snapshot_of(schema: Any, vocabulary: Vocabulary) -> KeyedSnapshot:
    source = Source.of_schema(schema)
    return KeyedSnapshot(
        source.text, run_job(CompileJob(source, SERVED, vocabulary=vocabulary.to_bytes(), warm_masks=1)).snapshot
    )
