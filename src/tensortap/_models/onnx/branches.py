"""An ONNX model with the branches that one call takes in place of its `If` nodes."""

from __future__ import annotations

from collections.abc import Mapping

from onnx.helper import make_node

from tensortap._core.errors import Error
from tensortap._core.graph import UnusedNames
from tensortap._core.records import Value
from tensortap._models.onnx import nodes
from tensortap._models.onnx.graph import OnnxGraph
from tensortap._models.onnx.nodes import Node, Proto


def as_taken(graph: OnnxGraph, given: Mapping[str, Value]) -> OnnxGraph:
    """`given` has all that the model reads from outside. An `If` that does not run stays."""
    while choices := [node for node in graph.nodes if node.op_type == "If"]:
        try:
            conditions = graph.compute([node.input[0] for node in choices], given)
        except Error:  # whoever runs the nodes will meet the one that fails
            return graph
        names = UnusedNames([*graph.source.producers, *given])
        body, stored = list[Node](), dict[str, Proto]()
        for node in graph.nodes:
            if node.op_type == "If":
                taken = "then_branch" if conditions[node.input[0]].item() else "else_branch"
                body += _inlined(node, nodes.attributes(node)[taken], names, stored)
            else:
                body.append(node)
        graph = graph.with_nodes(body, stored)
    return graph


def _inlined(node: Node, branch: Proto, names: UnusedNames, stored: dict[str, Proto]) -> list[Node]:
    """The branches of two nodes may use the same names for their own values."""
    own = [*nodes.stored(branch), *(name for inner in branch.node for name in nodes.yields(inner))]
    new = {name: names.unused(name) for name in own}
    stored |= {new[name]: tensor for name, tensor in nodes.stored(branch).items()}
    body = nodes.renamed(branch.node, lambda name: new.get(name, name), new.__getitem__)
    results = zip((new.get(x.name, x.name) for x in branch.output), node.output, strict=True)
    return [*body, *(make_node("Identity", [inner], [outer]) for inner, outer in results if outer)]
