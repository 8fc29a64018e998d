"""Puts the decode service together."""

import os
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from aiohttp import web

from decode_service.api.generation import Backend
from decode_service.api.prompts import Prompts
from decode_service.api.routes import InferenceApi
from decode_service.engine.client import EngineClient, Setup
from decode_service.engine.messages import Capacity, Mechanisms
from decode_service.grammars.disk import Disk
from decode_service.grammars.plans import Plans
from decode_service.metrics import Metrics
from decode_service.model.checkpoint import Checkpoint
from decode_service.model.sizes import Sizes
from shared.child import Child
from shared.serving import StartupError

# By default an idle OpenMP thread spins for milliseconds. If another program takes a core, both of the engine's threads
# share the other, and each of a step's hundreds of barriers then lasts that long.
_THREADING = {"GOMP_SPINCOUNT": "3000"}


@dataclass(frozen=True)
class Settings:
    model: str
    served_model_name: str | None
    max_model_len: int | None
    max_num_seqs: int
    max_num_batched_tokens: int
    kv_cache_memory_bytes: int
    grammar_cache_bytes: int
    mechanisms: Mechanisms
    data_dir: Path
    link: str


def decode_service(settings: Settings) -> AbstractAsyncContextManager[web.Application]:
    """Any download happens here, before the event loop starts, where Ctrl-C can interrupt it."""
    try:
        disk = Disk(settings.data_dir / "snapshots")
    except OSError as error:
        raise StartupError(f"cannot use the data folder: {error}") from None
    checkpoint = Checkpoint.find(settings.model)
    return _running(settings, checkpoint, _capacity(settings, checkpoint), disk)


@asynccontextmanager
async def _running(
    settings: Settings, checkpoint: Checkpoint, capacity: Capacity, disk: Disk
) -> AsyncIterator[web.Application]:
    metrics, name = Metrics(), settings.served_model_name or settings.model
    async with AsyncExitStack() as stack:
        engine = EngineClient(await Child.start("decode_service.engine.process", _THREADING), metrics.count_step)
        stack.push_async_callback(engine.stop)
        tokenizer, vocabulary = checkpoint.tokenizer()
        revision, plan_bytes = checkpoint.folder.name, capacity.grammar_bytes // 4
        plans = Plans(settings.link, disk, vocabulary, name, revision, metrics.count_plan_lookup, plan_bytes)
        stack.push_async_callback(plans.link.stop)
        metrics.compiler_connected.set_function(plans.link.up.is_set)
        prompts = Prompts(tokenizer, vocabulary, capacity.context)
        await engine.load(Setup(checkpoint, vocabulary, capacity, settings.mechanisms, tokenizer.backend_tokenizer))
        yield InferenceApi(Backend(name, vocabulary, prompts, plans, engine, metrics)).application()


def _capacity(settings: Settings, checkpoint: Checkpoint) -> Capacity:
    slots = settings.kv_cache_memory_bytes // Sizes.of(checkpoint.config).bytes_per_slot
    context = settings.max_model_len or max(min(checkpoint.context_length, slots), 2)
    if context > checkpoint.context_length:
        raise StartupError(f"--max-model-len {context} is more than this model's {checkpoint.context_length} tokens")
    if settings.kv_cache_memory_bytes > (memory := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
        raise StartupError(f"--kv-cache-memory-bytes is more than this machine's {memory:,} bytes of memory")
    if context > slots:
        raise StartupError(f"the KV pool holds {slots} tokens, not {context}; raise --kv-cache-memory-bytes")
    return Capacity(
        context, slots, settings.max_num_seqs, settings.max_num_batched_tokens, settings.grammar_cache_bytes
    )
