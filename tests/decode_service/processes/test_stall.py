import asyncio
from types import SimpleNamespace

import pytest

from decode_service.engine.messages import EngineReady, EngineRequest, SamplingParams
from decode_service.processes.engine_client import EngineClient
from decode_service.processes.errors import EngineDeadError
from decode_service.startup.setup import RankSetup


async def test_an_engine_that_finishes_no_step_fails_its_requests_but_an_idle_one_lives(monkeypatch):
    monkeypatch.setattr("decode_service.processes.engine_client._STALL_SECONDS", 0.01)
    messages = asyncio.Queue()
    messages.put_nowait(EngineReady(SimpleNamespace(slots=1), "an engine that never steps"))
    client = EngineClient([SimpleNamespace(send=lambda _: None, receive=messages.get)])
    await client.load(RankSetup(*[None] * 6))
    await asyncio.sleep(0.05)
    assert client.is_alive
    request = EngineRequest(1, [0], SamplingParams(max_tokens=1))
    with client.running([request], lambda _: None) as events, pytest.raises(EngineDeadError):
        await events.get()
    assert "no step" in client.failure.result()
