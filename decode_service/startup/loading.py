"""Loads the model and starts an engine on it. All ranks load together, and then the others follow rank 0."""

import time
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from decode_service.batch import ForwardBatch, SequenceRows
from decode_service.checkpoint.checkpoint import first_line
from decode_service.config import Capacity
from decode_service.engine.engine import Engine
from decode_service.engine.executor import Executor
from decode_service.engine.messages import EngineRequest, KeyedSnapshot, SamplingParams
from decode_service.engine.sampling import SamplingBatch
from decode_service.engine.scheduling.overlap import OverlapPolicy
from decode_service.engine.structured.grammar import plain_encoder
from decode_service.engine.structured.mask_pool import MaskPool
from decode_service.kernels.reference import TorchKernels
from decode_service.layers.lora import LoraSlots
from decode_service.layers.parallel import TensorParallelGroup
from decode_service.models.registry import family_of, load_model
from decode_service.runner.cuda_graphs import CudaGraphs, cuda_capture
from decode_service.runner.device_executor import DeviceExecutor
from decode_service.runner.host_executor import HostExecutor
from decode_service.runner.model_runner import ModelRunner
from decode_service.runner.probes import probe
from decode_service.startup import kv_sizing
from decode_service.startup.hardware import choose_kernels, claim_device, try_fast_path
from decode_service.startup.setup import RankSetup
from guiderail_shared.grammar.automaton import ACCEPTS, TICKS, Automaton
from guiderail_shared.grammar.bounds import UNBOUNDED, Bounds
from guiderail_shared.grammar.rules import Edge, Lexeme, Rule
from guiderail_shared.grammar.snapshot import Snapshot
from guiderail_shared.runtime.errors import StartupError

_MANY_ROWS = {"cpu": 49, "cuda": 512}  # Enough to take clearly longer than one.


class LoadedModel(NamedTuple):
    runner: ModelRunner
    capacity: Capacity


def load(setup: RankSetup) -> LoadedModel:
    """Load this rank's shard of the model, allocate its pool, and capture its graphs."""
    checkpoint, hardware, features, size = setup.checkpoint, setup.hardware, setup.features, len(setup.vocabulary)
    tp_group = TensorParallelGroup(
        setup.rank, hardware.tensor_parallel_size, features.overlapped_all_reduce and hardware.tensor_parallel_size > 1
    )
    device = claim_device(hardware, tp_group, setup.rendezvous)
    kernels = choose_kernels(hardware, device, tp_group, checkpoint.config, size)
    lora = LoraSlots(setup.lora) if setup.lora.max_loras else None
    try:
        model = load_model(checkpoint, size, kernels, tp_group, shares_attention=features.shared_attention, lora=lora)
        runner = ModelRunner(model, tp_group, lora)
        capacity = kv_sizing.allocate_kv_pool(runner, tp_group, setup.limits, checkpoint.context_length)
        page_table = runner.allocate_page_table(capacity) if isinstance(kernels, TorchKernels) else None
    except torch.OutOfMemoryError as error:
        raise StartupError(f"the model and its KV pool do not fit on the GPU: {first_line(error)}") from None
    if (
        features.cuda_graphs
        and page_table
        and device.type == "cuda"
        and family_of(checkpoint.config)
        and type(kernels) is not TorchKernels
    ):

        def graphs() -> CudaGraphs:
            captured = CudaGraphs(model, page_table, capacity, cuda_capture(), tp_group)
            captured.check()
            return captured

        runner.graphs = try_fast_path(graphs, tp_group, "the CUDA graphs", _fallback(setup, "cuda_graphs"))
    elif "cuda_graphs" in setup.required:
        raise StartupError("--enable-cuda-graphs needs Triton's kernels")
    return LoadedModel(runner, capacity)


