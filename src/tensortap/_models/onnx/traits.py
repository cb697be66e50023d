"""What the judge must know about an operator, besides its result."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Literal, TypeAlias

from tensortap._core.graph import Nature
from tensortap._core.precision import QUANTIZED
from tensortap._models.onnx import nodes
from tensortap._models.onnx.nodes import Node

Sums: TypeAlias = Literal["reduction", "product", "axis"]

_SUMMING: dict[Sums, str] = {
    "reduction": """AveragePool GlobalAveragePool GlobalLpPool LpPool NegativeLogLikelihoodLoss
        ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMean ReduceProd ReduceSum
        ReduceSumSquare SoftmaxCrossEntropyLoss""",
    "product": """Attention Conv ConvTranspose DeformConv Einsum Gemm GRU LinearAttention LSTM
        GroupQueryAttention MatMul MultiHeadAttention RNN""",
    "axis": """CumProd CumSum Det DFT GridSample GroupNormalization InstanceNormalization
        LayerNormalization LogSoftmax LpNormalization LRN MeanVarianceNormalization Resize
        RMSNormalization RoiAlign Softmax STFT Upsample""",
}
_SUMS = {op_type: sums for sums, op_types in _SUMMING.items() for op_type in op_types.split()}
_COMPOUND = """BatchNormalization Celu Elu Erf Gelu HardSigmoid HardSwish Mean Mish
    RotaryEmbedding Selu Sigmoid Softplus Softsign Sum Swish"""
# These take several roundings. For a half type they compute in float32 and round once.
WIDENED = frozenset([*_SUMS, *_COMPOUND.split()])
_RANDOM = {"Bernoulli", "Multinomial"}
_RANDOM.update(f"Random{law}{like}" for law in ("Normal", "Uniform") for like in ("", "Like"))
_QUANTIZING = {"DynamicQuantizeLinear", "QLinearConv", "QLinearMatMul", "QuantizeLinear"}
_SATURATING = {"Gelu", "GRU", "LSTM", "Mish", "Sigmoid", "Softplus", "Swish"}
_SATURATING |= {"BlackmanWindow", "HammingWindow", "HannWindow"}  # whose ends cancel to about 0


def sums(node: Node) -> Sums | None:
    return next(filter(None, (_SUMS.get(inner.op_type) for inner in nodes.walk([node]))), None)


def settings(node: Node) -> tuple[str, ...]:
    return tuple(node.input[1:]) if node.op_type in ("Resize", "Upsample") else ()


def is_quantized(node: Node) -> bool:
    """Whether it makes or reads numbers on a grid of 16 bits or fewer."""
    return bool(QUANTIZED.search(node.op_type))


def draws(members: Iterable[Node]) -> bool:
    """Whether one of these nodes has a generator of its own in a session."""
    return any(inner.op_type in _RANDOM for inner in nodes.walk(list(members)))


def nature(node: Node, is_zero: Callable[[str], bool]) -> Nature | None:
    """`is_zero` tells whether a name is that of a constant zero or false."""
    for inner in nodes.walk([node]):
        switches = inner.input[1:] if inner.op_type == "Dropout" else []
        drops = len(switches) == 2 and switches[1] and not any(map(is_zero, switches))
        if inner.op_type in _RANDOM or drops:
            return "random"
    if node.op_type in _SATURATING:
        return "saturates"
    return "quantizes" if node.op_type in _QUANTIZING else None
