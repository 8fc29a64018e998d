"""Runs both services for `LLM`, on an event loop in another thread, so that the caller's thread may have one too.

They share a private folder, and their link is a socket in it. The engine and the compile workers are child processes,
as under `guiderail serve`, and end with this one.
"""

import asyncio
import json
import logging
import os
import threading
from collections.abc import Callable, Coroutine, Mapping, Sequence
from contextlib import AsyncExitStack, ExitStack
from pathlib import Path
from shutil import rmtree
from tempfile import mkdtemp
from typing import Any, TypeVar

import typer

from compiler_service.service import compiler_service
from decode_service.api.errors import as_expected_error
from decode_service.api.offline import SERVED_MODEL, OfflineChat
from decode_service.servers.settings import ServiceConfig
from decode_service.service import decode_service
from guiderail.commands.arguments import call_with_flags
from guiderail.commands.common import CommandError
from guiderail.commands.services import CommonFlags, decoder_config, with_flags_of
from guiderail.http import ApiError, Json
from guiderail_shared.runtime.errors import StartupError

_IN_FLIGHT = 1_024  # Enough to keep any batch full. The other prompts are not yet tokenized.
_Result = TypeVar("_Result")

# It speaks to operators, as of a decoder that has left. Unless the program has set up logging, that is not printed.
logging.getLogger("compiler_service").addHandler(logging.NullHandler())


@with_flags_of(decoder_config, but=(*CommonFlags._fields, "api_server_count", "allowed_origins", "max_num_queued"))
def _config(context: typer.Context, **options: Any) -> ServiceConfig:
    """Turn the flags that need no network into the configuration of a decoder in the folder `context.obj`."""
    return decoder_config(data_dir=context.obj, link=f"ipc://{context.obj}/link", **options)


class InProcessServices:
    """A compiler and a decoder with no ports. Raises `ValueError` if they cannot start with these flags."""

    def __init__(self, flags: Mapping[str, Any]) -> None:
        self._loop, self._services = asyncio.new_event_loop(), AsyncExitStack()
        self._thread = threading.Thread(target=self._loop.run_forever, name="guiderail", daemon=True)
        self._process = os.getpid()
        with ExitStack() as stack:
            stack.callback(rmtree, folder := Path(mkdtemp(prefix="guiderail-")))
            self._thread.start()
            stack.callback(self._stop)
            try:
                config = call_with_flags(_config, flags, folder)
                compiler = compiler_service(data_dir=folder, link=config.link, workers=2)
                decoder = decode_service(config)  # Any download happens here, where Ctrl-C reaches it.
                self._run(self._services.enter_async_context(compiler))
                self._chat = OfflineChat(self._run(self._services.enter_async_context(decoder))[SERVED_MODEL])
            except (CommandError, StartupError) as error:
                raise ValueError(str(error)) from None
            self._opened = stack.pop_all()

    def close(self) -> None:
        """Stop the services, unless this is a fork of their process. Garbage collection may call it in any thread."""
        if threading.current_thread() is self._thread:
            threading.Thread(target=self._opened.close, daemon=False).start()
        elif os.getpid() == self._process:
            self._opened.close()

    def chat(self, bodies: Sequence[Json], on_done: Callable[[], object], *, goes_on: bool) -> list[Json | ApiError]:
        """Answer chat requests, in their order. Unless it `goes_on` past a failure, the first one is raised."""
        if os.getpid() != self._process:
            raise RuntimeError("an LLM works only in the process that made it, not in a fork")
        return self._run(self._answer_all(bodies, on_done, goes_on))

    async def _answer_all(
        self, bodies: Sequence[Json], on_done: Callable[[], object], goes_on: bool
    ) -> list[Json | ApiError]:
        results, pending = dict[int, Json | ApiError](), iter(enumerate(bodies))

        async def work() -> None:
            for index, body in pending:
                results[index] = result = await self._answer(index, body)
                if isinstance(result, ApiError) and not goes_on:
                    raise result
                on_done()

        try:
            async with asyncio.TaskGroup() as workers:
                for _ in bodies[:_IN_FLIGHT]:
                    workers.create_task(work())
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        return [results[index] for index in range(len(bodies))]

    async def _answer(self, index: int, body: Json) -> Json | ApiError:
        try:
            return await self._chat.complete(json.dumps(body).encode())
        except Exception as error:
            if not (known := as_expected_error(error)):
                raise
            return ApiError(f"prompt {index}: {known}", known.status, known.code, known.param)

    def _run(self, work: Coroutine[Any, Any, _Result]) -> _Result:
        """Wait for work on the services' loop. An interrupt cancels it."""
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()

    def _stop(self) -> None:
        async def stop() -> None:
            await self._services.aclose()
            others = asyncio.all_tasks() - {asyncio.current_task()}  # Such as a start-up that was interrupted.
            for task in others:
                if not task.cancelling():
                    task.cancel()
            await asyncio.gather(*others, return_exceptions=True)

        self._run(stop())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
