"""A graph as Dynamo captured it, whose names are the user's variables."""

from __future__ import annotations

import collections
import copy
from typing import Any

import torch
from torch.fx import Node

from tensortap._models.pytorch import code
from tensortap._models.pytorch.origins import ModulePaths, dotted
from tensortap._models.pytorch.translation import Labelling


class Captured:
    """A copy of a captured graph, since compilers edit it."""

    def __init__(self, module: torch.fx.GraphModule, root: Any = None) -> None:
        from torch._dynamo.symbolic_convert import tls

        frame = getattr(tls, "current_tx", None)
        current = frame.f_locals.get("self") if frame else None
        self.paths = ModulePaths(current if root is None else root, current)
        self.module = torch.fx.GraphModule(module, copy.deepcopy(module.graph))
        self.nodes: dict[str, Node] = {
            theirs.name: ours
            for theirs, ours in zip(module.graph.nodes, self.module.graph.nodes, strict=True)
        }
        self.inputs: list[Node] = self.module.graph.find_nodes(op="placeholder")
        self._names = {node: name for name, node in self.nodes.items()}
        self._weights: set[Node] = set()
        taken = set(self.nodes)
        for node in self.inputs:
            source = getattr(getattr(node.meta.get("grapharg"), "source", None), "name", "")
            if "._parameters[" in source or "._buffers[" in source:
                self._weights.add(node)
            # `x = x * 2` gives the name to the product, and `x_0` is left for the input.
            choices = (dotted(source), f"{dotted(source)}_0") if dotted(source) else ()
            self._names[node] = next((x for x in choices if x not in taken), self._names[node])
            taken.add(self._names[node])
        calls = (node for node in self.nodes.values() if node.op.startswith("call"))
        self._nodes_in_call = collections.Counter(_module_call(node)[0] for node in calls)

    def name(self, node: Node) -> str:
        return self._names[node]

    def is_weight(self, node: Node) -> bool:
        return node in self._weights

    def statement(self, node: Node) -> str:
        """Dynamo inlines modules. One of PyTorch's own that left one node is shown as its call."""
        call, module_class = _module_call(node)
        path = self.paths.of(node)
        is_builtin = getattr(module_class, "__module__", "").startswith("torch.nn.modules.")
        if not (
            node.op.startswith("call") and is_builtin and self._nodes_in_call[call] == 1 and path
        ):
            return code.statement(node, self.name)
        arguments = (self.name(x) for x in node.all_input_nodes if not self.is_weight(x))
        return f"{self.name(node)} = self{code.attribute_path(path)}({', '.join(arguments)})"

    def labelling(self) -> Labelling:
        return Labelling(name=self.name, module=self.paths.of, statement=self.statement)


def _module_call(node: Node) -> tuple[str | None, Any]:
    stack = node.meta.get("nn_module_stack")
    if not stack:
        return None, None
    call, entry = list(stack.items())[-1]
    return call, entry[1]
