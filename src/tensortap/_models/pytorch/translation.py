"""An FX graph as operations that change nothing, each of which can be replayed alone."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node
from torch.utils import _pytree as pytree

from tensortap._core.graph import Evaluate, Operation, Source
from tensortap._core.records import Value
from tensortap._models.pytorch import code, launches, locality, traits
from tensortap._models.pytorch.evaluation import as_reference, example_of, own_copy
from tensortap._models.pytorch.origins import ModulePaths, lines_of, phase_of
from tensortap._models.pytorch.precise import written_arguments

aten = torch.ops.aten


@dataclass(frozen=True)
class Labelling:
    """How the nodes of a graph are presented. By default, as they are."""

    name: Callable[[Node], str] = operator.attrgetter("name")
    is_internal: Callable[[Node], bool] = lambda node: node.op == "get_attr"
    module: Callable[[Node], str | None] = ModulePaths().of
    statement: Callable[[Node], str] | None = None


@dataclass(frozen=True)
class _Bound:
    """The names of a node's value, or of each leaf where that is a tuple."""

    names: tuple[str, ...]
    structure: Any = None

    def rebuild(self, values: Mapping[str, Value]) -> Any:
        leaves = [values[name] for name in self.names]
        return self.structure.unflatten(leaves) if self.structure else next(iter(leaves), None)


class Translation:
    """An FX graph as operations. Every node needs an example value in its meta.

    In a graph of ATen operators, writing to a tensor or to a view of it makes a new value,
    `name'`, which later readers get. Other nodes, and all without `follow_writes`, are replayed
    on copies of their inputs, and their writes are the caller's to follow.
    """

    def __init__(
        self, graph: torch.fx.Graph, labelling: Labelling | None = None, follow_writes: bool = True
    ) -> None:
        self._follow_writes = follow_writes
        self._labelling = labelling or Labelling()
        self._bound: dict[Node, _Bound] = {}
        self._writes: dict[Node, int] = {}  # to each base so far
        self._bound_at: dict[Node, int] = {}  # the writes to its base when a view was last taken
        self.nodes: dict[Operation, Node] = {}
        self.operations: dict[Node, Operation] = {}
        # For each node that writes, the tensors that own the memory, and their new names.
        self.written: dict[Node, dict[Node, str]] = {}
        self.name_of_input: dict[Node, str] = {}
        self.outputs: list[str | None] = []
        for node in graph.nodes:
            self._add(node)
        self.inputs = list(self.name_of_input.values())
        self.source = Source(self.nodes)

    def _add(self, node: Node) -> None:
        name = self._labelling.name(node)
        if node.op == "placeholder":
            self._bound[node] = _Bound((name,))
            self.name_of_input[node] = name
        elif node.op == "output":
            for leaf in pytree.tree_leaves(node.args[0]):
                self.outputs.extend(self._now(leaf).names if isinstance(leaf, Node) else [None])
        elif self._follow_writes and (targets := _targets(node)):
            self._add_write(node, name, targets)
        else:
            self.operations[node] = self._bind(node, name, self._labelling.is_internal(node))

    def _now(self, node: Node) -> _Bound:
        """A node's value at this point, which for a view may mean taking it again."""
        chain = view_chain(node)
        writes = self._writes.get(chain[0], 0)
        for view in chain[1:]:
            if self._bound_at.get(view, 0) != writes:
                self._bind(view, self._labelling.name(view) + "'" * writes, internal=True)
        return self._bound[node]

    def _bind(self, node: Node, name: str, internal: bool) -> Operation:
        reads = {source: self._now(source) for source in node.all_input_nodes}
        bound = self._bound[node] = _bound_for(node, name)
        self._bound_at[node] = self._writes.get(view_chain(node)[0], 0)
        if node.target is operator.getitem and (leaf := _leaf_taken(node, reads)):
            return self._operation(node, [leaf], bound.names, lambda x, _: x, internal)
        inputs = list(dict.fromkeys(name for read in reads.values() for name in read.names))

        def evaluate(values: Sequence[Value], precise: bool) -> Sequence[Value]:
            if not traits.declares_its_writes(node.target) or _targets(node):
                values = own_copy(list(values))
            given = dict(zip(inputs, values, strict=True))
            arguments = {source: read.rebuild(given) for source, read in reads.items()}
            result = _replay(node, arguments, precise)
            if node.target is operator.setitem:
                result = arguments[node.args[0]]
            return _leaves(result, bound)

        return self._operation(node, inputs, bound.names, evaluate, internal)

    def _add_write(self, node: Node, name: str, targets: Sequence[Node]) -> None:
        chains = [view_chain(target) for target in targets]
        views = list(dict.fromkeys(view for chain in chains for view in chain[1:]))
        bases = list(dict.fromkeys(chain[0] for chain in chains))
        sources = [*bases, *(s for user in (*views, node) for s in user.all_input_nodes)]
        reads = {source: self._now(source) for source in sources}
        inputs = list(dict.fromkeys(name for read in reads.values() for name in read.names))
        bound = _bound_for(node, name)

        def evaluate(values: Sequence[Value], precise: bool) -> Sequence[Value]:
            given = dict(zip(inputs, values, strict=True))
            arguments = {source: read.rebuild(given) for source, read in reads.items()}
            writable = arguments | {base: own_copy(arguments[base]) for base in bases}
            for view in views:
                writable[view] = _take_view(view, writable)
            result = _replay(node, arguments | {t: writable[t] for t in targets}, precise)
            return [*(writable[base] for base in bases), *_leaves(result, bound)]

        for base in bases:
            self._writes[base] = self._writes.get(base, 0) + 1
            self._bound[base] = _Bound((self._labelling.name(base) + "'" * self._writes[base],))
        self.written[node] = {base: self._bound[base].names[0] for base in bases}
        self._bound[node] = bound
        outputs = (*self.written[node].values(), *bound.names)
        internal = self._labelling.is_internal(node)
        self.operations[node] = self._operation(
            node, inputs, outputs, evaluate, internal, not views
        )

    def _operation(
        self,
        node: Node,
        inputs: Sequence[str],
        outputs: tuple[str, ...],
        evaluate: Evaluate,
        internal: bool,
        is_plain: bool = True,
    ) -> Operation:
        """A write through a view is not plain: it reads and yields the whole memory."""
        labelling = self._labelling
        statement = labelling.statement or functools.partial(code.statement, name_of=labelling.name)
        operation = Operation(
            code.kernel_name(node) if code.is_launch(node) else code.kind_of(node),
            tuple(inputs),
            outputs,
            evaluate,
            functools.partial(statement, node),
            lines_of(node),
            labelling.module(node),
            internal,
            traits.sums(code.kind_of(node)),
            traits.nature(node),
            phase_of(node),
            traits.unwritten(node),
            tuple(name for x in locality.indices(node) if x for name in self._bound[x].names),
            locality.free_axes(node) if is_plain else (),
            is_plain and locality.moves(node),
        )
        self.nodes[operation] = node
        return operation


