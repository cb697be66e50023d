"""Listing the steps and values of a run."""

from __future__ import annotations

from collections.abc import Mapping

from tensortap._core.graph import Graph, Kernel
from tensortap._core.observer import Observer, Tap
from tensortap._core.records import Step, Value
from tensortap._observe.numbering import Labels, Numbering
from tensortap._observe.select import Candidate


def candidate(kernel: Kernel, name: str, labels: Labels) -> Candidate:
    origin = kernel.producers.get(name, kernel)
    return Candidate(labels.name(name), origin.module, origin.lines)


class Catalog(Observer):
    """Every step of one call, and every value that can be asked for."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.candidates: list[Candidate] = []
        self._numbering = Numbering()

    def enter(self, graph: Graph, inputs: Mapping[str, Value]) -> Tap:
        labels = self._numbering.enter(graph)
        for kernel in graph.kernels:
            self.steps.append(labels.next_step(kernel))
            names = (*graph.fused[kernel], *kernel.values)
            self.candidates.extend(candidate(kernel, name, labels) for name in names)
        return Tap()
