"""What the engine asks of whatever runs the model. Passes take effect in the order of their launch."""

from collections.abc import Sequence
from typing import Protocol

from decode_service.engine.draws import Draw, Outcome
from decode_service.engine.mask_pool import MaskPool
from decode_service.model.batch import Batch


class Pass(Protocol):
    def draw(self, draws: Sequence[Draw | None]) -> None:
        """Once, before the next launch: a draw for each wanted row, or None where it is no longer wanted."""

    def wait(self) -> None: ...

    def outcome(self, row: int) -> Outcome:
        """After the wait."""


class Executor(Protocol):
    """If `launch` or `draw` raises `MemoryError`, that pass may have stored any of its keys and values, or none."""

    masks: MaskPool

    def launch(self, batch: Batch) -> Pass: ...
