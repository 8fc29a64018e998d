"""Samples how busy a card is, as its driver reports it: the share of time in which some kernel runs."""

import math
import shutil
import statistics
import subprocess
import threading
import time
from typing import Self


class CardActivity:
    """Reads `nvidia-smi` for as long as it is entered. With no card or no such program, every figure is NaN."""

    def __init__(self, card: str | None) -> None:
        self._samples: list[tuple[float, float]] = []
        self._card = card if shutil.which("nvidia-smi") else None

    def __enter__(self) -> Self:
        if self._card:
            query = "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "--loop-ms=100"
            self._process = subprocess.Popen(["nvidia-smi", f"--id={self._card}", *query], stdout=subprocess.PIPE)
            threading.Thread(target=self._read, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._card:
            self._process.terminate()
            self._process.wait()

    def between(self, start: float, end: float) -> float:
        """Return the mean share between two readings of `time.time`."""
        shares = [share for moment, share in self._samples if start <= moment <= end]
        return statistics.mean(shares) if shares else math.nan

    def _read(self) -> None:
        for line in self._process.stdout or ():
            if line.strip().isdigit():  # A part of a shared card has no such figure.
                self._samples.append((time.time(), int(line) / 100))
