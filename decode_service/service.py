"""Puts the decode service together."""

import socket
import sqlite3
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path

from aiohttp import web

from decode_service.api.preparation import Backend
from decode_service.api.prompts import Prompts
from decode_service.api.routes import InferenceApi
from decode_service.engine.messages import Hardware, Limits, Mechanisms
from decode_service.execution.client import EngineClient
from decode_service.execution.setup import Setup
from decode_service.grammars.disk import Disk
from decode_service.grammars.plans import Identity, Plans
from decode_service.metrics import Metrics
from decode_service.model.checkpoint import Checkpoint
from shared.access import NO_KEYS, Access, protect
from shared.plan import SERVED, Options
from shared.serving import FAILURE, StartupError


@dataclass(frozen=True)
class Settings:
    model: str
    served_model_name: str | None
    limits: Limits
    hardware: Hardware
    mechanisms: Mechanisms
    data_dir: Path
    link: str
    most_queued: int
    address: str = ""  # Where it listens.
    link_key: str | None = field(default=None, repr=False)
    access: Access = NO_KEYS
    style: Options = SERVED  # How JSON is written where a request does not say.


def decode_service(settings: Settings) -> AbstractAsyncContextManager[web.Application]:
    """Any download happens here, before the event loop starts, where Ctrl-C can interrupt it."""
    try:
        disk = Disk(settings.data_dir / "grammars")
    except (OSError, sqlite3.Error) as error:
        raise StartupError(f"cannot use the data folder: {error}") from None
    checkpoint = Checkpoint.find(settings.model)
    if (context := settings.limits.context or 0) > checkpoint.context_length:
        raise StartupError(f"--max-model-len {context} is more than this model's {checkpoint.context_length} tokens")
    return _running(settings, checkpoint, disk)


@asynccontextmanager
async def _running(settings: Settings, checkpoint: Checkpoint, disk: Disk) -> AsyncIterator[web.Application]:
    metrics, name = Metrics(), settings.served_model_name or settings.model
    async with AsyncExitStack() as stack:
        engine = await stack.enter_async_context(EngineClient.start(settings.hardware.ranks, metrics.count_step))
        tokenizer, vocabulary = checkpoint.tokenizer()
        revision, plan_bytes = checkpoint.folder.name, settings.limits.grammar_bytes // 4
        identity = Identity(f"{socket.gethostname()}/{settings.address}", name, revision, vocabulary)
        stack.callback(disk.close)
        plans = Plans(
            settings.link, settings.link_key, disk, identity, metrics.count_plan_lookup, plan_bytes, settings.style
        )
        stack.push_async_callback(plans.link.stop)
        metrics.compiler_connected.set_function(plans.link.up.is_set)
        options = settings.limits, settings.hardware, settings.mechanisms
        capacity = await engine.load(Setup(checkpoint, vocabulary, tokenizer.backend_tokenizer, *options))
        prompts = Prompts(tokenizer, vocabulary, capacity.context)
        app = InferenceApi(
            Backend(name, vocabulary, prompts, plans, engine, metrics), settings.most_queued
        ).application()
        protect(app, settings.access, open_paths={"/health"})
        app[FAILURE] = engine.failure
        yield app
