"""Keeps the LoRA adapters that a decoder serves, by name. Only the first API process has this registry.

An adapter is checked once, and copied to a file of its own under a number that is never used again. The engine reads
that file whenever it needs the adapter, so changing or deleting the original has no effect. A request that has begun
keeps its adapter, even if that is unloaded or replaced meanwhile.
"""

import asyncio
import hashlib
import itertools
import logging
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from pathlib import Path
from typing import NamedTuple

from safetensors.torch import save

from decode_service.checkpoint import peft
from decode_service.config import LoraConfig
from decode_service.frontend.errors import RequestError

_GRACE_SECONDS = 600  # The engine may hear of a request's end a step late, and no step takes this long.
_LONGEST_NAME = 256
_log = logging.getLogger(__name__)


class Adapter(NamedTuple):
    """An adapter's number for the engine, and a hash of its weights, which keeps its caches apart."""

    number: int
    digest: str


BASE_MODEL = Adapter(0, "base")


class Adapters(NamedTuple):
    """The registry's methods that any API process may call. In a secondary, they are calls to the first."""

    use: Callable[[str], AbstractAsyncContextManager[Adapter]]
    names: Callable[[], Awaitable[list[str]]]
    load: Callable[[str, str, bool], Awaitable[None]]
    unload: Callable[[str], Awaitable[None]]


class AdapterRegistry:
    """The adapters of a model that has these `shapes` and `model_names`. It starts empty."""

    def __init__(self, config: LoraConfig, shapes: peft.Shapes, model_names: Collection[str]) -> None:
        self._config, self._shapes, self._model_names = config, shapes, model_names
        self._adapters: dict[str, Adapter] = {}
        self._users = Counter[Adapter]()  # Its name counts as one.
        self._numbers, self._adding = itertools.count(1), asyncio.Lock()
        self.calls = Adapters(self.use, self.names, self.load, self.unload)

    def close(self) -> None:
        """Delete all copies, those that a killed decoder has left too."""
        for path in self._config.store.glob(self._config.path_of("[0-9]*").name):
            path.unlink(missing_ok=True)

    @asynccontextmanager
    async def use(self, name: str) -> AsyncIterator[Adapter]:
        """Keep an adapter's file for as long as a request runs."""
        adapter = self._find(name, "model")
        self._users[adapter] += 1
        try:
            yield adapter
        finally:
            self._release(adapter)

    async def names(self) -> list[str]:
        return [*self._adapters]

    async def load(self, name: str, path: str, replaces: bool) -> None:
        """Add an adapter at a client's request, from inside the folder that the operator has allowed."""
        await self.add(name, self._allowed(path), replaces=replaces)

    async def unload(self, name: str) -> None:
        """Stop serving an adapter to new requests."""
        self._check_changeable()
        self._release(self._find(name, "lora_name"))
        del self._adapters[name]
        _log.info("unloaded the adapter '%s'", name)

    async def add(self, name: str, folder: Path, *, replaces: bool = False) -> None:
        """Check an adapter against the model, and serve it under a name."""
        if not (0 < len(name) <= _LONGEST_NAME and name.isprintable()):
            raise RequestError(f"an adapter's name must have 1 to {_LONGEST_NAME} printable characters", "lora_name")
        async with self._adding:
            if name in self._model_names:
                raise RequestError(f"'{name}' is a name of the base model", "lora_name")
            if name in self._adapters and not replaces:
                raise RequestError(f"the adapter '{name}' is already loaded; load_inplace replaces it", "lora_name")
            try:
                adapter = await asyncio.to_thread(self._copy, folder, next(self._numbers))
            except ValueError as error:
                raise RequestError(f"cannot load the adapter '{name}': {error}", "lora_path") from None
            if earlier := self._adapters.get(name):
                self._release(earlier)
            self._adapters[name], self._users[adapter] = adapter, 1
        _log.info("loaded the adapter '%s', whose weights have the hash %s", name, adapter.digest[:12])

    def _copy(self, folder: Path, number: int) -> Adapter:
        data = save(peft.read_adapter(folder, self._shapes, self._config.max_lora_rank))
        self._config.store.mkdir(exist_ok=True)
        self._config.path_of(number).write_bytes(data)
        return Adapter(number, hashlib.sha256(data).hexdigest())

    def _allowed(self, path: str) -> Path:
        """Find a folder from a path that is absolute, or starts in the allowed one. No link may lead out of that."""
        root = self._check_changeable().resolve()
        try:
            is_inside = all((root / path / name).resolve().is_relative_to(root) for name in ("", *peft.FILES))
            if is_inside and (root / path).is_dir():
                return root / path
        except (OSError, RuntimeError, ValueError):  # The path is too long, loops, or has a null.
            pass
        raise RequestError(
            "lora_path must be a folder inside --allowed-lora-dir, with its files there too", "lora_path"
        )

    def _check_changeable(self) -> Path:
        if not self._config.allowed_lora_dir:
            raise RequestError("adapters can be changed only on a server with --allowed-lora-dir", code="not_allowed")
        return self._config.allowed_lora_dir

    def _find(self, name: str, param: str) -> Adapter:
        if name not in self._adapters:
            others = ", and /v1/models lists its adapters" * bool(self._adapters)
            message = f"the model '{name}' is not served here; '{next(iter(self._model_names))}' is{others}"
            raise RequestError(
                message if param == "model" else f"no adapter is called '{name}'", param, code="model_not_found"
            )
        return self._adapters[name]

    def _release(self, adapter: Adapter) -> None:
        self._users[adapter] -= 1
        if not self._users[adapter]:
            del self._users[adapter]
            asyncio.get_running_loop().call_later(_GRACE_SECONDS, self._config.path_of(adapter.number).unlink, True)
