"""Which value of the original graph each buffer of the optimized graph holds.

The optimizers keep many names, but those that change a layout keep none. A buffer whose meaning
is not certain is given none: its operations are then judged with a later kernel.
"""

from __future__ import annotations

import dataclasses
import re

import numpy as np

from tensortap._compilers.onnxruntime import layouts
from tensortap._compilers.onnxruntime.blocks import BLOCKED_DOMAIN
from tensortap._compilers.onnxruntime.layouts import PLAIN, BufferLayout, Meaning
from tensortap._compilers.onnxruntime.node_matcher import NodeMatcher, Topology
from tensortap._models.onnx import nodes
from tensortap._models.onnx.graph import OnnxGraph
from tensortap._models.onnx.nodes import Node

_WIDENED_PREFIX = "InsertedPrecisionFreeCast_"
_MERGED_PREFIX = "DoubleQDQRemoved_"
_BLOCKED_NODE = re.compile(r"(.*?)(_bn|_mul)?_nchwc(?:_token_\d+)?", re.DOTALL)
_DUPLICATE = re.compile(r"/duplicated(?:_token_\d+)?$")
# The input that has the scale of a node's quantized result. Most have it last but one.
_RESULT_SCALE = {"QuantizeLinear": 1, "QLinearConcat": 0, "QLinearConv": 6}
# A quantization can be moved across these.
_MOVE_VALUES = {"MaxPool", "NhwcMaxPool", "ReorderInput", "ReorderOutput", "Reshape", "Slice"}
_MOVE_VALUES.update(["Squeeze", "Transpose", "Unsqueeze"])


class BufferMap:
    """The original value that each buffer of the optimized graph holds, where that is known."""

    def __init__(self, original: OnnxGraph, optimized: OnnxGraph) -> None:
        self.original, self.optimized = Topology(original), Topology(optimized)
        self.found = {value.name: Meaning(value.name) for value in optimized.proto.graph.input}
        self._matcher = NodeMatcher(self.original, self.optimized)
        self._nameless: dict[str, BufferLayout] = {}
        self._quantized_early: set[str] = set()
        for node in optimized.nodes:
            for buffer in nodes.yields(node):
                self._trace(node, buffer)

    def layout_of(self, buffer: str) -> BufferLayout:
        return (
            self.found[buffer].layout if buffer in self.found else self._nameless.get(buffer, PLAIN)
        )

    def blocked(self) -> frozenset[str]:
        return frozenset(x for x in self.optimized.model.producers if self.layout_of(x).blocked)

    def _trace(self, node: Node, buffer: str) -> None:
        meaning = self._by_name(buffer)
        if meaning is None and buffer == node.output[0]:
            meaning = self._inferred(node)
        first = next(iter(self.optimized.variables(node)), "")
        moved = first in self._quantized_early and node.op_type in _MOVE_VALUES
        if moved or (meaning is None and buffer.endswith("_post_dq")):
            self._quantized_early.add(buffer)
        if meaning and not self._has_changed(node, buffer, meaning.name):
            self.found[buffer] = meaning
            return
        is_blocked = node.domain == BLOCKED_DOMAIN or self.layout_of(first).blocked
        # To broadcast between blocked buffers, the runtime reshapes the blocks into an axis.
        if is_blocked and node.op_type not in ("ReorderOutput", "Reshape"):
            keeps_channels = node.op_type not in ("Conv", "Concat")
            channels = self.layout_of(first).channels if keeps_channels else None
            self._nameless[buffer] = BufferLayout(blocked=True, channels=channels)

    def _has_changed(self, node: Node, buffer: str, name: str) -> bool:
        """Whether an optimizer has put something else where a value was."""
        origin = self.original.model.producers.get(name)
        if origin is None:
            return False
        if origin.op_type == "QuantizeLinear":
            scale = self._scale_of_result(node)
            return scale.startswith(_MERGED_PREFIX) and not self._matcher.has_scale(origin, scale)
        if origin.op_type == node.op_type == "DequantizeLinear" and name in self.original.constants:
            return not self._same_weight(origin.input[0], node.input[0])
        if buffer in self._quantized_early:
            while (later := self.original.after(name, _MOVE_VALUES)) is not None:
                name = later
            return self.original.after(name, ["QuantizeLinear"]) is not None
        return False

    def _scale_of_result(self, node: Node) -> str:
        """The scale with which it was quantized, perhaps before it was moved about."""
        producers = self.optimized.model.producers
        while node.op_type in _MOVE_VALUES and node.input[0] in producers:
            node = producers[node.input[0]]
        position = _RESULT_SCALE.get(node.op_type, -2)
        return str(node.input[position]) if len(node.input) > abs(position) else ""

    def _same_weight(self, before: str, after: str) -> bool:
        """A quantized weight may have been transposed in place."""
        return np.array_equal(self.original.value(before), self.optimized.value(after))

    def _by_name(self, name: str) -> Meaning | None:
        if name in self.original.names:
            return Meaning(name)
        bare = _DUPLICATE.sub("", name.removeprefix(_WIDENED_PREFIX))
        widened = name.startswith(_WIDENED_PREFIX)
        return Meaning(bare, BufferLayout(widened=widened)) if bare in self.original.names else None

    def _inferred(self, node: Node) -> Meaning | None:
        if node.op_type in ("Transpose", "ReorderInput", "ReorderOutput"):
            return self._rearranged(node)
        if node.domain == BLOCKED_DOMAIN:
            return self._blocked(node)
        # The pieces of an operator that the runtime expands are none of the model's nodes.
        if node.output[0].startswith("_inlfunc_"):
            return None
        given = self.optimized.variables(node)
        operands = [self.found[buffer] for buffer in given if buffer in self.found]
        if operands and len(operands) == len(given):
            return self._matcher.result_of(node, operands) or self._before_reshape(node.output[0])
        gate = (
            self.optimized.model.producers.get(given[-1])
            if node.op_type == "Mul" and given
            else None
        )
        if operands and gate and gate.op_type == "HardSigmoid" and gate.input[0] == given[0]:
            return self._matcher.hard_swish(operands[0])
        return self._before_reshape(node.output[0])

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
        channels = self._channels_read(node.output[0], before) if entering else None
        readers = self.optimized.readers[node.output[0]]
        if entering and channels is None and any(reader.op_type == "Conv" for reader in readers):
            return None  # it may have been padded for the convolution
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

    def _channels_read(self, buffer: str, value: Meaning) -> int | None:
        hinted = (self._hint(n)[1] for n in self.optimized.readers[buffer] if n.input[0] == buffer)
        direct = () if value.layout.axes else self.original.readers[value.name]
        convs = (n for n in direct if n.op_type == "Conv" and n.input[0] == value.name)
        for conv in [*hinted, *convs]:
            if conv is not None and (shape := self._filter_shape(conv)):
                return int(shape[1] * nodes.attributes(conv).get("group", 1))
        return None

    def _has_known_channels(self, buffer: str) -> bool:
        """The channels of a blocked buffer may include padding that was never traced."""
        return buffer in self.found or self.layout_of(buffer).channels is not None

    def _blocked(self, node: Node) -> Meaning | None:
        hint, conv = self._hint(node)
        if hint is None or hint.layout.axes:
            return None
        if shape := self._filter_shape(conv):
            channels: int | None = shape[0]
        elif conv is None and self._has_known_channels(node.input[0]):
            channels = self.layout_of(node.input[0]).channels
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
        return Meaning(name, BufferLayout(True, channels, widened=hint.layout.widened))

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
