"""What runs inside and around the instrumented wrapper code."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch

from tensortap._compilers.dynamo import redirect
from tensortap._compilers.inductor.draws import DrawingNodes
from tensortap._core.graph import Graph
from tensortap._core.observer import Observer, Tap, Together
from tensortap._models.pytorch.draws import recording
from tensortap._models.pytorch.originals import unobserved
from tensortap._models.pytorch.translation import Translation

IMPORT = f"from {__name__} import report_step"

_running: ContextVar[tuple[Graph, Tap] | None] = ContextVar("running", default=None)


def report_line(index: int, values: Sequence[str]) -> str:
    return f"report_step({', '.join([str(index), *values])})"


def report_step(index: int, *values: Any) -> None:
    running = _running.get()
    if running is not None:
        kernel = running[0].kernels[index]
        running[1].step(kernel, dict(zip(kernel.holds, map(plain, values), strict=True)), None)


def plain(value: Any) -> Any:
    """Kernels take no notice of a tensor's class, so what is computed beside them must not."""
    if type(value) in (torch.Tensor, torch.nn.Parameter) or not isinstance(value, torch.Tensor):
        return value
    with unobserved():
        return value.detach().as_subclass(torch.Tensor)


class Driver(Observer, ABC):
    """An observer that runs each graph itself, and so may run it more than once."""

    @abstractmethod
    def drive(self, compiled: ObservedCall, arguments: list[Any]) -> Any:
        """Return the outputs of `compiled.run` on the arguments."""


class ObservedCall:
    """Stands in for the `call` function of one graph's wrapper code."""

    def __init__(
        self,
        call: Callable[[list[Any]], Any],
        graph: Graph,
        translation: Translation,
        observer: Callable[[], Observer | None],
    ) -> None:
        self.graph = graph
        self.translation = translation
        self._call = call
        self._observer = observer
        self._sites = DrawingNodes(graph, translation)

    def __call__(self, arguments: list[Any]) -> Any:
        observer = self._observer()
        with redirect.suspended():
            if isinstance(observer, Driver):
                return observer.drive(self, arguments)
            return self.run(arguments, observer)

    def run(self, arguments: list[Any], observer: Observer | None) -> Any:
        """The wrapper code empties `arguments`, to free each as early as it can."""
        record = recording.get() if self._sites else None
        if record is None:
            return self._run(arguments, observer)
        with self._sites.recorded(record) as recorder:
            return self._run(arguments, Together(recorder, observer) if observer else recorder)

    def _run(self, arguments: list[Any], observer: Observer | None) -> Any:
        inputs, outputs = self.translation.inputs, self.translation.outputs
        given = zip(inputs, map(plain, arguments), strict=True)
        tap = observer and observer.enter(self.graph, dict(given))
        token = _running.set((self.graph, tap) if tap else None)
        try:
            results = self._call(arguments)
            if tap:
                tap.leave({n: plain(x) for n, x in zip(outputs, results, strict=False) if n})
            return results
        finally:
            _running.reset(token)
