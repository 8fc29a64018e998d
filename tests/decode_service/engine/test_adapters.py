"""Adapters take turns in the device's slots, and that changes no reply."""

from random import Random

import numpy as np
import pytest

from decode_service.config import Capacity
from decode_service.engine.messages import EngineRequest, SamplingParams
from decode_service.engine.scheduling import adapters
from tests.support.engines import Always, Checksum, engine_of, finish, reply


class Adapted(Checksum):
    """Each adapter shifts the tokens of its rows, and so changes all logits. It lists the adapters that it loads."""

    def __init__(self):
        super().__init__()
        self.held, self.loads = {}, []

    def __call__(self, batch):
        for slot, adapter in enumerate(batch.resident.tolist(), 1):
            if adapter and self.held.get(slot) != adapter:
                self.held[slot] = adapter
                self.loads.append(adapter)
        shifts = [slot and 1000 * self.held[slot] for slot in batch.adapters.tolist()] or 0
        return super().__call__(batch._replace(tokens=batch.tokens + np.array(shifts)))


def request(number, adapter, tokens, prompt=(1, 2, 3)):
    return EngineRequest(
        number, [*prompt], SamplingParams(tokens, seed=number), cache_salt=str(adapter), adapter=adapter
    )


@pytest.mark.parametrize("seed", range(8))
def test_a_reply_is_the_same_whichever_adapters_are_beside_it(seed, monkeypatch):
    monkeypatch.setattr(adapters, "TURN", 3)
    random = Random(seed)
    requests = [request(n, random.randrange(5), random.randint(1, 20), [7] * random.randint(1, 30)) for n in range(20)]
    options = {
        "max_loras": random.randint(1, 3),
        "overlap": Always() if seed % 2 else None,
        "free_rows": 50 * (seed % 3),
    }
    engine = engine_of(Adapted(), capacity=Capacity(50, random.choice([60, 999]), 8, 16), **options)
    events = finish(engine, *requests)
    for one in requests:
        assert reply(events[one.id]) == reply(finish(engine_of(Adapted(), max_loras=1), one)[one.id])
    assert reply(finish(engine, request(0, 1, 20))[0]) != reply(finish(engine, request(0, 2, 20))[0])


def test_a_long_reply_keeps_another_adapter_out_for_one_turn_and_the_base_model_for_none():
    engine, ends = engine_of(Adapted(), max_loras=1), {}
    for one in (request(0, 1, 200), request(1, 2, 5), request(2, 0, 5)):
        engine.add(one)
    for step in range(1, 999):
        ends |= {event.id: step for event in engine.step().events if event.finish}
    assert ends == {0: 205, 1: adapters.TURN + 5, 2: 5}


def test_the_adapter_that_has_gone_unused_for_longest_leaves():
    engine = engine_of(model := Adapted(), max_loras=2)
    for adapter in (1, 2, 1, 3, 1, 2):
        finish(engine, request(0, adapter, 2))
    assert model.loads == [1, 2, 3, 2]
