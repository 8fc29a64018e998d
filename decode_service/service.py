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
    """Everything that the command line sets for a decoder."""

    model: str
    names: Sequence[str]  # The model's names in the API. Replies carry the first.
    model_options: ModelOptions
    template_kwargs: Mapping[str, Any]  # For a request that does not set them.
    limits: CapacityConfig
    hardware: HardwareConfig
    features: FeatureConfig
    required: frozenset[str]  # The features that a flag has named.
    data_dir: Path
    link: str
    max_num_queued: int
    address: str = ""  # Where it listens.
    link_key: str | None = field(default=None, repr=False)
    access: Access = NO_KEYS
    style: CompileOptions = SERVED  # How JSON is written where a request does not say.


def decode_service(config: ServiceConfig) -> AbstractAsyncContextManager[web.Application]:
    """Find the checkpoint, and return a context manager that runs the service.

    Any download happens here, before the event loop starts, where Ctrl-C can interrupt it.
    """
    try:
        disk = DiskCache(config.data_dir / "grammars")
    except (OSError, sqlite3.Error) as error:
        raise StartupError(f"cannot use the data folder: {error}") from None
    checkpoint = Checkpoint.find(config.model, config.model_options, partial(_check_before_download, config))
    return _running(config, checkpoint, disk)


def _check_before_download(config: ServiceConfig, checkpoint: Checkpoint) -> None:
    """Refuse at once what would otherwise be refused after a long download."""
    check_flags(checkpoint, config.hardware, config.required)
    tokenizer_file(checkpoint.tokenizer_folder or checkpoint.folder)
    sampling_defaults(checkpoint)


def sampling_defaults(checkpoint: Checkpoint) -> dict[str, float]:
    """Return the generation config's sampling defaults, checked against the limits of a request's own fields."""
    given = checkpoint.sampling_defaults()
    try:
        defaults = Body.model_validate(given).model_dump(include=set(given))
    except ValidationError as error:
        fault = error.errors()[0]
        cause = f"{fault['loc'][0]} cannot be {fault['input']!r}: {fault['msg']}"
        raise StartupError(f"in the generation config, {cause}; --generation-config vllm ignores the file") from None
    return defaults


@asynccontextmanager
async def _running(config: ServiceConfig, checkpoint: Checkpoint, disk: DiskCache) -> AsyncIterator[web.Application]:
    """Start the engine and the link to the compiler, and yield the application once the model is loaded."""
    metrics, (name, *aliases), defaults = Metrics(), config.names, sampling_defaults(checkpoint)
    if defaults:
        _log.info("sampling defaults from the generation config: %s", defaults)
    async with AsyncExitStack() as stack:
        engine = await stack.enter_async_context(
            EngineClient.start(config.hardware.tensor_parallel_size, metrics.count_step)
        )
        tokenizer, vocabulary = checkpoint.tokenizer()
        revision, snapshot_bytes = checkpoint.folder.name, config.limits.grammar_cache_bytes // 4
        identity = DecoderIdentity(f"{socket.gethostname()}/{config.address}", name, revision, vocabulary)
        stack.callback(disk.close)
        snapshots = SnapshotStore(
            endpoint=config.link,
            link_key=config.link_key,
            disk=disk,
            identity=identity,
            on_lookup=metrics.count_snapshot_lookup,
            memory_bytes=snapshot_bytes,
            defaults=config.style,
        )
        stack.push_async_callback(snapshots.link.stop)
        metrics.compiler_connected.set_function(snapshots.link.up.is_set)
        options = config.limits, config.hardware, config.features, config.required
        capacity = await engine.load(RankSetup(checkpoint, vocabulary, tokenizer.backend_tokenizer, *options))
        prompt_tokenizer = PromptTokenizer(tokenizer, vocabulary, capacity.max_model_len, config.template_kwargs)
        model = ServedModel(
            name=name,
            vocabulary=vocabulary,
            tokenizer=prompt_tokenizer,
            snapshots=snapshots,
            engine=engine,
            metrics=metrics,
            sampling_defaults=defaults,
            aliases=aliases,
        )
        app = InferenceApi(model, config.max_num_queued).application()
        protect(app, config.access, open_paths={"/health"})
        app[FAILURE] = engine.failure
        yield app
