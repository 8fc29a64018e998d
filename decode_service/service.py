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

from decode_service.api.routes import InferenceApi
from decode_service.checkpoint.checkpoint import Checkpoint
from decode_service.checkpoint.tokenizer import tokenizer_file
from decode_service.config import CapacityConfig, FeatureConfig, HardwareConfig, ModelOptions
from decode_service.frontend.prompts.tokenizer import PromptTokenizer
from decode_service.frontend.request.bodies import Body
from decode_service.frontend.served_model import ServedModel
from decode_service.grammars.disk import DiskCache
from decode_service.grammars.store import DecoderIdentity, SnapshotStore
from decode_service.metrics.prometheus import Metrics
from decode_service.processes.engine_client import EngineClient
from decode_service.startup.flag_checks import check_flags
from decode_service.startup.setup import RankSetup
from guiderail_shared.grammar.source import SERVED, CompileOptions
from guiderail_shared.http.access import NO_KEYS, Access, protect
from guiderail_shared.http.serving import FAILURE
from guiderail_shared.runtime.errors import StartupError

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ServiceConfig:
    model: str
    names: Sequence[str]  # In the API. Replies have the first.
    model_options: ModelOptions
    template_kwargs: Mapping[str, Any]  # For a request that does not set them.
    limits: CapacityConfig
    hardware: HardwareConfig
    features: FeatureConfig
    required: frozenset[str]  # The features that a flag has named.
    data_dir: Path
    link: str
    most_queued: int
    address: str = ""  # Where it listens.
    link_key: str | None = field(default=None, repr=False)
    access: Access = NO_KEYS
    style: CompileOptions = SERVED  # How JSON is written where a request does not say.


def decode_service(settings: ServiceConfig) -> AbstractAsyncContextManager[web.Application]:
    """Any download happens here, before the event loop starts, where Ctrl-C can interrupt it."""
    try:
        disk = DiskCache(settings.data_dir / "grammars")
    except (OSError, sqlite3.Error) as error:
        raise StartupError(f"cannot use the data folder: {error}") from None
    return _running(settings, Checkpoint.find(settings.model, settings.model_options, partial(_check, settings)), disk)


def _check(settings: ServiceConfig, checkpoint: Checkpoint) -> None:
    """Refuse now what would otherwise be refused after a long download."""
    check_flags(checkpoint, settings.hardware, settings.required)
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
async def _running(settings: ServiceConfig, checkpoint: Checkpoint, disk: DiskCache) -> AsyncIterator[web.Application]:
    metrics, (name, *aliases), defaults = Metrics(), settings.names, sampling_defaults(checkpoint)
    if defaults:
        _log.info("sampling defaults from the generation config: %s", defaults)
    async with AsyncExitStack() as stack:
        engine = await stack.enter_async_context(
            EngineClient.start(settings.hardware.tensor_parallel_size, metrics.count_step)
        )
        tokenizer, vocabulary = checkpoint.tokenizer()
        revision, snapshot_bytes = checkpoint.folder.name, settings.limits.grammar_cache_bytes // 4
        identity = DecoderIdentity(f"{socket.gethostname()}/{settings.address}", name, revision, vocabulary)
        stack.callback(disk.close)
        snapshots = SnapshotStore(
            settings.link,
            settings.link_key,
            disk,
            identity,
            metrics.count_snapshot_lookup,
            snapshot_bytes,
            settings.style,
        )
        stack.push_async_callback(snapshots.link.stop)
        metrics.compiler_connected.set_function(snapshots.link.up.is_set)
        options = settings.limits, settings.hardware, settings.features, settings.required
        capacity = await engine.load(RankSetup(checkpoint, vocabulary, tokenizer.backend_tokenizer, *options))
        prompts = PromptTokenizer(tokenizer, vocabulary, capacity.max_model_len, settings.template_kwargs)
        backend = ServedModel(name, vocabulary, prompts, snapshots, engine, metrics, defaults, aliases)
        app = InferenceApi(backend, settings.most_queued).application()
        protect(app, settings.access, open_paths={"/health"})
        app[FAILURE] = engine.failure
        yield app
