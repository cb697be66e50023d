"""Which value of the original graph each buffer of the optimized graph holds.

The optimizers keep many names, but those that change a layout keep none. A buffer whose meaning
is not certain is given none: its operations are then judged with a later kernel.
"""

from __future__ import annotations

import dataclasses
import re
from dataclasses import dataclass

import numpy as np

from tensortap._backends.onnx_source import nodes
from tensortap._backends.onnx_source.model import OnnxModel
from tensortap._backends.onnx_source.nodes import Node
from tensortap._backends.onnxruntime import layouts
from tensortap._backends.onnxruntime.layouts import PLAIN, Layout
from tensortap._backends.onnxruntime.topology import Topology

_WIDENED_PREFIX = "InsertedPrecisionFreeCast_"
_BLOCKED_NODE = re.compile(r"(.*?)(_bn|_mul)?_nchwc(?:_token_\d+)?", re.DOTALL)
_DUPLICATE = re.compile(r"/duplicated(?:_token_\d+)?$")
_QUANTIZED_OR_CHANNELS_LAST = re.compile(r"^(?:QLinear|Nhwc)")
# Their result has the rank of their inputs, so a transposition moves through them unchanged.
_KEEP_THEIR_AXES = """
    Abs Add And AveragePool Ceil Clip Concat Conv ConvTranspose Cos DequantizeLinear Div Elu Equal
    Erf Exp Floor Gelu GlobalAveragePool GlobalMaxPool Greater HardSigmoid LeakyRelu Less Log
    LogSoftmax Max MaxPool Min Mul Neg Not Or Pad Pow PRelu QuantizeLinear Reciprocal Relu Resize
    Round Selu Sigmoid Sign Sin Slice Softmax Softplus Sqrt Sub Sum Tanh Tile Where
"""
_FOLLOWED = frozenset(_KEEP_THEIR_AXES.split())


@dataclass(frozen=True)
class Meaning:
    name: str
    layout: Layout = PLAIN


