"""The step log: one DEBUG record on `tensortap.steps` for each executed step."""

from __future__ import annotations

import logging
from collections.abc import Mapping

from tensortap._core import arrays
from tensortap._core.graph import Graph, Kernel
from tensortap._core.observer import Observer, Tap, Together
from tensortap._core.records import Value
from tensortap._core.text import printable
from tensortap._observe.numbering import Labels, Numbering

logger = logging.getLogger("tensortap.steps")


def logged(observer: Observer) -> Observer:
    """The observer, with the step log before it if anyone listens."""
    return Together(_Log(), observer) if logger.isEnabledFor(logging.DEBUG) else observer


class _Log(Observer):
    def __init__(self) -> None:
        self._numbering = Numbering()

    def enter(self, graph: Graph, inputs: Mapping[str, Value]) -> Tap:
        return _LogTap(self._numbering.enter(graph))


class _LogTap(Tap):
    def __init__(self, labels: Labels) -> None:
        self._labels = labels

    def step(self, kernel: Kernel, values: Mapping[str, Value], seconds: float | None) -> None:
        step = self._labels.next_step(kernel)
        remarks = [arrays.describe(values[kernel.values[-1]])] if kernel.values else ["no value"]
        remarks.extend(printable(str(line)) for line in step.lines[:1])
        code = printable(str(step))
        logger.debug("run_node %s  # %s", code, " ".join(remarks), extra={"step": step})
