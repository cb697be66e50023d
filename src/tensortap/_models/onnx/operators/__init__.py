"""Operators written from the ONNX specification, where onnx.reference is wrong, slow or narrow.

Each takes a node's inputs by position and its attributes by name, and computes in the dtype of
its inputs. It returns `NotImplemented` to leave a case to onnx.reference.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tensortap._models.onnx.operators import dense, quantized, recurrent, sampling, windows

_SOFTMAX_ALONG_ONE_AXIS = 13  # the opset from which it no longer flattens its input
_RESIZE_WITH_A_REGION = 11

_ARITHMETIC = {"Add": np.add, "Div": np.divide, "Mul": np.multiply, "Sub": np.subtract}
_OPERATORS: Mapping[str, Callable[..., Any]] = {
    "AveragePool": windows.average_pool,
    "BatchNormalization": dense.batch_normalization,
    "Conv": windows.conv,
    "ConvInteger": quantized.conv_integer,
    "ConvTranspose": windows.conv_transpose,
    "DequantizeLinear": quantized.dequantize_linear,
    "Erf": dense.erf,
    "Gelu": dense.gelu,
    "GridSample": sampling.grid_sample,
    "GroupNormalization": dense.group_normalization,
    "Hardmax": dense.hardmax,
    "LayerNormalization": dense.layer_normalization,
    "LogSoftmax": dense.log_softmax,
    "LpPool": windows.lp_pool,
    "LRN": dense.local_response_normalization,
    "MatMul": dense.mat_mul,
    "MatMulInteger": quantized.mat_mul_integer,
    "MaxPool": windows.max_pool,
    "Pow": dense.power,
    "QLinearConv": quantized.q_linear_conv,
    "QLinearMatMul": quantized.q_linear_mat_mul,
    "QuantizeLinear": quantized.quantize_linear,
    "Relu": dense.relu,
    "Resize": sampling.resize,
    "RMSNormalization": dense.rms_normalization,
    "Slice": dense.slice_,
    "Softmax": dense.softmax,
    "Unsqueeze": dense.unsqueeze,
    "Upsample": sampling.upsample,
    **{name: functools.partial(dense.arithmetic, x) for name, x in _ARITHMETIC.items()},
    **{name: functools.partial(recurrent.recurrent, name) for name in ("GRU", "LSTM", "RNN")},
}


def find(op_type: str, opset: int, outputs: int) -> Callable[..., Any] | None:
    operator = _OPERATORS.get(op_type)
    if op_type in ("Softmax", "LogSoftmax", "Hardmax") and opset < _SOFTMAX_ALONG_ONE_AXIS:
        return functools.partial(dense.flattened, _OPERATORS[op_type])
    if op_type == "Resize" and opset < _RESIZE_WITH_A_REGION:
        return sampling.upsample
    if op_type == "MaxPool" and outputs > 1:
        return windows.max_pool_with_indices
    if op_type == "BatchNormalization" and outputs > 1:
        return None
    return operator
