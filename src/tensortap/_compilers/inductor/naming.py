"""Naming the nodes of Inductor's graphs after the user's variables."""

from __future__ import annotations

import collections
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node

from tensortap._compilers.dynamo.captured import Captured
from tensortap._models.pytorch import code
from tensortap._models.pytorch.evaluation import example_of
from tensortap._models.pytorch.origins import phase_of
from tensortap._models.pytorch.translation import Labelling

# In a node's meta: the captured node whose value it is, or None if it is only on the way to one.
_VALUE_OF = "tensortap_value_of"


class Provenance:
    """The links from the graphs that AOTAutograd derives back to the captured one."""

    def __init__(self, captured: Captured) -> None:
        self.captured = captured
        self._by_sequence_number: dict[int, Node] = {}

    def mark(self, graph: torch.fx.Graph) -> None:
        """Note which nodes are the user's values, before passes remove some and add others."""
        for node in graph.nodes:
            node.meta[_VALUE_OF] = None
            # A node that needs no gradient repeats the number of the one before it.
            if (origin := self._forward_origin(node)) and "seq_nr" in node.meta:
                self._by_sequence_number.setdefault(node.meta["seq_nr"], origin)
        for origin, node in self._last_fitting(graph, self._is_own_work).items():
            node.meta[_VALUE_OF] = origin.name

    def _is_own_work(self, node: Node) -> bool:
        """False for the alias through which autograd saves a result. A pass will remove it."""
        is_alias = node.op == "call_function" and code.kind_of(node) in ("alias", "detach")
        return not is_alias or self._forward_origin(node) is not self._forward_origin(node.args[0])

    def origin(self, node: Node) -> Node | None:
        """The captured node that a node computes a part of, or a part of the gradient of."""
        # A sum of gradients has no number of its own, and the lines of its latest term.
        while node.meta.get("is_gradient_acc") and node.all_input_nodes:
            node = max(node.all_input_nodes)
        return self._forward_origin(node) or self._by_sequence_number.get(node.meta.get("seq_nr"))

    def labelling(self, graph: torch.fx.Graph) -> Labelling:
        captured = self.captured
        # A pass that replaces a node passes on where it came from, but not our mark.
        values = self._last_fitting(graph, lambda node: node.meta.get(_VALUE_OF, True))
        names = {node: captured.name(origin) for origin, node in values.items()}
        users = set(names)
        uses = collections.Counter(captured.name(node) for node in captured.nodes.values())
        for node in graph.nodes:
            if node in names:
                continue
            if given := self._input_name(node):
                names[node] = given
                continue
            stem = self._stem(node)
            names[node] = f"{stem}_{uses[stem]}" if uses[stem] else stem
            uses[stem] += 1

        def module(node: Node) -> str | None:
            return captured.paths.of(self.origin(node) or node)

        def statement(node: Node) -> str:
            origin = self._forward_origin(node)
            return captured.statement(origin) if origin else code.statement(node, names.__getitem__)

        return Labelling(names.__getitem__, lambda node: node not in users, module, statement)

    def _stem(self, node: Node) -> str:
        origin = self.origin(node)
        if origin is None or not isinstance(example_of(node), torch.Tensor | tuple | list):
            return f"aot.{node.name}"
        part = "" if self._forward_origin(node) else "grad."
        kind = "saved" if node.op == "placeholder" else code.kind_of(node)
        return f"{self.captured.name(origin)}.{part}{kind}"

    def _input_name(self, node: Node) -> str | None:
        description = node.meta.get("desc")
        if type(description).__name__ == "PlainAOTInput":
            return self.captured.name(self.captured.inputs[description.idx])
        return None

    def _forward_origin(self, node: Node) -> Node | None:
        if phase_of(node) == "backward":
            return None
        pending = list(node.meta.get("from_node", ()))
        while pending:
            source = pending.pop(0)
            origin = self.captured.nodes.get(source.name)
            if origin is not None and not source.from_node:
                return origin
            pending.extend(source.from_node)
        return None

    def _last_fitting(self, graph: torch.fx.Graph, eligible: Any) -> dict[Node, Node]:
        """For each captured value, the last node from it that has its shape and dtype."""
        return {
            value: node
            for node in graph.nodes
            if eligible(node) and (origin := self._forward_origin(node))
            for value in _values_of(origin, node)
            if _same_kind(example_of(value), example_of(node))
        }


def _values_of(origin: Node, node: Node) -> Iterator[Node]:
    """The captured value that `node` may be: `origin`, or the element taken from its tuple."""
    if not isinstance(example_of(origin), tuple | list):
        yield origin
    elif node.target is operator.getitem and code.kind_of(origin) in code.kind_of(node.args[0]):
        taken = (user for user in origin.users if user.target is operator.getitem)
        yield from [user for user in taken if user.args[1] == node.args[1]][:1]


def _same_kind(first: Any, second: Any) -> bool:
    if not (isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor)):
        return False
    # As text, since comparing symbolic sizes would add guards to the compiled code.
    return bool(first.dtype == second.dtype and str(list(first.shape)) == str(list(second.shape)))
