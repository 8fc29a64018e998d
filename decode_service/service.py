"""Puts the decode service together."""

import logging
import socket
import sqlite3
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from aiohttp import web
from pydantic import ValidationError

from decode_service.api.bodies import Body
from decode_service.api.preparation import Backend
from decode_service.api.prompts import Prompts
from decode_service.api.routes import InferenceApi
from decode_service.engine.messages import Hardware, Limits, Mechanisms
from decode_service.execution.client import EngineClient
from decode_service.execution.demands import check_demands
from decode_service.execution.setup import Setup
from decode_service.grammars.disk import Disk
from decode_service.grammars.plans import Identity, Plans
from decode_service.metrics import Metrics
from decode_service.model.checkpoint import Checkpoint
from decode_service.model.options import ModelOptions
from decode_service.model.tokenizer import tokenizer_file
from shared.access import NO_KEYS, Access, protect
from shared.plan import SERVED, Options
from shared.serving import FAILURE, StartupError

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Settings:
    model: str
    names: Sequence[str]  # In the API. Replies have the first.
    model_options: ModelOptions
    template_kwargs: Mapping[str, Any]  # For a request that does not set them.
    limits: Limits
    hardware: Hardware
    mechanisms: Mechanisms
    required: frozenset[str]  # The mechanisms that a flag has named.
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
    return _running(settings, Checkpoint.find(settings.model, settings.model_options, partial(_check, settings)), disk)


def _check(settings: Settings, checkpoint: Checkpoint) -> None:
    """Refuse now what would otherwise be refused after a long download."""
    check_demands(checkpoint, settings.hardware, settings.required)
    tokenizer_file(checkpoint.tokenizer_folder or checkpoint.folder)
    sampling_defaults(checkpoint)


def sampling_defaults(checkpoint: Checkpoint) -> dict[str, float]:
    """The generation config's, held to the limits of a request's own fields."""
    given = checkpoint.sampling_defaults()
    try:
        defaults = Body.model_validate(given).model_dump(include=set(given))
    except ValidationError as error:
        fault = error.errors()[0]
        cause = f"{fault['loc'][0]} cannot be {fault['input']!r}: {fault['msg']}"
        raise StartupError(f"in the generation config, {cause}; --generation-config vllm ignores the file") from None
    return defaults


@asynccontextmanager
async def _running(settings: Settings, checkpoint: Checkpoint, disk: Disk) -> AsyncIterator[web.Application]:
    metrics, (name, *aliases), defaults = Metrics(), settings.names, sampling_defaults(checkpoint)
    if defaults:
        _log.info("sampling defaults from the generation config: %s", defaults)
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
        options = settings.limits, settings.hardware, settings.mechanisms, settings.required
        capacity = await engine.load(Setup(checkpoint, vocabulary, tokenizer.backend_tokenizer, *options))
        prompts = Prompts(tokenizer, vocabulary, capacity.context, settings.template_kwargs)
        backend = Backend(name, vocabulary, prompts, plans, engine, metrics, defaults, aliases)
        app = InferenceApi(backend, settings.most_queued).application()
        protect(app, settings.access, open_paths={"/health"})
        app[FAILURE] = engine.failure
        yield app
