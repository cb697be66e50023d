"""The quantized nodes of an ONNX model: how each moves by a level, and its form in floats."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Container, Iterator, Sequence

import numpy as np
from onnx.helper import make_node

from tensortap._core import arrays
from tensortap._core.arrays import Array
from tensortap._core.dataflow import Mend
from tensortap._core.graph import Operation
from tensortap._core.levels import Dither, OnLevels, are_levels
from tensortap._core.records import Value
from tensortap._models.onnx import nodes, traits
from tensortap._models.onnx.graph import OnnxGraph
from tensortap._models.onnx.nodes import Node
from tensortap._models.onnx.operators import quantized

_LOWEST_BITS = {2: 0x55, 4: 0x11}  # of each number that is packed into a byte
_CONVERSIONS = {"DequantizeLinear", "DynamicQuantizeLinear", "QuantizeLinear"}
_IN_FLOATS = {
    *("Add", "AveragePool", "Concat", "Conv", "Gemm", "GlobalAveragePool", "LeakyRelu"),
    *("MatMul", "Mul", "Sigmoid", "Softmax", "Where"),
}


def levels_of(graph: OnnxGraph, variables: Container[str]) -> dict[Operation, OnLevels]:
    """For the nodes that are quantized, or that look a quantized weight up."""
    found, kept = {}, _needed_as_levels(graph)
    for op in graph.source.operations:
        if (node := graph.producers.get(op.outputs[0])) is None:
            continue
        if node.op_type == "QuantizeLinear":
            unrounded = functools.partial(_unrounded, node) if op.outputs[0] not in kept else None
            found[op] = OnLevels(functools.partial(_with_moved_result, op), unrounded)
        elif node.op_type == "DequantizeLinear":
            is_stored = op.inputs[0] not in variables
            found[op] = OnLevels(functools.partial(_with_moved_levels, op, node, is_stored))
        elif traits.is_quantized(node) or _reads_levels(op, graph, variables):
            found[op] = OnLevels(functools.partial(_with_moved_inputs, op, node, variables))
    return found


def _needed_as_levels(graph: OnnxGraph) -> set[str]:
    """The values that lead to a quantized kernel without being converted or computed with."""
    needed = set[str]()
    for node in reversed(graph.nodes):
        is_between = not (traits.sums(node) or needed.isdisjoint(node.output))
        if node.op_type not in _CONVERSIONS and (traits.is_quantized(node) or is_between):
            needed.update(node.input)
    return needed


def _reads_levels(op: Operation, graph: OnnxGraph, variables: Container[str]) -> bool:
    stored = (x for x in op.inputs if x not in variables and x not in graph.producers)
    weights = (graph.weight(x, aligned=False) for x in stored if x in graph.source.producers)
    return any(are_levels(x) and x.ndim > 1 for x in weights)


def _with_moved_result(op: Operation, inputs: Sequence[Value], dither: Dither) -> list[Value]:
    return [dither.flipped(x) for x in op.evaluate(inputs, False)]


def _with_moved_levels(
    op: Operation, node: Node, is_stored: bool, inputs: Sequence[Value], dither: Dither
) -> list[Value]:
    """Those of a weight, or of a bias in int32. Zeros alone are exact, and their scale is 1."""
    [plain], (levels, scale, *zero) = op.evaluate(inputs, False), inputs
    if not is_stored:
        return [plain]
    [moved] = op.evaluate([dither.flipped(levels), scale, *zero], False)
    axes = list(range(plain.ndim))
    if scale.ndim == 1 and scale.size > 1:
        del axes[nodes.attributes(node).get("axis", 1) if plain.ndim > 1 else 0]
    return [np.where(plain.any(tuple(axes), keepdims=True), moved, plain)]


def _unrounded(node: Node, inputs: Sequence[Value]) -> list[Value]:
    value, scale, *zero = inputs
    settings = {k: x for k, x in nodes.attributes(node).items() if k in ("axis", "block_size")}
    scaled = quantized.dequantize_linear(value, 1 / scale.astype(np.float32), **settings)
    shift = (-x.astype(np.float32) for x in zero)
    return [quantized.dequantize_linear(scaled, np.ones((), np.float32), *shift, **settings)]


def _with_moved_inputs(
    op: Operation, node: Node, variables: Container[str], inputs: Sequence[Value], dither: Dither
) -> Sequence[Value]:
    def moved(at: int, value: Array) -> Array:
        if op.inputs[at] in variables:
            is_rounded = op.kind.startswith("DynamicQuantize")
            level = np.ptp([0, value.min(), value.max()]) / 255 if is_rounded else 0
            return dither.moved(value, level) if level else value
        # A zero point for each channel comes after a scale, or after the weight itself.
        earlier = (x for x in inputs[:at] if x.size >= value.size)
        is_scale = (arrays.is_inexact(x) and x.ndim == 1 for x in earlier)
        is_zero_point = value.ndim == 1 and at > 0 and (any(is_scale) or "Integer" in op.kind)
        if not are_levels(value) or not value.squeeze().ndim or is_zero_point:
            return value
        return dither.flipped(value, _LOWEST_BITS.get(nodes.attributes(node).get("bits", 8), 1))

    return op.evaluate([moved(at, x) if x.size else x for at, x in enumerate(inputs)], False)


def other_grids(
    graph: OnnxGraph, part: Sequence[Operation], read: Callable[[str], Value], _: object
) -> Iterator[Mend]:
    """The `mistakes`: levels that are read with another scale or zero point than they have."""
    for op in (x for x in part if x.kind == "DequantizeLinear"):
        maker = graph.producers.get(op.inputs[0])
        grids = (
            op.inputs[1:],
            maker.input[1:] if maker and maker.op_type == "QuantizeLinear" else (),
        )
        for word, *names in zip(("scale", "zero point"), *grids, strict=False):
            ours, theirs = map(read, names)
            if not np.array_equal(ours, theirs):
                how = f"{ours.flat[0]:.6g}, but it was quantized with {theirs.flat[0]:.6g}"
                said = f"{op.inputs[0]} is read with the {word} {how}."
                yield Mend(said, {names[0]: theirs}, names[:1])


def spelled_out(graph: OnnxGraph) -> OnnxGraph:
    """With each operator from levels to levels as its float form between conversions.

    Such a model holds no floating value for many nodes, and so none that could be paired.
    """
    return graph.with_nodes([x for node in graph.nodes for x in _in_floats(node)], {})


def _in_floats(node: Node) -> Iterator[Node]:
    kind, settings = node.op_type.removeprefix("QLinear"), nodes.attributes(node)
    kind, inputs, result = kind.replace("QGemm", "Gemm"), list(node.input), node.output[0]
    if kind == node.op_type or kind not in _IN_FLOATS or settings.pop("channels_last", 0):
        yield node
        return
    settings.pop("opset", None)
    names = (f"{result}_float{at or ''}" for at in itertools.count())
    plain, bias = [inputs.pop(0)] if kind == "Where" else [], ""
    if kind in ("Conv", "Gemm"):
        at = 8 if kind == "Conv" else 6
        inputs += [""] * (9 - len(inputs))
        bias = inputs.pop(at)
    inputs += [""] * ((2 - len(inputs)) % 3)
    grid, inputs = (inputs[:2], inputs[2:]) if kind == "Concat" else (inputs[-2:], inputs[:-2])
    computed = next(names) if grid[0] else result
    is_transposed = kind == "Conv" or settings.get("transB")
    for at in range(0, len(inputs), 3):
        plain.append(next(names))
        read = list(filter(None, inputs[at : at + 3]))
        yield make_node("DequantizeLinear", read, plain[-1:], axis=0 if is_transposed else -1)
    if bias:
        yield make_node("Mul", [inputs[1], inputs[4]], [scale := next(names)])
        yield make_node("DequantizeLinear", [bias, scale], [bias := next(names)], axis=-1)
    settings |= {"beta": settings["alpha"]} if kind == "Gemm" and "alpha" in settings else {}
    yield make_node(kind, [*plain, *filter(None, [bias])], [computed], node.name, **settings)
    if grid[0]:
        yield make_node("QuantizeLinear", [computed, *filter(None, grid)], [result])
