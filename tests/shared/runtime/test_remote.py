"""Calls between the two ends of a real socket."""

import asyncio
import socket
from contextlib import asynccontextmanager

import pytest

from guiderail_shared.runtime.channel import Channel
from guiderail_shared.runtime.fair_semaphore import CURRENT_CALLER, FairSemaphore
from guiderail_shared.runtime.remote import Remote


@asynccontextmanager
async def connected(**offered):
    channels = [await Channel.open(one) for one in socket.socketpair()]
    ends = Remote(channels[0], {}), Remote(channels[1], offered)
    serving = [asyncio.create_task(end.serve()) for end in ends]
    try:
        yield ends[0], channels
    finally:
        for channel in channels:
            channel.close()
        await asyncio.gather(*serving)


async def test_a_call_returns_or_raises_what_it_does_there_and_knows_its_caller():
    async with connected(caller=CURRENT_CALLER.get, sleep=asyncio.sleep, number=int) as (remote, _):
        CURRENT_CALLER.set("api-key-2")
        assert await asyncio.gather(remote.call("sleep", 0.01, "late"), remote.call("caller")) == ["late", "api-key-2"]
        with pytest.raises(ValueError, match="one"):
            await remote.call("number", "one")


async def test_a_cancelled_call_is_cancelled_there():
    started, ended = asyncio.Event(), asyncio.Event()

    async def work():
        started.set()
        try:
            await asyncio.Future()
        finally:
            ended.set()

    async with connected(work=work) as (remote, _):
        calling = asyncio.create_task(remote.call("work"))
        await started.wait()
        calling.cancel()
        await asyncio.wait_for(ended.wait(), 20)


@pytest.mark.parametrize("process_ends", [False, True])
async def test_what_a_block_holds_there_is_let_go_when_the_block_or_its_process_ends(process_ends):
    semaphore = FairSemaphore(1)

    async def take_here():
        async with semaphore.take():
            pass

    async with connected(take=semaphore.take, nothing=tuple) as (remote, channels):
        async with remote.enter("take"):
            waiting = asyncio.create_task(take_here())
            await remote.call("nothing")
            assert not waiting.done()
            if process_ends:
                channels[0].close()
                await asyncio.wait_for(waiting, 20)
        await asyncio.wait_for(waiting, 20)


async def test_calls_fail_once_the_other_process_has_ended():
    async with connected(sleep=asyncio.sleep) as (remote, channels):
        calling = asyncio.create_task(remote.call("sleep", 1_000))
        await remote.call("sleep", 0)
        channels[1].close()
        for call in (calling, remote.call("sleep", 0)):
            with pytest.raises(EOFError):
                await call
