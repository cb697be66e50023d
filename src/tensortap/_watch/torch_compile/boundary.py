"""The gradients that the program's own backward pass brings to a call, and takes from it."""

from __future__ import annotations

import collections
import functools
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from tensortap._core.results import NoReference
from tensortap._models.pytorch import gradients
from tensortap._models.pytorch.eager_call import Derivative
from tensortap._models.pytorch.originals import Edge, ProgramTensor, unobserved

Gradients = Mapping[ProgramTensor, torch.Tensor | None]

live: weakref.WeakSet[Boundary] = weakref.WeakSet()


class BoundaryListener(Protocol):
    def entering(self) -> Callable[[Callable[[], None]], object] | None:
        """A pass has come. Gives what runs a function at its end, or None to ignore the pass."""

    def crossed(self, derivative: Derivative, found: Gradients) -> None: ...

    def failed(self, derivative: Derivative, error: BaseException) -> None: ...

    def asked_for(self, output: str, through: Collection[str]) -> None:
        """A pass will give an output's gradient, but nothing that comes `through` those others."""


@dataclass
class _Crossing:
    """What one pass has done so far."""

    waiting: int  # for so many nodes
    given: dict[str, torch.Tensor] = field(default_factory=dict)
    # What the call's own nodes have handed to its outputs and to its inputs.
    handed: dict[str | ProgramTensor, torch.Tensor] = field(default_factory=dict)
    keeps_graph: bool = field(default_factory=torch._C._autograd._get_current_graph_task_keep_graph)
    creates_graph: bool = field(default_factory=torch.is_grad_enabled)
    inside: int = 0  # the nodes that have started and not ended


class Boundary:
    """Hooks on the autograd nodes of one call, which are those numbered from `first` on.

    The nodes hold this, so it must hold none of them. Raises `NoReference` where the call's nodes
    cannot be told from the others.
    """

    def __init__(
        self,
        inputs: Iterable[ProgramTensor],
        outputs: Mapping[str, torch.Tensor],
        first: int,
        listener: BoundaryListener,
    ) -> None:
        self._listener, self._key = listener, object()
        self._inputs = [x for x in inputs if x.needs_gradient]
        self._crossings: dict[int, _Crossing] = {}
        entries = {x.edge: x for x in self._inputs if x.edge}
        with unobserved():
            exits = {(x.grad_fn, x.output_nr): name for name, x in reversed(list(outputs.items()))}
        exits = {edge: name for edge, name in exits.items() if edge[0] and edge not in entries}
        self._outputs = {name: weakref.ref(outputs[name]) for name in exits.values()}
        self._connected: dict[ProgramTensor, Any] = {}  # each with the node that takes its gradient
        hooked = list(self._tables(exits, entries, first))
        self._hooked, self.is_hooked = len(hooked), bool(hooked)
        for node, names, targets in hooked:
            node.metadata[self._key] = names
            node.register_prehook(functools.partial(self._enter, names))
            node.register_hook(functools.partial(self._leave, targets))
        live.add(self)

    def _tables(
        self, exits: Mapping[Edge, str], entries: Mapping[Edge, ProgramTensor], first: int
    ) -> Iterator[tuple[Any, dict[int, str], dict[int, str | ProgramTensor]]]:
        """The nodes at the boundary, each with its outputs and with what it hands gradients to."""
        leaves = {id(x.tensor()): x for x in self._inputs if not x.edge}
        bases = {x.base for x in self._inputs}
        names = collections.defaultdict[Any, dict[int, str]](dict)
        for (node, number), name in exits.items():
            names[node][number] = name
        for node in gradients.nodes_behind(exits, entries):
            leaf = getattr(node, "variable", None)
            is_base = id(leaf) in bases and id(leaf) not in leaves
            if is_base or (leaf is None and node._sequence_nr() < first):
                raise NoReference("takes gradients past its inputs, to what those are views of")
            targets: dict[int, str | ProgramTensor] = {}
            for position, edge in enumerate(node.next_functions):
                entry = entries.get(edge) or leaves.get(id(getattr(edge[0], "variable", self)))
                if entry:
                    self._connected[entry] = edge[0]
                if target := entry or exits.get(edge):
                    targets[position] = target
            if targets or node in names:
                yield node, names.get(node, {}), targets

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _enter(self, names: Mapping[int, str], incoming: Sequence[torch.Tensor | None]) -> None:
        task = torch._C._current_graph_task_id()
        if task not in self._crossings and (at_end := self._listener.entering()):
            self._crossings[task] = _Crossing(self._hooked)
            at_end(functools.partial(self._finish, task))
        if crossing := self._crossings.get(task):
            crossing.inside += 1
            with unobserved():
                for name, total in ((name, incoming[number]) for number, name in names.items()):
                    own = crossing.handed.pop(name, None)
                    if total is not None:
                        crossing.given[name] = total if own is None else total - own

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _leave(self, targets: Mapping[int, str | ProgramTensor], outgoing: Any, _: Any) -> None:
        task = torch._C._current_graph_task_id()
        if crossing := self._crossings.get(task):
            with unobserved():
                for target, part in ((target, outgoing[at]) for at, target in targets.items()):
                    so_far = crossing.handed.get(target)
                    if part is not None:
                        crossing.handed[target] = part if so_far is None else so_far + part
            crossing.inside, crossing.waiting = crossing.inside - 1, crossing.waiting - 1
            if not crossing.waiting:  # before a hook may step the weights
                self._finish(task)

    def _finish(self, task: int) -> None:
        if crossing := self._crossings.pop(task, None):
            wanted = [x for x in self._inputs if _is_wanted(self._connected.get(x))]
            found = {x: crossing.handed.get(x) for x in wanted}
            self._listener.crossed(_derivative(crossing, wanted), found)

    def abandon(self, error: BaseException) -> None:
        """The passes of this thread have ended in an error."""
        while self._crossings:
            if (crossing := self._crossings.popitem()[1]).inside:
                self._listener.failed(_derivative(crossing, self._inputs), error)

    def announce(self, roots: Callable[[], Collection[Edge]], asked: Collection[Edge]) -> None:
        """A pass is about to start from `roots`, and to give the gradients at `asked`."""
        if len(self._outputs) < 2:
            return
        tensors = (reference() for reference in self._outputs.values())
        retained = [(x.grad_fn, x.output_nr) for x in tensors if x is not None and x.retains_grad]
        for edge in (edge for edge in (*asked, *retained) if self._name(edge)):
            ways = (x for node in gradients.nodes_behind(roots()) for x in node.next_functions)
            reached = {name: x for x in (*roots(), *ways) if (name := self._name(x))}
            apart = [name for name, x in reached.items() if not gradients.leads_to(x, edge)]
            self._listener.asked_for(self._name(edge), apart)

    def _name(self, edge: Edge) -> str:
        return str(edge[0].metadata.get(self._key, {}).get(edge[1], "")) if edge[0] else ""


def _derivative(crossing: _Crossing, wanted: Collection[ProgramTensor]) -> Derivative:
    return Derivative(crossing.given, wanted, crossing.keeps_graph, crossing.creates_graph)


def _is_wanted(node: Any) -> bool:
    """Whether the pass uses what arrives at a node. An input without one may have lost its way."""
    try:
        return node is None or bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:  # a leaf whose gradient `autograd.grad` returns
        return True