def _replay(node: Node, values: Mapping[Node, Any], precise: bool) -> Any:
    return (launches.replay if code.is_launch(node) else as_reference)(node, values, precise)


def view_chain(node: Node) -> list[Node]:
    """The tensor that owns a node's memory, and then each view on the way to the node."""
    chain = [node]
    while _is_view(chain[-1]):
        chain.append(chain[-1].args[0])
    return chain[::-1]


def _is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return isinstance(node.args[0], Node) and _is_view(node.args[0])
    is_operator = isinstance(node.target, torch._ops.OpOverload)
    return bool(is_operator and node.target.is_view and isinstance(node.args[0], Node))


def _take_view(view: Node, values: Mapping[Node, Any]) -> Any:
    args, kwargs = torch.fx.node.map_arg((view.args, view.kwargs), values.__getitem__)
    if view.target in (aten.reshape.default, aten.view.default):
        return args[0].view(args[1])  # a copy would lose the write, so this must rather fail
    return view.target(*args, **kwargs)


def _targets(node: Node) -> list[Node]:
    """What a node writes to: by its schema or its code, or in a subgraph such as a loop's body."""
    if code.is_launch(node):
        return launches.written(node)
    if isinstance(node.target, torch._ops.OpOverload):
        return written_arguments(node.target, node.args, node.kwargs)
    if not isinstance(node.target, torch._ops.HigherOrderOperator):
        return []
    found = []
    for graph in traits.subgraphs(node):
        written = {view_chain(target)[0] for inner in graph.nodes for target in _targets(inner)}
        # The last arguments of the call are those of the subgraph.
        parameters = reversed(graph.find_nodes(op="placeholder"))
        pairs = zip(reversed(pytree.tree_leaves(node.args)), parameters, strict=False)
        found += [x for x, parameter in pairs if parameter in written and isinstance(x, Node)]
    return list(dict.fromkeys(found))


def _bound_for(node: Node, name: str) -> _Bound:
    example = example_of(node)
    if isinstance(example, tuple | list) and not isinstance(example, torch.Size):
        leaves, structure = pytree.tree_flatten(example)
        return _Bound(tuple(f"{name}[{index}]" for index in range(len(leaves))), structure)
    yields = example is not None or node.users or node.target is operator.setitem
    return _Bound((name,) if yields else ())


def _leaves(result: Any, bound: _Bound) -> list[Value]:
    return list(pytree.tree_leaves(result)) if bound.structure else [result][: len(bound.names)]


def _leaf_taken(node: Node, reads: Mapping[Node, _Bound]) -> str | None:
    """The one value that a `getitem` takes out of a flat tuple."""
    whole, index = node.args
    if not (isinstance(whole, Node) and isinstance(index, int) and reads[whole].structure):
        return None
    is_flat = reads[whole].structure.num_children == len(reads[whole].names)
    return reads[whole].names[index] if is_flat else None
