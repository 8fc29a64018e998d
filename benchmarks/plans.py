"""Compiles a schema for an engine that has no compiler service."""

from typing import Any

from compiler_service.worker import work
from compiler_service.workers import Job
from decode_service.engine.messages import Plan
from shared import Vocabulary
from shared.plan import SERVED, Source


def plan_of(schema: Any, vocabulary: Vocabulary) -> Plan:
    source = Source.of_schema(schema)
    return Plan(source.text, work(Job(source, SERVED, vocabulary=vocabulary.to_bytes(), warm_masks=1)).snapshot)
