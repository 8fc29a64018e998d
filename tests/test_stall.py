import asyncio
from types import SimpleNamespace

from decode_service.engine.messages import Failure, Ready
from decode_service.execution.client import EngineClient
from decode_service.execution.setup import Setup


async def test_an_engine_that_finishes_no_step_fails_its_requests_but_an_idle_one_lives(monkeypatch):
    monkeypatch.setattr("decode_service.execution.client._STALL_SECONDS", 0.01)
    messages = asyncio.Queue()
    messages.put_nowait(Ready(SimpleNamespace(slots=1), "an engine that never steps"))
    client = EngineClient([SimpleNamespace(send=lambda _: None, receive=messages.get)], "", lambda _: None)
    await client.load(Setup(*[None] * 6))
    await asyncio.sleep(0.05)
    assert client.is_alive
    with client.running([SimpleNamespace(id=1, owner=None)], lambda _: None) as events:
        assert isinstance(await events.get(), Failure)
    assert "no step" in client.failure.result()
