"""Each step's own time."""

from __future__ import annotations

import time
from collections.abc import Mapping

from tensortap._core import devices
from tensortap._core.graph import Graph, Kernel
from tensortap._core.observer import Observer, Tap
from tensortap._core.records import Value


class Timing(Observer):
    """Seconds for each step of a call, by index. Observe alone, so that no other work counts."""

    def __init__(self) -> None:
        self.seconds: list[float] = []

    def enter(self, graph: Graph, inputs: Mapping[str, Value]) -> Tap:
        return _TimingTap(self.seconds)


class _TimingTap(Tap):
    timed = True

    def __init__(self, seconds: list[float]) -> None:
        self._seconds = seconds
        self._since = _now()

    def step(self, kernel: Kernel, values: Mapping[str, Value], seconds: float | None) -> None:
        self._seconds.append(_now() - self._since if seconds is None else seconds)
        self._since = _now()


def _now() -> float:
    devices.synchronize()  # a launch returns before its kernel has run
    return time.perf_counter()
