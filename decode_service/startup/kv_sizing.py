"""Works out how large the KV pool can be."""

import os
from math import prod

import torch

from decode_service.config import Capacity, CapacityConfig
from decode_service.layers.parallel import TensorParallelGroup
from decode_service.runner.model_runner import ModelRunner
from decode_service.runner.probes import probe
from guiderail_shared.runtime.errors import StartupError

# Requests and rows in a step.
_DEFAULTS = {"cpu": (64, 512), "cuda": (256, 2048)}
_HOST_POOL_BYTES = 2 << 30
_MOST_PAGE_TABLE = 1 << 31  # Its indexes have 32 bits.


def allocate_kv_pool(
    runner: ModelRunner, tp_group: TensorParallelGroup, limits: CapacityConfig, model_context: int
) -> Capacity:
    """Allocate the pool, and settle the capacity that the flags have left open."""
    pool, device = runner.model.pool, runner.model.pool.kernels.device
    sequences, rows = _DEFAULTS[device.type]
    sequences, rows = limits.max_num_seqs or sequences, limits.max_num_batched_tokens or rows
    tp_group.reserve(rows * pool.sizes.hidden * pool.kernels.activation_dtype.itemsize, device)
    if device.type == "cuda":
        size = limits.kv_cache_memory_bytes or _spare(
            runner, tp_group, limits.gpu_memory_utilization, sequences, rows, limits.max_model_len or model_context
        )
        flags = "--kv-cache-memory-bytes" if limits.kv_cache_memory_bytes else "--gpu-memory-utilization"
    else:
        size, flags = limits.kv_cache_memory_bytes or _HOST_POOL_BYTES, "--kv-cache-memory-bytes"
        if size * tp_group.size > (memory := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
            raise StartupError(f"{flags} is more than this machine's {memory:,} bytes of memory")
    slots = tp_group.all_min(max(size, 0) // pool.bytes_per_slot)
    context = limits.max_model_len or max(min(model_context, slots), 2)
    if context > slots:
        raise StartupError(f"the KV pool holds {slots} tokens, not {context}; raise {flags}")
    capacity = Capacity(context, slots, sequences, rows, limits.grammar_cache_bytes)
    if prod(capacity.page_table_shape) > _MOST_PAGE_TABLE:
        raise StartupError(f"--max-num-seqs times --max-model-len must be below {_MOST_PAGE_TABLE:,}; lower either")
    pool.allocate(slots)
    return capacity


def _spare(
    runner: ModelRunner, tp_group: TensorParallelGroup, share: float, sequences: int, rows: int, context: int
) -> int:
    """Measure the GPU's spare bytes, after a full step. As much as that took is left for graphs and a step ahead."""
    runner.model.pool.allocate(rows)
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    hidden = runner.forward(probe(rows, context, wanted=2 * sequences))
    if not tp_group.rank:
        runner.model.compute_logits(hidden)
    (free, total), reserved = torch.cuda.mem_get_info(), torch.cuda.memory_reserved()
    # Each token that can run has 4 bytes in the page table, and 4 in the history that penalties read.
    tables = 8 * sequences * min(context, free // runner.model.pool.bytes_per_slot)
    return min(free, int(share * total) - reserved) - (reserved - before) - tables
