"""Keeping copies of values for as long as a later step's replay needs them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from tensortap._core import arrays
from tensortap._core.graph import Graph, Kernel
from tensortap._core.records import Value


class LiveValues:
    """The inputs of the `wanted` kernels, each as it was when it was computed.

    Copying at birth has a second use: a buffer that is overwritten too early makes its reader
    disagree with the replay.
    """

    def __init__(self, graph: Graph, inputs: Mapping[str, Value], wanted: Iterable[Kernel]) -> None:
        self._last_reader = {name: kernel for kernel in wanted for name in kernel.reads}
        self._values = {
            name: arrays.copy(inputs[name]) if name in graph.overwritten else inputs[name]
            for name in self._last_reader
            if name in inputs
        }

    def inputs_of(self, kernel: Kernel) -> dict[str, Value]:
        return {name: self._values[name] for name in kernel.reads if name in self._values}

    def is_needed(self, name: str) -> bool:
        return name in self._last_reader

    def keep(self, values: Mapping[str, Value]) -> None:
        for name in values:
            if name in self._last_reader:
                self._values[name] = arrays.copy(values[name])

    def advance(self, kernel: Kernel, values: Mapping[str, Value]) -> None:
        """Drop what `kernel` was the last to read, and keep what later kernels read of it."""
        if not self._last_reader:
            return
        for name in kernel.reads:
            if self._last_reader.get(name) is kernel:
                del self._last_reader[name]
                self._values.pop(name, None)
        self.keep(values)
