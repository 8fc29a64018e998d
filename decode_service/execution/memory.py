"""How large the KV pool can be."""

import os

import torch

from decode_service.engine.messages import Capacity, Limits
from decode_service.execution.forward import Forward
from decode_service.execution.probes import probe
from decode_service.model.ranks import Ranks
from shared.serving import StartupError

# Requests and rows in a step.
_DEFAULTS = {"cpu": (64, 512), "cuda": (256, 2048)}
_HOST_POOL_BYTES = 2 << 30


def fit(forward: Forward, ranks: Ranks, limits: Limits, model_context: int) -> Capacity:
    """Allocates the pool."""
    pool, device = forward.model.pool, forward.model.pool.kernels.device
    sequences, rows = _DEFAULTS[device.type]
    sequences, rows = limits.sequences or sequences, limits.rows or rows
    if device.type == "cuda":
        size = limits.pool_bytes or _spare(forward, ranks, limits.memory_share, sequences, rows, model_context)
        flags = "--kv-cache-memory-bytes" if limits.pool_bytes else "--gpu-memory-utilization"
    else:
        size, flags = limits.pool_bytes or _HOST_POOL_BYTES, "--kv-cache-memory-bytes"
        if size * ranks.size > (memory := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
            raise StartupError(f"{flags} is more than this machine's {memory:,} bytes of memory")
    slots = ranks.least(max(size, 0) // pool.bytes_per_slot)
    context = limits.context or max(min(model_context, slots), 2)
    if context > slots:
        raise StartupError(f"the KV pool holds {slots} tokens, not {context}; raise {flags}")
    pool.allocate(slots)
    return Capacity(context, slots, sequences, rows, limits.grammar_bytes)


def _spare(forward: Forward, ranks: Ranks, share: float, sequences: int, rows: int, context: int) -> int:
    """Run a full step, whose memory torch then keeps. As much again is left for graphs and a step ahead."""
    forward.model.pool.allocate(rows)
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    hidden = forward.body(probe(rows, context, wanted=2 * sequences))
    if not ranks.rank:
        forward.model.head(hidden)
    (free, total), reserved = torch.cuda.mem_get_info(), torch.cuda.memory_reserved()
    return min(free, int(share * total) - reserved) - (reserved - before)
