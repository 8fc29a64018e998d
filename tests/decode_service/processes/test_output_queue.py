import asyncio

import pytest

from decode_service.engine.messages import (
    EngineRequest,
    FinishReason,
    OutputToken,
    RequestOutput,
    SamplingParams,
)
from decode_service.processes.errors import GenerationError
from decode_service.processes.output_queue import OutputQueue


def queue_of(sent=None, **options):
    requests = [EngineRequest(number, [0], SamplingParams(max_tokens=1), group=7) for number in range(2)]
    return OutputQueue(requests, (sent if sent is not None else []).append, lambda _: None, **options)


def output(number, ids, finish=None):
    return RequestOutput(number, [*map(OutputToken, ids)], 0, finish, False)


async def test_what_waits_for_a_choice_is_joined_and_a_failure_comes_last():
    queue = queue_of(on_output=(seen := []).append)
    queue.put(output(0, [1]))
    queue.put(output(1, [2]))
    queue.fail(GenerationError("it failed"))
    queue.put(output(0, [3, 4], FinishReason.STOP))
    assert [await queue.get() for _ in range(2)] == [output(0, [1, 3, 4], FinishReason.STOP), output(1, [2])]
    with pytest.raises(GenerationError, match="it failed"):
        await queue.get()
    assert seen == [output(0, [1]), output(1, [2]), output(0, [3, 4], FinishReason.STOP)]


async def wakes(queue, event):
    reading = asyncio.create_task(queue.get())
    await asyncio.sleep(0)
    (queue.fail if isinstance(event, GenerationError) else queue.put)(event)
    await asyncio.sleep(0)
    reading.cancel()
    await asyncio.gather(reading, return_exceptions=True)
    return not reading.cancelled()


async def test_a_reader_with_nothing_urgent_sleeps_until_an_end_or_a_batch():
    events = output(0, [1]), output(0, [1], FinishReason.STOP), output(0, range(1_000)), GenerationError()
    assert [await wakes(queue_of(is_urgent=False), event) for event in events] == [False, True, True, True]
    assert await wakes(queue_of(), output(0, [1]))


async def test_choices_are_paused_until_their_backlog_has_been_read():
    queue = queue_of(sent := [])
    for number in (0, 1):
        queue.put(output(number, range(5_000)))
    await queue.get()
    assert [pause.is_paused for pause in sent] == [True]
    await queue.get()
    assert [pause.is_paused for pause in sent] == [True, False]
