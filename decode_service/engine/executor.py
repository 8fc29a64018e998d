"""What the engine asks of whatever runs the model. Passes take effect in the order of their launch."""

from typing import Protocol

from decode_service.batch import ForwardBatch
from decode_service.engine.sampling import Samples, SamplingBatch
from decode_service.engine.structured.mask_pool import MaskPool


class ForwardPass(Protocol):
    """A forward pass that has been launched."""

    def sample(self, batch: SamplingBatch) -> None:
        """Start sampling the wanted rows. It is called once, before the next launch."""

    def wait(self) -> Samples:
        """Block until the samples are on the host, and return them."""


class Executor(Protocol):
    """Runs the model for the engine.

    If `launch` or `sample` raises `MemoryError`, that pass may have stored any of its keys and values, or none.
    """

    masks: MaskPool

    def launch(self, batch: ForwardBatch) -> ForwardPass: ...
