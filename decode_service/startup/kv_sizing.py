"""Works out how large the KV pool can be, and how much of it goes to the states of a recurrent model."""

import os
from math import prod

import torch

from decode_service.config import Capacity, CapacityConfig
from decode_service.layers.parallel import TensorParallelGroup
from decode_service.layers.state_pool import StatePool
from decode_service.runner.model_runner import ModelRunner
from decode_service.runner.probes import probe
from guiderail_shared.runtime.errors import StartupError

# Requests and rows in a step.
_DEFAULTS = {"cpu": (64, 512), "cuda": (256, 2048)}
_HOST_POOL_BYTES = 2 << 30
_FEWEST_SAVED, _MOST_SAVED = 2, 1_024
_MOST_PAGE_TABLE = 1 << 31  # Its indexes have 32 bits.


def allocate_kv_pool(
    runner: ModelRunner, tp_group: TensorParallelGroup, limits: CapacityConfig, model_context: int
) -> Capacity:
    """Allocate the pool, and settle the capacity that the flags have left open."""
    pool, device = runner.model.pool, runner.model.pool.kernels.device
    sequences, rows = _DEFAULTS[device.type]
    sequences, rows = limits.max_num_seqs or sequences, limits.max_num_batched_tokens or rows
    tp_group.reserve(runner.model.all_reduces(rows, rows), device)
    if device.type == "cuda":
        size = limits.kv_cache_memory_bytes or _spare(
            runner, tp_group, limits.gpu_memory_utilization, sequences, rows, limits.max_model_len or model_context
        )
        flags = "--kv-cache-memory-bytes" if limits.kv_cache_memory_bytes else "--gpu-memory-utilization"
    else:
        usual = _HOST_POOL_BYTES * (2 if pool.states.layers else 1)
        size, flags = limits.kv_cache_memory_bytes or usual, "--kv-cache-memory-bytes"
        if size * tp_group.size > (memory := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
            raise StartupError(f"{flags} is more than this machine's {memory:,} bytes of memory")
    saved = 0
    if pool.states.layers:
        sequences, saved, size = _plan_states(
            pool.states, tp_group, size, min(sequences, rows), bool(limits.max_num_seqs)
        )
        flags += ", or lower --max-num-seqs" * bool(limits.max_num_seqs)
    slots = tp_group.all_min(max(size, 0) // max(pool.bytes_per_slot, 1))
    context = limits.max_model_len or max(min(model_context, slots), 2)
    if context > slots:
        raise StartupError(f"the KV pool holds {slots} tokens, not {context}; raise {flags}")
    capacity = Capacity(context, slots, sequences, rows, limits.grammar_cache_bytes, saved)
    if prod(capacity.page_table_shape) > _MOST_PAGE_TABLE:
        raise StartupError(f"--max-num-seqs times --max-model-len must be below {_MOST_PAGE_TABLE:,}; lower either")
    pool.allocate(slots)
    pool.states.allocate(capacity.states, capacity.page_table_shape[0])
    return capacity


def _plan_states(
    states: StatePool, tp_group: TensorParallelGroup, size: int, sequences: int, is_fixed: bool
) -> tuple[int, int, int]:
    """Return how many sequences can run, how many states can be saved, and the bytes that they leave of `size`.

    Running sequences take up to a third, unless their number `is_fixed`, and saved states a sixth.
    """
    seat = states.bytes_per_state + states.bytes_per_ring
    sequences = sequences if is_fixed else tp_group.all_min(min(max(size // 3 // seat, 1), sequences))
    saved = tp_group.all_min(min(max(size // 6 // states.bytes_per_state, _FEWEST_SAVED), _MOST_SAVED))
    return sequences, saved, size - sequences * seat - saved * states.bytes_per_state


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
    tables = 8 * sequences * min(context, free // max(runner.model.pool.bytes_per_slot, 1))
    return min(free, int(share * total) - reserved) - (reserved - before) - tables
