"""Giving eager PyTorch, or a stage of the compiler, the random numbers of a compiled run.

Each random operator first draws for itself, so the generator moves as it always does. Its outputs
are then replaced. The generator's state tells where the run is: at the start of a compiled graph,
or back at an earlier draw, as when a checkpoint recomputes it.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Mapping, Sequence, Set
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tensortap._core.lines import is_plumbing
from tensortap._core.records import Line
from tensortap._effects import tracing
from tensortap._models.pytorch import origins, traits
from tensortap._models.pytorch.draws import Draw, Draws, GraphDraws, RandomCall
from tensortap._models.pytorch.generators import RandomState
from tensortap._models.pytorch.origins import ModulePaths


class _AtEachDraw(TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(op, torch._ops.OpOverload):
            return self._run(op, *args, **(kwargs or {}))
        if "rng_state" in op.__name__:  # it wraps the operator that draws
            is_operator = (isinstance(x, torch._ops.OpOverload) for x in args)
            pairs = zip(args, is_operator, strict=True)
            args = [functools.partial(self._run, x) if wrapped else x for x, wrapped in pairs]
        return op(*args, **(kwargs or {}))

    def _run(self, op: Any, /, *args: Any, **kwargs: Any) -> Any:
        before = RandomState() if traits.may_draw(op) else None
        result = op(*args, **kwargs)
        if before and before.has_moved():
            with torch.no_grad(), tracing.paused():
                self.on_draw(RandomCall(op, args, kwargs, result), before)
        return result

    def on_draw(self, call: RandomCall, before: RandomState) -> None:
        raise NotImplementedError


class Sharing(_AtEachDraw):
    """The mode that serves the draws of `record`. `fills` has numbers for some stray draws."""

    def __init__(
        self, record: Draws, fills: Mapping[int, float] | None = None, keeps: bool = False
    ) -> None:
        super().__init__()
        # By their position among all draws, those that the compiled run has no counterpart of.
        self.strays: dict[int, origins.CallSite] = {}
        self.kept: list[list[torch.Tensor]] = []  # with `keeps`, the outputs of all draws
        self.has_reached_end = False
        self._record = record
        self._fills = fills or {}
        self._keeps = keeps
        self._graphs = collections.deque(record.graphs)
        self._left: list[Draw] = []  # of the graph that has begun
        self._graph: GraphDraws | None = None
        self._served: dict[RandomState, tuple[Draw | None, RandomState | None]] = {}
        self._count = 0

    @property
    def unserved(self) -> list[Draw]:
        return [*self._left, *(draw for graph in self._graphs for draw in graph.draws)]

    def on_draw(self, call: RandomCall, before: RandomState) -> None:
        if before not in self._served:
            self._served[before] = self._serve(call, before)
        elif draw := self._served[before][0]:
            draw.serve(call)
        if after := self._served[before][1]:
            after.restore()
        for output in call.outputs if self._count in self._fills else ():
            output.fill_(self._fills[self._count])
        if self._keeps:
            self.kept.append([output.clone() for output in call.outputs])
        self._count += 1

    def _serve(
        self, call: RandomCall, state: RandomState
    ) -> tuple[Draw | None, RandomState | None]:
        """The draw that was served, and the state to go on from if it was its graph's last."""
        is_backward = origins.autograd_node() is not None
        if not self._left and self._graphs and _begins(self._graphs[0], state, is_backward):
            self._graph = self._graphs.popleft()
            self._left = list(self._graph.draws)
        place = origins.here(ModulePaths())
        own = {line for line in place.lines if not is_plumbing(line.file)}
        size = call.outputs[0].numel() if call.outputs else 0
        for draw in self._left:
            if draw.size in (size, None) and _is_at(draw, own) and draw.serve(call):
                self._left.remove(draw)
                return draw, self._graph.after if self._graph and not self._left else None
        self.has_reached_end |= state == self._record.end or self._record.end is None
        if self._left or (self.has_reached_end and not is_backward):
            self.strays[self._count] = place
        return None, None


def _is_at(draw: Draw, lines: Set[Line]) -> bool:
    """A graph knows no callers above a graph break, and a subgraph that runs whole none below."""
    return draw.lines <= lines or lines <= draw.lines


def _begins(graph: GraphDraws, state: RandomState, is_backward: bool) -> bool:
    return is_backward if graph.is_backward else graph.before in (state, None)


class Replaying(_AtEachDraw):
    """The mode that serves what a `Sharing` kept. In float64 a generator gives other numbers."""

    def __init__(self, kept: Sequence[Sequence[torch.Tensor]]) -> None:
        super().__init__()
        self._kept = iter(kept)

    def on_draw(self, call: RandomCall, before: RandomState) -> None:
        kept = next(self._kept, ())
        if [x.shape for x in kept] != [x.shape for x in call.outputs]:
            raise ValueError("it draws different random numbers in float64")
        call.adopt(kept)
