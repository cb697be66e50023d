"""Which observer the graphs of a compiled model report to."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from contextvars import ContextVar

from tensortap._core.graph import Graph, Kernel
from tensortap._core.observer import Observer, Tap
from tensortap._core.records import Value


class CurrentObserver:
    """One observer for each thread that runs the model."""

    def __init__(self) -> None:
        self._observer: ContextVar[Observer | None] = ContextVar("observer", default=None)

    def current(self) -> Observer | None:
        return self._observer.get()

    @contextlib.contextmanager
    def of(self, observer: Observer) -> Iterator[None]:
        token = self._observer.set(observer)
        try:
            yield
        finally:
            self._observer.reset(token)


class GuardedObserver(Observer):
    """Passes a run on, and tells an observer's exception from one of the model's."""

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
