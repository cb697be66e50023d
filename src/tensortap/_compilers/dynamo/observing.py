"""Telling the exception of an observer from one of the model that it follows."""

from __future__ import annotations

from collections.abc import Mapping

from tensortap._core.graph import Graph, Kernel
from tensortap._core.observer import Observer, Tap
from tensortap._core.records import Value


class GuardedObserver(Observer):
    """An observer that passes a run on, counts its graphs, and notes what the other one raises."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self.raised: BaseException | None = None
        self.graphs = 0

    def enter(self, graph: Graph, inputs: Mapping[str, Value]) -> Tap:
        self.graphs += 1
        return _GuardedTap(self, self._observer.enter(graph, inputs))


class _GuardedTap(Tap):
    def __init__(self, guarded: GuardedObserver, tap: Tap) -> None:
        self._guarded = guarded
        self._tap = tap

    def step(self, kernel: Kernel, values: Mapping[str, Value], seconds: float | None) -> None:
        try:
            self._tap.step(kernel, values, seconds)
        except BaseException as error:
            self._guarded.raised = error
            raise

    def refresh(self, values: Mapping[str, Value]) -> None:
        self._tap.refresh(values)

    def leave(self, outputs: Mapping[str, Value]) -> None:
        self._tap.leave(outputs)