class Meanings:
    """`found` has a meaning for each buffer that is known to have one."""

    def __init__(self, original: OnnxModel, optimized: OnnxModel) -> None:
        self.original, self.optimized = Topology(original), Topology(optimized)
        self.found = {value.name: Meaning(value.name) for value in optimized.proto.graph.input}
        for node in optimized.nodes:
            for name in nodes.yields(node):
                if meaning := self._by_name(name):
                    if self._keeps_its_meaning(node, meaning.name):
                        self.found[name] = meaning
                elif name == node.output[0] and (meaning := self._inferred(node)):
                    self.found[name] = meaning

    def _by_name(self, name: str) -> Meaning | None:
        if name in self.original.names:
            return Meaning(name)
        bare = _DUPLICATE.sub("", name.removeprefix(_WIDENED_PREFIX))
        widened = name.startswith(_WIDENED_PREFIX)
        return Meaning(bare, Layout(widened=widened)) if bare in self.original.names else None

    def _keeps_its_meaning(self, node: Node, name: str) -> bool:
        """Not where a quantization was merged with another, or moved up across the node."""
        if node.op_type == "QuantizeLinear":
            return not node.input[1].startswith("DoubleQDQRemoved_")
        if not self.original.after(name, ["QuantizeLinear"]):
            return True
        fed = self.optimized.variables(node)
        return not any(x.endswith("_post_dq") and x not in self.found for x in fed)

    def _inferred(self, node: Node) -> Meaning | None:
        if node.op_type in ("Transpose", "ReorderInput", "ReorderOutput"):
            return self._rearranged(node)
        if node.domain == layouts.BLOCKED_DOMAIN:
            return self._blocked(node)
        # The pieces of an operator that the runtime expands are none of the model's nodes.
        if node.output[0].startswith("_inlfunc_"):
            return None
        return self._by_structure(node) or self._before_reshape(node.output[0])

    def _rearranged(self, node: Node) -> Meaning | None:
        before, settings = self.found.get(node.input[0]), nodes.attributes(node)
        if before is None or before.layout.shape is not None:
            return None
        layout = before.layout
        if node.op_type == "Transpose":
            perm = settings.get("perm")
            return Meaning(before.name, layout.of_transposed_buffer(perm)) if perm else None
        entering = node.op_type == "ReorderInput"
        if settings.get("channels_last"):
            perm = layouts.TO_CHANNELS_FIRST if entering else layouts.TO_CHANNELS_LAST
            layout = layout.of_transposed_buffer(perm)
        channels = self._channels_read(node.output[0]) if entering else None
        return Meaning(
            before.name, dataclasses.replace(layout, blocked=entering, channels=channels)
        )

    def _hint(self, node: Node) -> tuple[Meaning | None, Node | None]:
        """The value that a blocked node is named after, and the convolution that it stands for."""
        match = _BLOCKED_NODE.fullmatch(node.name)
        if match is None:
            return None, None
        whole = self._by_name(match[1] + (match[2] or ""))
        hint = whole or self._by_name(match[1]) or self.found.get(match[1])
        is_conv = node.op_type == "Conv" and (whole or not match[2])
        return hint, self.original.nearest(hint.name, "Conv") if hint and is_conv else None

    def _filter_shape(self, conv: Node | None) -> tuple[int, ...] | None:
        if conv is None or conv.input[1] not in self.original.constants:
            return None
        return self.original.value(conv.input[1]).shape

    def _channels_read(self, name: str) -> int | None:
        for reader in self.optimized.readers[name]:
            conv = self._hint(reader)[1] if reader.input[0] == name else None
            if conv is not None and (shape := self._filter_shape(conv)):
                return int(shape[1] * nodes.attributes(conv).get("group", 1))
        return None

    def _blocked(self, node: Node) -> Meaning | None:
        hint, conv = self._hint(node)
        if hint is None or hint.layout.axes:
            return None
        if shape := self._filter_shape(conv):
            channels: int | None = shape[0]
        elif conv is None and node.input[0] in self.found:
            channels = self.found[node.input[0]].layout.channels
        else:
            return None
        # It is named before an addition and an activation are fused into it.
        name: str | None = hint.name
        if node.op_type == "Conv" and len(node.input) > 3:
            name = self.original.after(hint.name, ["Add", "Sum"])
        activation = nodes.attributes(node).get("activation")
        if name and activation and self.original.made_by(name) not in (activation, "Clip"):
            name = self.original.after(name, [activation])
        if name is None:
            return None
        return Meaning(name, Layout(True, channels, widened=hint.layout.widened))

    def _by_structure(self, node: Node) -> Meaning | None:
        """The result of the one original node that does the same to the same values."""
        op_type = _QUANTIZED_OR_CHANNELS_LAST.sub("", node.op_type)
        given = [self.found.get(name) for name in self.optimized.variables(node)]
        operands = [meaning for meaning in given if meaning and meaning.layout.shape is None]
        if op_type not in _FOLLOWED or not given or len(operands) < len(given):
            return None
        forms = [self._forms(operand, op_type != "DequantizeLinear") for operand in operands]
        readers = {id(n): n for name in forms[0] for n in self.original.readers[name]}.values()
        twins = [
            twin
            for twin in readers
            if twin.op_type in (op_type, node.op_type)
            and len(inputs := self.original.variables(twin)) == len(forms)
            and all(name in form for name, form in zip(inputs, forms, strict=True))
        ]
        twin = self._likest(node, twins)
        if twin is None:
            return None
        read = [form[name] for name, form in zip(self.original.variables(twin), forms, strict=True)]
        if len({(layout.blocked, layout.axes, quantized) for layout, quantized in read}) > 1:
            return None
        return self._result(twin, *read[0])

    def _forms(self, operand: Meaning, dequantized: bool) -> dict[str, tuple[Layout, bool]]:
        """The values that a buffer can stand for, with its layout and whether it is quantized."""
        forms = {operand.name: (operand.layout, False)}
        pending = [operand.name]
        while pending:
            layout, quantized = forms[name := pending.pop()]
            for reader in self.original.readers[name]:
                kind, result = reader.op_type, reader.output[0]
                if kind == "Transpose" and (perm := nodes.attributes(reader).get("perm")):
                    forms[result] = layout.of_transposed_value(perm), quantized
                elif kind == "DequantizeLinear" and dequantized and reader.input[0] == name:
                    forms[result] = layout, True
                elif kind == "Identity":
                    forms[result] = layout, quantized
                else:
                    continue
                pending.append(result)
        return forms

    def _likest(self, node: Node, twins: list[Node]) -> Node | None:
        """Tell several candidates apart by their weights, and else by their names."""

        def weights(twin: Node) -> set[str]:
            producers = (self.original.model.producers.get(name) for name in twin.input)
            return {*twin.input, *(name for p in producers if p is not None for name in p.input)}

        def likeness(twin: Node) -> tuple[int, bool]:
            named = bool(twin.name) and node.name.partition("_token_")[0] == twin.name
            return len(weights(twin) & self.original.constants & {*node.input}), named

        twins = [twin for twin in twins if twin.output[0] not in self.optimized.names]
        best = max(map(likeness, twins), default=None)
        twins = [twin for twin in twins if likeness(twin) == best]
        return twins[0] if len(twins) == 1 else None

    def _result(self, twin: Node, layout: Layout, quantized: bool) -> Meaning | None:
        name: str | None = twin.output[0]
        if name and quantized:
            clipped = self.original.after(name, ["Relu", "Clip"])
            name = self.original.after(clipped or name, ["QuantizeLinear"])
        if name is None:
            return None
        channels = None if twin.op_type == "Concat" else layout.channels
        unsigned = self._is_signed(name, otherwise=layout.unsigned)
        return Meaning(name, dataclasses.replace(layout, channels=channels, unsigned=unsigned))

    def _is_signed(self, name: str, otherwise: bool) -> bool:
        node = self.original.model.producers[name]
        if node.op_type != "QuantizeLinear" or len(node.input) < 3 or not node.input[2]:
            return otherwise
        zero_point = node.input[2]
        is_constant = zero_point in self.original.constants
        return is_constant and self.original.value(zero_point).dtype == np.int8

    def _before_reshape(self, name: str) -> Meaning | None:
        """The result of a matrix product that was flattened to be fused with its bias."""
        reshaped = self.optimized.after(name, ["Reshape"])
        if reshaped is None or self.optimized.made_by(name) not in ("Gemm", "FusedGemm"):
            return None
        meaning, target = self._by_name(reshaped), self.optimized.model.producers[reshaped].input[1]
        if meaning is None or target not in self.optimized.constants:
            return None
        shape = tuple(self.optimized.value(target).tolist())
        if 0 in shape:
            return None
        return Meaning(meaning.name, dataclasses.replace(meaning.layout, shape=shape))