def start_engine(setup: RankSetup, loaded: LoadedModel) -> Engine:
    """Build the engine on rank 0, and run it once."""
    (runner, capacity), vocabulary, features = loaded, setup.vocabulary, setup.features
    kernels, masks = runner.model.pool.kernels, MaskPool(len(vocabulary), capacity.max_num_batched_tokens)
    executor: Executor = HostExecutor(runner.rows, masks)
    overlap = None
    if isinstance(kernels, TorchKernels):
        executor = on_device = DeviceExecutor(runner, kernels, masks, capacity)
        if runner.graphs:
            capture = partial(on_device.capture_graphs, runner.graphs.buckets, runner.graphs.capture)
            instead = _fallback(setup, "cuda_graphs")
            on_device.graphs = try_fast_path(capture, TensorParallelGroup(), "the sampler's CUDA graphs", instead)
        if features.overlap:
            instead = _fallback(setup, "overlap")
            overlap = try_fast_path(
                lambda: _checked_overlap(executor), TensorParallelGroup(), "overlap scheduling", instead
            )
    many = min(_MANY_ROWS[kernels.device.type], capacity.max_model_len, capacity.max_num_batched_tokens)
    engine = Engine(
        executor,
        vocabulary,
        capacity,
        encode=plain_encoder(setup.tokenizer) if features.jump_forward else None,
        free_rows=_free_rows(executor, many) if features.drafts else 0,
        shares_prefixes=features.prefix_caching,
        overlap=overlap,
        max_loras=setup.lora.max_loras,
    )
    _warm_up(engine, capacity)
    return engine


def describe(setup: RankSetup, loaded: LoadedModel) -> str:
    """Say what the model runs on, for the log."""
    kernels, ranks = loaded.runner.model.pool.kernels, setup.hardware.tensor_parallel_size
    device = torch.cuda.get_device_name() if kernels.device.type == "cuda" else "CPU"
    parts = [f"{ranks} x {device}" if ranks > 1 else device, str(kernels.dtype).removeprefix("torch."), kernels.name]
    if method := setup.checkpoint.quantization:
        parts.insert(2, f"weights in {method}")
    parts += ["keys and values in fp8"] * (kernels.pool_dtype != kernels.dtype)
    if saved := loaded.capacity.saved_states:
        parts.append(f"recurrent states for {loaded.capacity.max_num_seqs} running sequences and {saved} prefixes")
    return ", ".join(parts + ["CUDA graphs"] * bool(loaded.runner.graphs))


def _fallback(setup: RankSetup, feature: str) -> str | None:
    return None if feature in setup.required else "none"


def _checked_overlap(executor: Executor) -> OverlapPolicy:
    """Check that a pass which takes its token on the device gives what one does that is told the token."""

    def launch(token: int, position: int) -> tuple[int, float]:
        launched = executor.launch(
            ForwardBatch.pack([SequenceRows([token], np.arange(position + 1, dtype=np.int32), [0])])
        )
        launched.sample(SamplingBatch.greedy(1, alternatives=1))
        return launched.wait().scores[0].alternatives[0]

    first, _ = launch(1, 0)
    ahead, told = launch(~0, 1), launch(first, 1)
    if ahead[0] != told[0] or not abs(ahead[1] - told[1]) < 0.01:
        raise ArithmeticError("a pass that ran ahead gave other logits")
    return OverlapPolicy()


def _free_rows(executor: Executor, many: int) -> float:
    """Time the fixed cost of a pass, as the number of further rows that cost as much."""

    def seconds(rows: int) -> float:
        batch, start = probe(rows, rows, wanted=1), time.perf_counter()
        launched = executor.launch(batch)
        launched.sample(SamplingBatch.greedy(1))
        launched.wait()
        return time.perf_counter() - start

    one, all_of_them = (min(seconds(count) for _ in range(4)) for count in (1, many))
    return (many - 1) * one / max(all_of_them - one, one / 4)


def _warm_up(engine: Engine, capacity: Capacity) -> None:
    """Load every kernel now, with two replies: one that is closed at once, and one that takes a few steps.

    Their grammar is a counted printable text, and then a distinct one.
    """
    printable = Automaton.from_arcs([[(0x20, 0x7E, 1)]] * 2, [0, ACCEPTS | TICKS])
    counted = Lexeme(printable, Bounds(0, UNBOUNDED, np.array([[1, 0]], np.int32), 0))
    edges = (Edge(counted, 1),), (Edge(Lexeme(printable, taken=frozenset({b"00"})), 2),), ()
    snapshot = Snapshot((Rule(edges, frozenset({2})),), shortest=(), costs=(2,))
    keyed = KeyedSnapshot("warm-up", snapshot.to_bytes())
    sampling = SamplingParams(min(capacity.max_model_len - 1, 3), presence_penalty=1, logit_bias={0: 1})
    engine.add(EngineRequest(-1, [0], SamplingParams(max_tokens=1), keyed, cache_salt="\0", closes=True))
    engine.add(EngineRequest(-2, [0], sampling, keyed, cache_salt="\0"))
    while not engine.is_idle:
        engine.step()
