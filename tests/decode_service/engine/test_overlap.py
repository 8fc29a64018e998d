"""The order of the engine's work around a device, and what it does when the device has no memory."""

from random import Random

import pytest
import torch

from decode_service.checkpoint.checkpoint import Checkpoint
from decode_service.config import Capacity
from decode_service.engine.engine import Engine
from decode_service.engine.messages import EngineRequest, RequestFailure, SamplingParams
from decode_service.engine.scheduling.overlap import OverlapPolicy
from decode_service.engine.structured.mask_pool import MaskPool
from decode_service.kernels.reference import TorchKernels
from decode_service.runner.host_executor import HostExecutor
from tests.support.devices import DEVICE, device_engine
from tests.support.engines import Always, Checksum, Flat, as_bytes, compiled, constrained, engine_of, finish, reply
from tests.support.matching import BYTES


class Recording(HostExecutor):
    def __init__(self):
        super().__init__(Flat(), MaskPool(len(BYTES)))
        self.calls, self.passes = [], 0

    def launch(self, batch):
        launched, number, self.passes = super().launch(batch), self.passes, self.passes + 1
        sample, wait = launched.sample, launched.wait
        self.calls.append(f"launch {number}")
        launched.sample = lambda rows: self.calls.append(f"sample {number}") or sample(rows)
        launched.wait = lambda: self.calls.append(f"wait {number}") or wait()
        return launched


@pytest.mark.parametrize(
    ("overlap", "calls"),
    [
        (None, "launch 0, sample 0, wait 0, launch 1, sample 1, wait 1, launch 2, sample 2, wait 2"),
        (Always(), "launch 0, sample 0, launch 1, wait 0, sample 1, launch 2, wait 1, sample 2, wait 2"),
    ],
)
def test_each_step_has_one_wait_and_with_overlap_the_next_is_queued_before_it(overlap, calls):
    engine = Engine(device := Recording(), BYTES, Capacity(64, 64), overlap=overlap)
    assert len(reply(finish(engine, constrained(0, compiled("[ab]{3}"), 3))[0])) == 3
    assert ", ".join(device.calls) == calls


def test_a_sequence_that_runs_ahead_still_gets_drafts():
    engine = engine_of(model := Flat(), free_rows=8, overlap=Always())
    assert reply(finish(engine, EngineRequest(0, [1], SamplingParams(600, logit_bias={97: 100})))[0]) == b"a" * 600
    assert len(model.passes) < 100


@pytest.mark.parametrize(("host", "foreseen", "pays"), [(1, 10, True), (1, 5, False), (6, 5, True), (12, 0, True)])
def test_running_ahead_pays_while_the_hosts_time_exceeds_the_share_lost(host, foreseen, pays):
    now = [0]
    overlap = OverlapPolicy(lambda: now[0])
    for _ in range(30):
        now[0] += host
        with overlap.waiting(launched=now[0]):
            now[0] += 10
        overlap.count(foreseen, 10)
    assert overlap.pays == pays


@pytest.mark.parametrize("overlap", [None, Always()])
def test_out_of_memory_shrinks_the_steps_and_fails_only_a_request_that_never_fits(overlap):
    checksum, random = Checksum(), Random(0)

    def model(batch):
        if len(batch.tokens) > 10 or batch.positions.max() > 50:
            checksum.pool |= dict.fromkeys(batch.slots, ("half written",))
            raise MemoryError
        return checksum(batch)

    prompts = [[1] * 20 + random.choices(b"abc", k=length) for length in (3, 5, 40, 2, 9)]
    requests = [
        EngineRequest(n, prompt, SamplingParams(15), compiled("(a|bcc)*") if n % 2 else None)
        for n, prompt in enumerate(prompts)
    ]
    engine = engine_of(model, capacity=Capacity(100, 400, max_num_batched_tokens=64), encode=as_bytes, overlap=overlap)
    events = finish(engine, *requests)
    assert events.pop(2) == [RequestFailure(2, "the device ran out of memory, even with this request alone")]
    expected = finish(engine_of(Checksum(), encode=as_bytes), *requests)
    assert {n: reply(own) for n, own in events.items()} == {n: reply(expected[n]) for n in (0, 1, 3, 4)}
    engine.scheduler.cache.audit([])


def test_steps_grow_again_once_memory_has_been_calm():
    flat, errors = Flat(), [MemoryError()]

    def model(batch):
        if errors:
            raise errors.pop()
        return flat(batch)

    engine = engine_of(model, capacity=Capacity(4096, 8192, max_num_batched_tokens=64))
    for token, max_tokens in ((1, 1), (2, 1100), (3, 1)):
        finish(engine, EngineRequest(0, [token] * 64, SamplingParams(max_tokens)))
    assert flat.passes[:4] + flat.passes[-1:] == [32, 32, 32, 32, 64]


def test_torchs_out_of_memory_error_reaches_the_engine(tiny_model, monkeypatch):
    checkpoint, kernels = Checkpoint.find(str(tiny_model)), TorchKernels(DEVICE, torch.float32)
    request = EngineRequest(0, [*range(30)], SamplingParams(4))
    expected, activation = finish(device_engine(checkpoint, kernels)[0], request), kernels.act_and_mul

    def scarce(gate_up, kind):
        if len(gate_up) > 8:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return activation(gate_up, kind)

    monkeypatch.setattr(kernels, "act_and_mul", scarce)
    assert reply(finish(device_engine(checkpoint, kernels)[0], request)[0]) == reply(expected[0])
