"""Quantization, and products of integers, which float64 sums exactly and far faster."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np
import onnx

from tensortap._core import arrays
from tensortap._core.arrays import Array
from tensortap._models.onnx.operators import dense, windows

_FLOAT32_COUNTS_TO = 2**24


def _spread(values: Array, x: Array, axis: int, block_size: int = 0) -> Array:
    """A scale or a zero point, shaped to broadcast against `x`."""
    if values.size == 1:
        return values.reshape(())
    if block_size:
        return values.take(np.arange(x.shape[axis]) // block_size, axis)
    return values.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))


def _onto_grid(levels: Array, zero_point: Array, dtype: np.dtype[Any]) -> Any:
    limits = ml_dtypes.iinfo(dtype)
    wide = np.rint(levels.astype(np.float64)) + zero_point.astype(np.float64)
    return np.clip(wide, limits.min, limits.max).astype(np.int32).astype(dtype)


def quantize_linear(
    x: Array,
    scale: Array,
    zero_point: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Any:
    if zero_point is None:
        element_type = output_dtype or onnx.TensorProto.UINT8
        zero_point = np.zeros((), onnx.helper.tensor_dtype_to_np_dtype(element_type))
    if precision or arrays.is_inexact(zero_point):
        return NotImplemented
    levels = np.asarray(x / _spread(scale, x, axis, block_size))
    return _onto_grid(levels, _spread(zero_point, x, axis, block_size), zero_point.dtype)


def dequantize_linear(
    x: Array,
    scale: Array,
    zero_point: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Any:
    working = np.float64 if scale.dtype == np.float64 else np.float32
    levels = x.astype(working)
    if zero_point is not None:
        levels = levels - _spread(zero_point, x, axis, block_size).astype(working)
    dtype = onnx.helper.tensor_dtype_to_np_dtype(output_dtype) if output_dtype else scale.dtype
    values = levels * _spread(scale, x, axis, block_size).astype(working)
    return values.astype(dtype, copy=False)


def _centered(x: Array, zero_point: Array | None, axis: int) -> Array:
    if zero_point is None:
        return x.astype(np.float32)
    offset = zero_point if zero_point.ndim > 1 else _spread(zero_point, x, axis)
    return x.astype(np.float32) - offset.astype(np.float32)


def _integer_product(a: Array, b: Array, a_zero: Array | None, b_zero: Array | None) -> Array:
    left, right = _centered(a, a_zero, -2), _centered(b, b_zero, -1)
    bound = np.abs(left).sum(-1).max(initial=0) * np.abs(right).max(initial=0)
    if bound >= _FLOAT32_COUNTS_TO:
        left, right = left.astype(np.float64), right.astype(np.float64)
    return np.asarray(dense.mat_mul(left, right))


def mat_mul_integer(
    a: Array, b: Array, a_zero: Array | None = None, b_zero: Array | None = None
) -> Array:
    return _integer_product(a, b, a_zero, b_zero).astype(np.int32)


def conv_integer(
    x: Array,
    weight: Array,
    x_zero: Array | None = None,
    weight_zero: Array | None = None,
    **settings: Any,
) -> Array:
    operands = _centered(x, x_zero, 1), _centered(weight, weight_zero, 0)
    return windows.conv(*(v.astype(np.float64) for v in operands), **settings).astype(np.int32)


def q_linear_mat_mul(*inputs: Array) -> Any:
    a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero = inputs
    if any(map(arrays.is_inexact, (a, b, y_zero))):
        return NotImplemented
    rows = a_scale if a_scale.ndim > 1 else _spread(a_scale, a, -2)
    factor = rows * b_scale.astype(np.result_type(b_scale, np.float32)) / y_scale
    product = _integer_product(a, b, a_zero, b_zero).astype(factor.dtype)
    return _onto_grid(product * factor, y_zero, y_zero.dtype)


def q_linear_conv(*inputs: Array, **settings: Any) -> Any:
    x, x_scale, x_zero, weight, weight_scale, weight_zero, y_scale, y_zero, *bias = inputs
    total = conv_integer(x, weight, x_zero, weight_zero, **settings)
    if bias and bias[0] is not None:
        total = total + _spread(bias[0], total, 1)
    factor = x_scale * _spread(weight_scale, total, 1) / y_scale
    return _onto_grid(total.astype(factor.dtype) * factor, y_zero, y_zero.dtype)
