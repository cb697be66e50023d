"""A model that is a graph of named inputs and outputs, and keeps no state."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Generic, Protocol, TypeVar

from tensortap._core.model import Feed, Model, Outputs
from tensortap._core.subject import Call


class _NamedGraph(Protocol):
    output_names: tuple[str, ...]

    @property
    def notes(self) -> Sequence[str]: ...

    def feed(self, call: Call) -> Feed: ...


_Graph = TypeVar("_Graph", bound=_NamedGraph)


class GraphModel(Model, Generic[_Graph]):
    def __init__(self, graph: _Graph, call: Call) -> None:
        self.graph = graph
        self.turn_to(call)

    @property
    def notes(self) -> Sequence[str]:
        return self.graph.notes

    def turn_to(self, call: Call) -> bool:
        self.feed = copy.deepcopy(self.feed_of(call))
        return True

    def feed_of(self, call: Call) -> Feed:
        return self.graph.feed(call)

    def returned(self, outputs: Outputs) -> object:
        return [outputs[name] for name in self.graph.output_names]
