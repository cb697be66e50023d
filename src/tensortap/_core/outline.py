"""A graph's place in a call: what its inputs and results mean, and which call that is."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from tensortap._core.graph import Graph, Source
from tensortap._core.records import Line


@dataclass(frozen=True)
class Input:
    """Where a graph gets a value from. A saved one has the lines that computed it."""

    role: Literal["argument", "gradient", "saved"] = "argument"
    lines: tuple[Line, ...] = ()


@dataclass(frozen=True, eq=False)
class Outline:
    """A compiled graph, and what its inputs and results mean."""

    graph: Graph
    source: Source  # all of its operations, also the views that no kernel covers
    inputs: Mapping[str, Input]
    # The results that are inputs changed in place, each with the name of that input.
    mutated: Mapping[str, str]
    # False where running it again would repeat an effect, such as a collective.
    repeatable: bool
    # For each result that is a gradient, the forward graph's input that it is for.
    gradients: Mapping[str, str]

    def title(self, result: str) -> str:
        if result in self.gradients:
            return f"the gradient of {self.gradients[result]}"
        return self.mutated.get(result, result)


@dataclass(frozen=True)
class Moment:
    """Which call this is. Both numbers count from 0."""

    call: int  # among the calls of all compiled functions
    iteration: int  # among those of this one
    function: str
    rank: int = 0
    ranks: int = 1

    def __str__(self) -> str:
        where = f" on rank {self.rank}" if self.ranks > 1 else ""
        call = f" (call {self.call})" if self.call != self.iteration else ""
        return f"iteration {self.iteration} of {self.function}{call}{where}"
