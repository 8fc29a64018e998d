"""An engine driven step by step, with models whose logits are known."""

from collections import defaultdict

import numpy as np

from compiler_service.compile.jobs import CompileJob, run_job
from decode_service.config import Capacity
from decode_service.engine.engine import Engine
from decode_service.engine.messages import EngineRequest, KeyedSnapshot, SamplingParams
from decode_service.engine.scheduling.overlap import OverlapPolicy
from decode_service.engine.structured.mask_pool import MaskPool
from decode_service.runner.host_executor import HostExecutor
from guiderail_shared.grammar.source import CompileOptions, Source
from tests.support.matching import BYTES


class Checksum:
    """A model whose logits depend on every slot that a row reads, and which insists that each holds what it should."""

    def __init__(self):
        self.pool, self.passes = {}, []

    def __call__(self, batch):
        assert len(set(batch.slots)) == len(batch.slots)
        rows = list(zip(batch.tokens.tolist(), batch.positions, batch.starts, batch.slots, strict=True))
        for token, position, start, slot in sorted(rows, key=lambda row: row[1]):
            self.pool[slot] = (*(self.pool[batch.context[start + position - 1]] if position else ()), token)
        for _, position, start, slot in rows:
            context = batch.context[start : start + position + 1]
            assert [self.pool[each] for each in context] == [self.pool[slot][: n + 1] for n in range(position + 1)]
        self.passes.append(len(rows))
        logits = np.full((len(batch.wanted), 257), -30, np.float32)
        for row, wanted in enumerate(batch.wanted):
            logits[row, 97:100] = np.random.default_rng(self.pool[batch.slots[wanted]]).normal(size=3)
        for row, tokens in batch.narrow.items():  # Whatever was not asked for must not matter.
            logits[row, np.setdiff1d(range(257), tokens)] = 99
        return logits


class Flat:
    """A model with no preferences, so that `logit_bias` and the temperature decide."""

    def __init__(self, vocabulary=BYTES):
        self.size, self.passes = len(vocabulary), []

    def __call__(self, batch):
        self.passes.append(len(batch.tokens))
        return np.zeros((len(batch.wanted), self.size), np.float32)


class Always(OverlapPolicy):
    pays = True


def as_bytes(text):
    return list(text.encode())


def engine_of(model, vocabulary=BYTES, capacity=None, **options):
    """Make an engine whose clock stands still, so that a busy machine cannot change what is scheduled."""
    executor = HostExecutor(model, MaskPool(len(vocabulary)))
    return Engine(executor, vocabulary, capacity or Capacity(4096, 8192), **{"clock": lambda: 0, **options})


def compiled(source, kind="regex", vocabulary=BYTES, **options):
    """Compile a grammar as a worker does for a decoder."""
    source = Source.of_schema(source, kind) if kind in ("json_schema", "choice") else Source(kind=kind, text=source)
    snapshot = run_job(
        CompileJob(source, CompileOptions(**options), vocabulary=vocabulary.to_bytes(), warm_masks=1)
    ).snapshot
    return KeyedSnapshot(f"{source.text} {options}", snapshot)


def constrained(number, grammar, max_tokens, vocabulary=BYTES, *, closes=True, has_prose=False, **sampling):
    sampling = SamplingParams(max_tokens, stop_tokens=vocabulary.stop_tokens, **sampling)
    return EngineRequest(number, [1], sampling, grammar, mode="strict", closes=closes, has_prose=has_prose)


def finish(engine, *requests):
    for request in requests:
        engine.add(request)
    events = defaultdict(list)
    while not engine.is_idle:
        for event in engine.step().events:
            events[event.id].append(event)
    return events


def tokens_of(events):
    return [token for event in events for token in event.tokens]


def reply(events, vocabulary=BYTES):
    return b"".join(vocabulary.tokens[token.id] for token in tokens_of(events))
