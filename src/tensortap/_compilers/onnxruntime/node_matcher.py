"""Recognizing a renamed node: the one original node that does the same to the same values."""

from __future__ import annotations

import dataclasses
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from tensortap._compilers.onnxruntime.layouts import BufferLayout, Meaning
from tensortap._core.arrays import Array
from tensortap._models.onnx import nodes
from tensortap._models.onnx.graph import OnnxGraph
from tensortap._models.onnx.nodes import Node

_QUANTIZED_OR_CHANNELS_LAST = re.compile(r"^(?:QLinear|Nhwc)")
# Their result has the rank of their inputs, so a transposition moves through them unchanged.
_KEEP_THEIR_AXES = """
    Abs Add And AveragePool Ceil Clip Concat Conv ConvTranspose Cos DequantizeLinear Div Elu Equal
    Erf Exp Floor Gelu GlobalAveragePool GlobalMaxPool Greater HardSigmoid LeakyRelu Less Log
    LogSoftmax Max MaxPool Min Mul Neg Not Or Pad Pow PRelu QuantizeLinear Reciprocal Relu Resize
    Round Selu Sigmoid Sign Sin Slice Softmax Softplus Sqrt Sub Sum Tanh Tile Where
"""
_FOLLOWED = frozenset(_KEEP_THEIR_AXES.split())


class Topology:
    """A graph with the readers of each value, and the values that are constant."""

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


class _Form(NamedTuple):
    """How a buffer stands for a value."""

    layout: BufferLayout
    dequantizer: Node | None = None  # the node that is still to be applied to it


