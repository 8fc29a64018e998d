"""What the engine asks of whatever runs the model. Passes take effect in the order of their launch."""

from collections.abc import Sequence
from typing import Protocol

from decode_service.batch import ForwardBatch
from decode_service.engine.sampling import SampleResult, SamplingRow
from decode_service.engine.structured.mask_pool import MaskPool


class ForwardPass(Protocol):
    def draw(self, draws: Sequence[SamplingRow | None]) -> None:
        """Once, before the next launch: a draw for each wanted row, or None where it is no longer wanted."""

    def wait(self) -> None: ...

    def outcome(self, row: int) -> SampleResult:
        """After the wait."""


class Executor(Protocol):
    """If `launch` or `draw` raises `MemoryError`, that pass may have stored any of its keys and values, or none."""

    masks: MaskPool

    def launch(self, batch: ForwardBatch) -> ForwardPass: ...
