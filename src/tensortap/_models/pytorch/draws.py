"""The record of the random numbers that one run drew."""

from __future__ import annotations

import contextlib
import pickle
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from tensortap._core.records import Line, Value
from tensortap._core.results import Results
from tensortap._models.pytorch.generators import RandomState

recording: ContextVar[Draws | None] = ContextVar("recording", default=None)


@dataclass(frozen=True)
class RandomCall:
    """A call of an operator that has just drawn numbers of its own."""

    op: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]
    result: Any

    @property
    def kind(self) -> str:
        return str(self.op.__name__).partition(".")[0].rstrip("_")

    @property
    def outputs(self) -> list[torch.Tensor]:
        return _tensors_in(self.result)

    @property
    def dropout_rate(self) -> float | None:
        """If it may be a dropout. On a CPU, eager draws the mask of one with `bernoulli_`."""
        chance = self.args[1] if len(self.args) > 1 else self.kwargs.get("p", 0.5)
        if self.kind == "native_dropout":
            return float(chance)
        is_fill = self.op.__name__ in ("bernoulli_.float", "bernoulli.p")
        return 1 - float(chance) if is_fill else None

    def drop(self, kept: torch.Tensor) -> None:
        """Make the outputs those of a dropout with this mask."""
        *scaled, mask = self.outputs
        mask.copy_(kept)
        for output in scaled:
            output.copy_(self.args[0] * kept * (1 / (1 - self.args[1])))

    def adopt(self, result: Any) -> None:
        for ours, theirs in zip(self.outputs, _tensors_in(result), strict=False):
            ours.copy_(theirs)


def _tensors_in(result: Any) -> list[torch.Tensor]:
    return [x for x in pytree.tree_leaves(result) if isinstance(x, torch.Tensor)]


@dataclass(eq=False)
class Draw(ABC):
    """What one random operation of the compiled program drew."""

    lines: frozenset[Line]  # empty where a pass has lost them
    size: int | None  # its number of elements, if that is known

    @abstractmethod
    def serve(self, call: RandomCall) -> bool:
        """Write these numbers into the outputs of a call. False if they are of another kind."""


@dataclass(eq=False)
class Repeatable(Draw):
    """A draw by one of PyTorch's own kernels, which repeats from the generator's state."""

    before: RandomState
    after: RandomState
    value: torch.Tensor | None

    def serve(self, call: RandomCall) -> bool:
        now = RandomState()
        self.before.restore()
        result = call.op(*call.args, **call.kwargs)
        is_alike = not self.after.has_moved()
        now.restore()
        if is_alike:
            call.adopt(result)
            ours, theirs = call.outputs[0], self.value
            # A kernel fills memory in order, so in another layout it puts the numbers elsewhere.
            if theirs is not None and _is_shuffled(ours, theirs):
                ours.copy_(theirs)
        return is_alike


def _is_shuffled(first: torch.Tensor, second: torch.Tensor) -> bool:
    if (first.shape, first.dtype) != (second.shape, second.dtype) or first.is_complex():
        return False
    ours, theirs = (tensor.flatten().msort() for tensor in (first, second))
    return bool(first.stride() != second.stride() and ours.equal(theirs))


@dataclass(eq=False)
class GraphDraws:
    """The draws of one run of one graph, and the generator's state before and after it."""

    draws: list[Draw]
    before: RandomState | None = None  # None for a graph that does not use PyTorch's generator
    after: RandomState | None = None
    is_backward: bool = False


@dataclass
class Draws:
    """The draws of one run, graph by graph. What is drawn between graphs is drawn by eager."""

    graphs: list[GraphDraws] = field(default_factory=list)
    start: RandomState = field(default_factory=RandomState)
    # After the forward pass: the state of PyTorch's generators, and of Python's and NumPy's.
    end: RandomState | None = None
    others: bytes | None = None

    def add(self, graph: GraphDraws) -> None:
        """A checkpoint runs a graph again from the same state, which is not a new draw."""
        if graph.draws and all(graph.before != known.before for known in self.graphs):
            self.graphs.append(graph)

    def pass_on(self) -> None:
        """Add these to the record of the longer run that this was a part of, if there is one."""
        if outer := recording.get():
            for graph in self.graphs:
                outer.add(graph)

    @contextlib.contextmanager
    def recorded(self) -> Iterator[Callable[[], None]]:
        """Note what graphs draw in the block. It gets a function to call after the forward pass."""

        def end_forward() -> None:
            self.end = RandomState()
            self.others = pickle.dumps((random.getstate(), np.random.get_state()))

        token = recording.set(self)
        try:
            yield end_forward
        finally:
            recording.reset(token)


class Drawn(dict[str, Value]):
    """The results of a run, with the record of the random numbers that it drew."""

    def __init__(self, results: Results, draws: Draws) -> None:
        super().__init__(results)
        self.draws = draws