class NodeMatcher:
    """The search for the original node that a renamed one stands for."""

    def __init__(self, original: Topology, optimized: Topology) -> None:
        self._original = original
        self._optimized = optimized

    def result_of(self, node: Node, operands: Sequence[Meaning]) -> Meaning | None:
        """`operands` are the buffer_map of the node's inputs that are not constant."""
        op_type = _QUANTIZED_OR_CHANNELS_LAST.sub("", node.op_type)
        if op_type == "QuickGelu":
            return self._gated(operands[0])
        if op_type not in _FOLLOWED or any(x.layout.shape is not None for x in operands):
            return None
        # It may be half of a HardSwish that the runtime has expanded.
        if op_type == "HardSigmoid" and self._readers(operands[0].name, "HardSwish"):
            return None
        forms = [self._forms(operand, op_type != "DequantizeLinear") for operand in operands]
        readers = (n for name in forms[0] for n in self._readers(name, op_type, node.op_type))
        matcher = [
            twin
            for twin in {id(reader): reader for reader in readers}.values()
            if len(inputs := self._original.variables(twin)) == len(forms)
            and all(name in form for name, form in zip(inputs, forms, strict=True))
        ]
        twin = self._likest(node, matcher)
        if twin is None:
            return None
        read = [form[x] for x, form in zip(self._original.variables(twin), forms, strict=True)]
        if len({(f.layout.blocked, f.layout.axes, f.dequantizer is None) for f in read}) > 1:
            return None
        return self._result(twin, read[0])

    def hard_swish(self, operand: Meaning) -> Meaning | None:
        found = self._readers(operand.name, "HardSwish")
        return Meaning(found[0].output[0], operand.layout) if len(found) == 1 else None

    def _gated(self, operand: Meaning) -> Meaning | None:
        """A value times its own sigmoid."""
        gates = (gate.output[0] for gate in self._readers(operand.name, "Sigmoid"))
        products = [
            n for gate in gates for n in self._readers(gate, "Mul") if operand.name in n.input
        ]
        others = len(self._readers(operand.name, "Mul")) > 1  # it might be a scaled variant
        is_certain = len(products) == 1 and not others
        return Meaning(products[0].output[0], operand.layout) if is_certain else None

    def _readers(self, name: str, *op_types: str) -> list[Node]:
        return [node for node in self._original.readers[name] if node.op_type in op_types]

    def _forms(self, operand: Meaning, dequantized: bool) -> dict[str, _Form]:
        """The values that a buffer can stand for."""
        forms = self._forms_ahead(operand, dequantized)
        origin = self._original.model.producers.get(operand.name)
        if origin is not None and origin.op_type == "DequantizeLinear":
            # Quantizing it again on the same grid changes nothing.
            ahead = self._forms_ahead(Meaning(origin.input[0], operand.layout), dequantized=True)
            for name, form in ahead.items():
                if self._same_grid(form.dequantizer, origin):
                    forms.setdefault(name, _Form(form.layout))
        return forms

    def _forms_ahead(self, operand: Meaning, dequantized: bool) -> dict[str, _Form]:
        forms = {operand.name: _Form(operand.layout)}
        pending = [operand.name]
        while pending:
            layout, dequantizer = forms[name := pending.pop()]
            for reader in (n for n in self._original.readers[name] if n.input[:1] == [name]):
                kind, result = reader.op_type, reader.output[0]
                if kind == "Transpose" and (perm := nodes.attributes(reader).get("perm")):
                    forms[result] = _Form(layout.of_transposed_value(perm), dequantizer)
                elif kind == "DequantizeLinear" and dequantized:
                    forms[result] = _Form(layout, reader)
                elif kind == "QuantizeLinear" and self._same_grid(dequantizer, reader):
                    forms[result] = _Form(layout)
                elif kind == "Identity":
                    forms[result] = _Form(layout, dequantizer)
                else:
                    continue
                pending.append(result)
        return forms

    def _same_grid(self, first: Node | None, second: Node) -> bool:
        if first is None or len(first.input) != len(second.input):
            return False
        pairs = list(zip(first.input[1:], second.input[1:], strict=True))
        if not all(name and name in self._original.constants for pair in pairs for name in pair):
            return False
        values = ([self._original.value(name) for name in pair] for pair in pairs)
        return all(a.size == 1 and a.dtype == b.dtype and np.array_equal(a, b) for a, b in values)

    def _likest(self, node: Node, matcher: list[Node]) -> Node | None:
        """Tell several candidates apart by their weights, and else by their names."""

        def weights(twin: Node) -> set[str]:
            producers = (self._original.model.producers.get(name) for name in twin.input)
            return {*twin.input, *(name for p in producers if p is not None for name in p.input)}

        def likeness(twin: Node) -> tuple[int, bool]:
            named = bool(twin.name) and node.name.partition("_token_")[0] == twin.name
            return len(weights(twin) & self._original.constants & {*node.input}), named

        matcher = [twin for twin in matcher if twin.output[0] not in self._optimized.names]
        if node.op_type == "QuantizeLinear" and node.input[1] in self._optimized.constants:
            matcher = [twin for twin in matcher if self.has_scale(twin, node.input[1])]
        best = max(map(likeness, matcher), default=None)
        matcher = [twin for twin in matcher if likeness(twin) == best]
        return matcher[0] if len(matcher) == 1 else None

    def has_scale(self, twin: Node, scale: str) -> bool:
        """Merged with an equal one, a scale is computed anew and may be off in its last bits."""
        if twin.input[1] not in self._original.constants:
            return False
        own, other = self._original.value(twin.input[1]), self._optimized.value(scale)
        return own.shape == other.shape and np.allclose(own, other, 1e-6, 0)

    def _result(self, twin: Node, read: _Form) -> Meaning | None:
        name: str | None = twin.output[0]
        if name and read.dequantizer is not None:
            clipped = self._original.after(name, ["Relu", "Clip"])
            name = self._original.after(clipped or name, ["QuantizeLinear"])
        if name is None:
            return None
        channels = None if twin.op_type == "Concat" else read.layout.channels
        unsigned = self._is_signed(name, otherwise=read.layout.unsigned)
        return Meaning(name, dataclasses.replace(read.layout, channels=channels, unsigned=unsigned))

    def _is_signed(self, name: str, otherwise: bool) -> bool:
        node = self._original.model.producers[name]
        if node.op_type != "QuantizeLinear" or len(node.input) < 3 or not node.input[2]:
            return otherwise
        is_constant = node.input[2] in self._original.constants
        return is_constant and self._original.value(node.input[2]).dtype == np.int8
