"""Finding one's way in a graph: who reads a value, and what is constant."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection

from tensortap._core.arrays import Array
from tensortap._models.onnx import nodes
from tensortap._models.onnx.graph import OnnxGraph
from tensortap._models.onnx.nodes import Node


class Topology:
    def __init__(self, model: OnnxGraph) -> None:
        self.model = model
        self.readers: dict[str, list[Node]] = defaultdict(list)
        self.constants = {*nodes.stored(model.proto.graph), ""}
        self.names = {*self.constants, *model.producers}
        self.names.update(value.name for value in model.proto.graph.input)
        for node in model.nodes:
            reads = dict.fromkeys(nodes.reads(node))
            for name in reads:
                self.readers[name].append(node)
            if self.constants.issuperset(reads) and not node.op_type.startswith("Random"):
                self.constants.update(node.output)

    def variables(self, node: Node) -> list[str]:
        """The inputs of a node that are not constant."""
        return [name for name in node.input if name not in self.constants]

    def value(self, constant: str) -> Array:
        if constant not in self.model.producers:
            return self.model.weight(constant)
        array: Array = self.model.compute([constant], self.model.with_defaults({}))[constant]
        return array

    def after(self, name: str, op_types: Collection[str]) -> str | None:
        """The result of the only reader of a value, if that is of one of these types."""
        readers = self.readers[name]
        if len(readers) == 1 and readers[0].op_type in op_types:
            return str(readers[0].output[0])
        return None

    def made_by(self, name: str) -> str | None:
        node = self.model.producers.get(name)
        return None if node is None else str(node.op_type)

    def nearest(self, name: str, op_type: str) -> Node | None:
        """The nearest node of a type on the way back from a value, along first inputs."""
        node = self.model.producers.get(name)
        while node is not None and node.op_type != op_type:
            node = self.model.producers.get(next(iter(self.variables(node)), ""))
        return node
