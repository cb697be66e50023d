"""What runs inside and around the instrumented wrapper code."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

from tensortap._backends.dynamo import redirect
from tensortap._backends.pytorch.translation import Translation
from tensortap._core.graph import Graph
from tensortap._core.observer import Observer, Tap

IMPORT = f"from {__name__} import report_step"

_running: ContextVar[tuple[Graph, Tap] | None] = ContextVar("running", default=None)


def report_line(index: int, values: Sequence[str]) -> str:
    return f"report_step({', '.join([str(index), *values])})"


def report_step(index: int, *values: Any) -> None:
    running = _running.get()
    if running is not None:
        kernel = running[0].kernels[index]
        running[1].step(kernel, dict(zip(kernel.holds, values, strict=True)), None)


class ObservedCall:
    """Stands in for the `call` function of one graph's wrapper code."""

    def __init__(
        self,
        call: Callable[[list[Any]], Any],
        graph: Graph,
        translation: Translation,
        observer: Callable[[], Observer | None],
    ) -> None:
        self._call = call
        self._graph = graph
        self._inputs = translation.inputs
        self._outputs = translation.outputs
        self._observer = observer

    def __call__(self, arguments: list[Any]) -> Any:
        observer = self._observer()
        tap = observer and observer.enter(
            self._graph, dict(zip(self._inputs, arguments, strict=True))
        )
        token = _running.set((self._graph, tap) if tap else None)
        try:
            with redirect.suspended():
                results = self._call(arguments)
                if tap:
                    tap.leave({n: x for n, x in zip(self._outputs, results, strict=False) if n})
            return results
        finally:
            _running.reset(token)
