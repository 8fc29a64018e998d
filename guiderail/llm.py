"""Runs a model inside the caller's program, for notebooks and pipelines. It needs the `serve` extra once it starts."""

import threading
import weakref
from collections.abc import Iterable, Mapping
from os import PathLike
from typing import Any, Literal, Self, overload

from guiderail import exchanges
from guiderail.client import M
from guiderail.exchanges import Prompt, Reply, Schema
from guiderail.http import ApiError


class LLM:
    """A model on the same engine as `guiderail serve`, with no ports.

    The keywords are that command's flags, such as `max_model_len=4096`. Raises `ValueError` if it cannot start.
    """

    def __init__(self, model: str | PathLike[str], **flags: Any) -> None:
        try:
            from guiderail.commands.in_process import InProcessServices
        except ModuleNotFoundError as error:
            raise ImportError(f"{error.name} is not installed; LLM needs Guiderail's 'serve' extra") from None
        self._services = InProcessServices({"model": model, **flags})
        self._closer = weakref.finalize(self, self._services.close)
        # By the time of `atexit`, Python has shut down the thread pools that the services use until they stop.
        threading._register_atexit(self._closer)  # type: ignore[attr-defined]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop the engine, and free its memory. That also happens once nothing refers to this object."""
        self._closer()

    @overload
    def generate(
        self,
        prompts: str | Iterable[Prompt],
        schema: type[M],
        *,
        return_exceptions: Literal[False] = ...,
        **fields: Any,
    ) -> list[Reply[M]]: ...

    @overload
    def generate(
        self,
        prompts: str | Iterable[Prompt],
        schema: Mapping[str, Any] | None = None,
        *,
        return_exceptions: Literal[False] = ...,
        **fields: Any,
    ) -> list[Reply[Any]]: ...

    @overload
    def generate(
        self, prompts: str | Iterable[Prompt], schema: Schema | None = None, *, return_exceptions: bool, **fields: Any
    ) -> list[Reply[Any] | ApiError]: ...

    def generate(
        self,
        prompts: str | Iterable[Prompt],
        schema: Schema | None = None,
        *,
        use_tqdm: bool = True,
        return_exceptions: bool = False,
        **fields: Any,
    ) -> list[Any]:
        """Generate a reply for each prompt, in their order. Any field of a chat request can be given as a keyword.

        A prompt that fails raises `ApiError`. With `return_exceptions`, the error takes the place of its reply.
        """
        from tqdm.auto import tqdm

        if not self._closer.alive:
            raise RuntimeError("this LLM has been closed")
        if (fields.get("n") or 1) != 1:
            raise ValueError("each prompt gets one reply; repeat a prompt to get more")
        listed = [prompts] if isinstance(prompts, str) else list(prompts)
        if any(isinstance(prompt, Mapping) for prompt in listed):
            raise TypeError("each prompt is a text or a list of messages, so put one conversation in a list of its own")
        shared = exchanges.chat_request("", schema, None, fields)
        bodies = [shared | {"messages": exchanges.messages_of(prompt)} for prompt in listed]
        with tqdm(total=len(bodies), desc="Generating", unit="prompt", disable=not use_tqdm) as bar:
            results = self._services.chat(bodies, bar.update, goes_on=return_exceptions)
        return [one if isinstance(one, ApiError) else exchanges.reply_of(one, schema) for one in results]
