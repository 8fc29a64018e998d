"""Puts the decode service together."""

import logging
import socket
import sqlite3
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, closing
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from aiohttp import web
from pydantic import ValidationError

from decode_service.api.body_reader import byte_budget
from decode_service.checkpoint.checkpoint import Checkpoint, find_adapter
from decode_service.checkpoint.tokenizer import tokenizer_file
from decode_service.frontend.adapters import AdapterRegistry
from decode_service.frontend.errors import RequestError
from decode_service.frontend.request.bodies import Body
from decode_service.grammars.disk import DiskCache
from decode_service.grammars.store import DecoderIdentity, SnapshotStore
from decode_service.metrics.gathering import Gatherer
from decode_service.metrics.prometheus import Metrics
from decode_service.metrics.tally import Tally
from decode_service.processes.engine_client import EngineClient
from decode_service.servers.application import Parts, application
from decode_service.servers.secondary_pool import SecondaryPool
from decode_service.servers.settings import ServerSetup, ServiceConfig
from decode_service.startup.flag_checks import check_flags
from decode_service.startup.setup import RankSetup
from guiderail_shared.http.serving import SECONDARIES
from guiderail_shared.runtime.errors import StartupError

_log = logging.getLogger(__name__)


def decode_service(config: ServiceConfig) -> AbstractAsyncContextManager[web.Application]:
    """Find the checkpoint, and return a context manager that runs the service.

    Any download happens here, before the event loop starts, where Ctrl-C can interrupt it.
    """
    try:
        disk = DiskCache(config.data_dir / "grammars")
    except (OSError, sqlite3.Error) as error:
        raise StartupError(f"cannot use the data folder: {error}") from None
    adapters = {name: find_adapter(path, config.model_options) for name, path in config.lora.lora_modules.items()}
    checkpoint = Checkpoint.find(config.model, config.model_options, partial(_check_before_download, config))
    return _running(config, checkpoint, adapters, disk)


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
async def _running(
    config: ServiceConfig, checkpoint: Checkpoint, adapters: Mapping[str, Path], disk: DiskCache
) -> AsyncIterator[web.Application]:
    """Start the engine, any secondaries and the link to the compiler. Yield the application once all is loaded."""
    metrics, tally, defaults = Metrics(), Tally(), sampling_defaults(checkpoint)
    if defaults:
        _log.info("sampling defaults from the generation config: %s", defaults)
    async with AsyncExitStack() as stack:
        pairs = [socket.socketpair() for _ in range(config.api_server_count - 1)]  # From each secondary to the engine.
        ledger = Path(stack.enter_context(TemporaryDirectory(prefix="guiderail-")), "ledger") if pairs else None
        setup = ServerSetup(config, checkpoint, defaults, int(time.time()), ledger)
        engine = await stack.enter_async_context(
            EngineClient.start(config.hardware.tensor_parallel_size, metrics.count_step, [pair[0] for pair in pairs])
        )
        pool = await stack.enter_async_context(SecondaryPool.start(setup, [pair[1] for pair in pairs]))
        tokenizer, vocabulary = checkpoint.tokenizer()
        name = f"{socket.gethostname()}/{config.address}"
        stack.callback(disk.close)
        snapshots = SnapshotStore(
            endpoint=config.link,
            link_key=config.link_key,
            disk=disk,
            identity=DecoderIdentity(name, config.names[0], checkpoint.folder.name, vocabulary),
            on_lookup=tally.count_snapshot_lookup,
            memory_bytes=config.snapshot_bytes,
            defaults=config.style,
        )
        stack.push_async_callback(snapshots.link.stop)
        metrics.compiler_connected.set_function(snapshots.link.up.is_set)
        options = config.limits, config.hardware, config.features, config.required, config.lora
        ready = await engine.load(RankSetup(checkpoint, vocabulary, tokenizer.backend_tokenizer, *options))
        registry = stack.enter_context(closing(AdapterRegistry(config.lora, ready.adaptable, config.names)))
        await _add_adapters(registry, adapters)
        gatherer, take_bytes = Gatherer(metrics, tally), byte_budget().take
        stack.push_async_callback(gatherer.stop)
        other_tallies = await pool.connect(
            engine.failure,
            resolve=snapshots.resolve,
            load=snapshots.load,
            take_bytes=take_bytes,
            render_metrics=gatherer.render,
            fail=engine.fail,
            **{f"adapters.{name}": call for name, call in registry.calls._asdict().items()},
        )
        gatherer.start(other_tallies)
        own = tokenizer, vocabulary, ready.capacity.max_model_len, engine, snapshots, tally
        app = application(setup, Parts(*own, take_bytes, gatherer.render, registry.calls))
        if pairs:
            app[SECONDARIES] = pool.secondaries
        yield app


async def _add_adapters(registry: AdapterRegistry, folders: Mapping[str, Path]) -> None:
    try:
        for name, folder in folders.items():
            await registry.add(name, folder)
    except (RequestError, OSError) as error:
        raise StartupError(f"--lora-modules: {error}") from None
