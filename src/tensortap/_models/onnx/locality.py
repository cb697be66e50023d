"""Which elements of its inputs a node needs for an element of its result."""

from __future__ import annotations

from collections.abc import Mapping

from tensortap._models.onnx import nodes
from tensortap._models.onnx.nodes import Node

_ELEMENTWISE = """Abs Add Clip Div Elu Erf Exp Gelu HardSigmoid HardSwish LeakyRelu Log Mul Neg Pow
    PRelu Relu Sigmoid Softplus Sqrt Sub Tanh Where""".split()  # noqa: SIM905
_ALL = tuple(range(-8, 0))  # a node does not tell its rank


def free_axes(node: Node) -> tuple[int, ...]:
    """As in `Operation`. An operator that is not known here has none."""
    if nodes.is_standard(node) and node.op_type in _ELEMENTWISE:
        return () if "broadcast" in nodes.attributes(node) else _ALL
    return tuple({axis: None for axes in operand_axes(node) for axis in axes})


def operand_axes(node: Node) -> tuple[Mapping[int, int], ...]:
    """As in `Operation`."""
    if not (nodes.is_standard(node) and node.op_type in ("Conv", "Gemm", "MatMul")):
        return ()
    if len({*(reads := nodes.reads(node))}) < len(reads):
        return ()
    if node.op_type == "MatMul":
        batch = {axis: axis for axis in _ALL[:-2]}
        return {**batch, -2: -2}, {**batch, -1: -1}
    settings = nodes.attributes(node)
    if node.op_type == "Gemm":
        rows, columns = -1 if settings.get("transA") else -2, -2 if settings.get("transB") else -1
        return ({-2: rows}, {-1: columns}, {-2: -2, -1: -1})[: len(reads)]
    window = settings.get("kernel_shape") or settings.get("strides")
    if window and settings.get("group", 1) == 1:
        channels = -1 - len(window)
        return ({}, {channels: channels - 1}, {channels: -1})[: len(reads)]
    return ()
