"""Matrix products whose activations the runtime quantizes, though the specification does not.

It does so on purpose when it fuses quantized weights into a product, or when a node allows it. The
kernel is held to that recipe, and the recipe's distance from the model explains a difference.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from tensortap._core.arrays import Array
from tensortap._core.findings import Audit, Drift, Growth
from tensortap._core.graph import Kernel, Operation
from tensortap._core.precision import FLOAT32_ROUNDOFF
from tensortap._core.records import Value
from tensortap._core.text import counted
from tensortap._models.onnx import nodes
from tensortap._models.onnx.graph import OnnxGraph
from tensortap._models.onnx.nodes import Node
from tensortap._numerics import measure

_PRODUCTS = ("MatMul", "Gemm", "MatMulNBits")
_IN_EIGHT_BITS = 4  # an accuracy_level
_TOP_LEVEL = 127


def as_run(node: Node, operations: Sequence[Operation]) -> list[Operation]:
    """The operations of a node's kernel, with its product as the node computes it."""
    settings = nodes.attributes(node) if node.op_type == "MatMulNBits" else {}
    products = [op for op in operations if op.kind in _PRODUCTS]
    if settings.get("accuracy_level") != _IN_EIGHT_BITS or not products:
        return list(operations)
    product = products[-1]

    def evaluate(inputs: Sequence[Value], precise: bool) -> Sequence[Value]:
        return product.evaluate([_snapped(inputs[0], settings["block_size"]), *inputs[1:]], precise)

    narrow = dataclasses.replace(product, evaluate=evaluate, nature="quantizes")
    return [narrow if op is product else op for op in operations]


def _snapped(x: Array, block_size: int) -> Array:
    """Each block of a row, rounded to the levels that its largest element sets."""
    width = x.shape[-1]
    rows = x.reshape(-1, width).astype(np.result_type(x, np.float32))
    blocks = np.pad(rows, [(0, 0), (0, -width % block_size)]).reshape(-1, block_size)
    step = np.abs(blocks).max(-1, keepdims=True) / _TOP_LEVEL
    snapped = np.rint(blocks / np.where(step == 0, 1, step)) * step
    return np.asarray(snapped.reshape(len(rows), -1)[:, :width].reshape(x.shape), x.dtype)


def audit(model: OnnxGraph, feed: Mapping[str, Value], kernels: Sequence[Kernel]) -> Audit:
    """Measure what the first such product loses."""
    operations = (op for kernel in kernels for op in kernel.operations)
    narrow = [op for op in operations if op.kind in _PRODUCTS and op.nature == "quantizes"]
    if not narrow:
        return Audit()
    first = narrow[0]
    values = model.compute([*first.inputs, *first.outputs], model.with_defaults(feed))
    (result,) = first.evaluate([values[name] for name in first.inputs], False)
    error = measure.relative_error(result, values[first.outputs[0]])
    is_asked = first.kind == "MatMulNBits"
    remedy = "Quantizing with " if is_asked else "The session setting session.qdq_matmulnbits_"
    warning = (
        f"ONNX Runtime quantizes the activations of {counted(len(narrow), 'product')} to 8 bits. "
        f"{remedy}accuracy_level=1 keeps them in float32."
    )
    growth = Growth(0.0, error, error / FLOAT32_ROUNDOFF, first, "quantization")
    return Audit(drifts=[Drift(None, error, (growth,))], warnings=[warning])
