"""What the engine asks of whatever runs the model. Passes take effect in the order of their launch."""

from collections.abc import Sequence
from typing import Protocol

from decode_service.batch import ForwardBatch
from decode_service.engine.sampling import SampleResult, SamplingRow
from decode_service.engine.structured.mask_pool import MaskPool


class ForwardPass(Protocol):
    """A forward pass that has been launched."""

    def sample(self, sampling_rows: Sequence[SamplingRow | None]) -> None:
        """Start sampling each wanted row, or skip it for a None. It is called once, before the next launch."""

    def wait(self) -> None:
        """Block until the samples are on the host."""

    def result(self, row: int) -> SampleResult:
        """Return what was sampled for a wanted row, after the wait."""


class Executor(Protocol):
    """Runs the model for the engine.

    If `launch` or `sample` raises `MemoryError`, that pass may have stored any of its keys and values, or none.
    """

    masks: MaskPool

    def launch(self, batch: ForwardBatch) -> ForwardPass: ...
