"""From a setup to an engine that has run once. All ranks load together, and then the others follow rank 0."""

import time
from typing import NamedTuple

import numpy as np
import torch

from decode_service.engine.draws import GREEDY, Draw
from decode_service.engine.engine import Engine
from decode_service.engine.executor import Executor
from decode_service.engine.grammar import plain_encoder
from decode_service.engine.mask_pool import MaskPool
from decode_service.engine.messages import Capacity, Plan, Request, Sampling
from decode_service.engine.overlap import Overlap
from decode_service.execution import memory
from decode_service.execution.device import DeviceExecutor
from decode_service.execution.forward import Forward
from decode_service.execution.graphs import Graphs, cuda_capture
from decode_service.execution.hardware import choose_kernels, claim_device, on_trial
from decode_service.execution.host import HostExecutor
from decode_service.execution.probes import probe
from decode_service.execution.setup import Setup
from decode_service.kernels.reference import TorchKernels
from decode_service.model.batch import Batch, Span
from decode_service.model.checkpoint import first_line
from decode_service.model.loading import load_model
from decode_service.model.ranks import Ranks
from shared.automaton import ACCEPTS, TICKS, Automaton
from shared.bounds import UNBOUNDED, Bounds
from shared.grammar import Edge, Lexeme, Rule
from shared.serving import StartupError
from shared.snapshot import Snapshot

_MANY_ROWS = {"cpu": 49, "cuda": 512}  # Enough to take clearly longer than one.


class Loaded(NamedTuple):
    forward: Forward
    capacity: Capacity


def load(setup: Setup) -> Loaded:
    checkpoint, hardware, mechanisms, size = setup.checkpoint, setup.hardware, setup.mechanisms, len(setup.vocabulary)
    ranks = Ranks(setup.rank, hardware.ranks, mechanisms.overlapped_all_reduce and hardware.ranks > 1)
    device = claim_device(hardware, ranks, setup.rendezvous)
    kernels = choose_kernels(hardware, device, ranks, checkpoint.config, size)
    try:
        model = load_model(checkpoint, size, kernels, ranks, shares_attention=mechanisms.shared_attention)
        forward = Forward(model, ranks)
        capacity = memory.fit(forward, ranks, setup.limits, checkpoint.context_length)
    except torch.OutOfMemoryError as error:
        raise StartupError(f"the model and its KV pool do not fit on the GPU: {first_line(error)}") from None
    if mechanisms.cuda_graphs and device.type == "cuda" and checkpoint.is_tuned and type(kernels) is not TorchKernels:

        def graphs() -> Graphs:
            captured = Graphs(model, capacity, cuda_capture())
            captured.check()
            return captured

        forward.graphs = on_trial(graphs, ranks, "the CUDA graphs", _fallback(setup, "cuda_graphs"))
    elif "cuda_graphs" in setup.required:
        raise StartupError("--enable-cuda-graphs needs Triton's kernels")
    return Loaded(forward, capacity)


def start_engine(setup: Setup, loaded: Loaded) -> Engine:
    (forward, capacity), vocabulary, mechanisms = loaded, setup.vocabulary, setup.mechanisms
    kernels, masks = forward.model.pool.kernels, MaskPool(len(vocabulary), capacity.rows)
    executor: Executor = HostExecutor(forward.rows, masks)
    overlap = None
    if isinstance(kernels, TorchKernels):
        executor = DeviceExecutor(forward, kernels, masks)
        if mechanisms.overlap:
            instead = _fallback(setup, "overlap")
            overlap = on_trial(lambda: _checked_overlap(executor), Ranks(), "overlap scheduling", instead)
    many = min(_MANY_ROWS[kernels.device.type], capacity.context, capacity.rows)
    engine = Engine(
        executor,
        vocabulary,
        capacity,
        encode=plain_encoder(setup.tokenizer) if mechanisms.jump_forward else None,
        free_rows=_free_rows(executor, many) if mechanisms.drafts else 0,
        shares_prefixes=mechanisms.prefix_caching,
        overlap=overlap,
    )
    _warm_up(engine)
    return engine


def describe(loaded: Loaded, ranks: int) -> str:
    kernels = loaded.forward.model.pool.kernels
    device = torch.cuda.get_device_name() if kernels.device.type == "cuda" else "CPU"
    parts = [f"{ranks} x {device}" if ranks > 1 else device, str(kernels.dtype).removeprefix("torch."), kernels.name]
    return ", ".join(parts + ["CUDA graphs"] * bool(loaded.forward.graphs))


def _fallback(setup: Setup, mechanism: str) -> str | None:
    return None if mechanism in setup.required else "none"


def _checked_overlap(executor: Executor) -> Overlap:
    """A pass that takes its token on the device must give what one does that is told the token."""

    def launch(token: int, position: int) -> tuple[int, float]:
        launched = executor.launch(Batch.pack([Span([token], np.arange(position + 1, dtype=np.int32), [0])]))
        launched.draw([Draw(None, None, GREEDY, alternatives=1)])
        launched.wait()
        return launched.outcome(0).alternatives[0]

    first, _ = launch(1, 0)
    ahead, told = launch(~0, 1), launch(first, 1)
    if ahead[0] != told[0] or not abs(ahead[1] - told[1]) < 0.01:
        raise ArithmeticError("a pass that ran ahead gave other logits")
    return Overlap()


def _free_rows(executor: Executor, many: int) -> float:
    """How many more rows cost as much as a pass of one row does."""

    def seconds(rows: int) -> float:
        batch, start = probe(rows, rows, wanted=1), time.perf_counter()
        launched = executor.launch(batch)
        launched.draw([Draw(None, None, GREEDY)])
        launched.wait()
        return time.perf_counter() - start

    one, all_of_them = (min(seconds(count) for _ in range(4)) for count in (1, many))
    return (many - 1) * one / max(all_of_them - one, one / 4)


def _warm_up(engine: Engine) -> None:
    """Load every kernel now, with a reply that has to be closed: a counted printable text, and then a distinct one."""
    printable = Automaton.from_arcs([[(0x20, 0x7E, 1)]] * 2, [0, ACCEPTS | TICKS])
    counted = Lexeme(printable, Bounds(0, UNBOUNDED, np.array([[1, 0]], np.int32), 0))
    edges = (Edge(counted, 1),), (Edge(Lexeme(printable, taken=frozenset({b"00"})), 2),), ()
    snapshot = Snapshot((Rule(edges, frozenset({2})),), shortest=(), costs=(2,))
    plan = Plan("warm-up", snapshot.to_bytes())
    engine.add(Request(-1, [0], Sampling(max_tokens=1), plan, cache_salt="\0", closes=True))
    while not engine.is_idle:
        engine.step()
