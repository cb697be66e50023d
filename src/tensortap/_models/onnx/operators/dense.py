"""Activations, normalizations, matrix products and the like."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensortap._core.arrays import Array

_ERF_KNOTS_PER_UNIT = 1024
_ERF_SATURATES = 6.0
_CACHE_SIZED = 1 << 14  # elements


@functools.cache
def _erf_series() -> Array:
    """The first Taylor coefficients of erf around evenly spaced knots, highest order first."""
    x = np.arange(int(_ERF_SATURATES * _ERF_KNOTS_PER_UNIT) + 1) / _ERF_KNOTS_PER_UNIT
    slope = 2 / math.sqrt(math.pi) * np.exp(-x * x)
    values = np.array([math.erf(knot) for knot in x])
    higher = [slope * x * (3 - 2 * x * x) / 6, slope * (2 * x * x - 1) / 3, -slope * x]
    return np.stack([*higher, slope, values])


def erf(x: Array) -> Array:
    is_double = x.dtype == np.float64
    series = _erf_series() if is_double else _erf_series()[2:].astype(np.float32)
    flat, result = x.reshape(-1), np.empty(x.size, x.dtype)
    for start in range(0, x.size, _CACHE_SIZED):
        piece = flat[start : start + _CACHE_SIZED]
        size = np.abs(piece, dtype=series.dtype).clip(0, _ERF_SATURATES)
        knot = np.rint(size * _ERF_KNOTS_PER_UNIT)
        index, offset = knot.astype(np.intp), size - knot / _ERF_KNOTS_PER_UNIT
        total = series[0].take(index, mode="clip")
        for coefficients in series[1:]:
            total *= offset
            total += coefficients.take(index, mode="clip")
        result[start : start + _CACHE_SIZED] = np.copysign(total, piece)
    return result.reshape(x.shape)


def arithmetic(function: np.ufunc, a: Array, b: Array, **early: Any) -> Any:
    """onnx.reference copies each result once more. It has the early opsets, and the integers."""
    is_plain = not early and a.dtype == b.dtype and a.dtype.kind == "f" and a.dtype.isbuiltin == 1
    return function(a, b) if is_plain else NotImplemented


def power(x: Array, exponent: Array, **early: Any) -> Any:
    """NumPy takes a hundred times as long for a cube, as in a GELU, as for three products."""
    is_cube = not early and x.dtype.kind == "f" and exponent.shape == () and exponent == 3
    return (np.square(x, dtype=np.float64) * x).astype(x.dtype) if is_cube else NotImplemented


def relu(x: Array, **early: Any) -> Array:
    """NumPy is five times as fast against an array of zeros as against one zero."""
    result = np.zeros_like(x)
    return np.maximum(x, result, out=result)


def gelu(x: Array, *, approximate: str = "none") -> Any:
    if approximate == "tanh":
        return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * (1 + erf(np.asarray(x / math.sqrt(2))))


def softmax(x: Array, *, axis: int = -1) -> Any:
    powers = x - x.max(axis, keepdims=True, initial=-np.inf)
    np.exp(powers, out=powers)
    return np.divide(powers, powers.sum(axis, keepdims=True), out=powers)


def log_softmax(x: Array, *, axis: int = -1) -> Any:
    shifted = x - x.max(axis, keepdims=True, initial=-np.inf)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def hardmax(x: Array, *, axis: int = -1) -> Array:
    result = np.zeros_like(x)
    if x.size:
        np.put_along_axis(result, x.argmax(axis, keepdims=True), 1, axis)
    return result


def flattened(operator: Callable[..., Array], x: Array, *, axis: int = 1) -> Array:
    """The Softmax family of the early opsets, which works on all axes from `axis` on."""
    return operator(x.reshape(*x.shape[:axis], math.prod(x.shape[axis:]))).reshape(x.shape)


def slice_(x: Array, *bounds: Array | None, **listed: Sequence[int]) -> Any:
    if listed:  # the early opsets have no steps, and onnx.reference gets them right
        return NotImplemented
    starts, ends, axes, steps = (
        None if b is None else b.tolist() for b in (*bounds, None, None)[:4]
    )
    index = [slice(None)] * x.ndim
    for i, (start, end) in enumerate(zip(starts or (), ends or (), strict=True)):
        axis = axes[i] if axes else i
        # Going backwards from before the first element starts at it, and not in the void.
        index[axis] = slice(max(start, -x.shape[axis]), end, steps[i] if steps else 1)
    return x[tuple(index)]


def unsqueeze(x: Array, listed: Array | None = None, *, axes: Sequence[int] = ()) -> Array:
    return np.expand_dims(x, tuple(axes if listed is None else listed.ravel().tolist()))


def mat_mul(a: Array, b: Array) -> Any:
    if a.ndim > 2 and b.ndim == 2 and a.size:  # one large product is faster than many small ones
        return (a.reshape(-1, a.shape[-1]) @ b).reshape(*a.shape[:-1], b.shape[1])
    return a @ b


def _standardize(x: Array, axes: tuple[int, ...], epsilon: float) -> tuple[Array, Array, Array]:
    mean = x.mean(axes, keepdims=True)
    centered = x - mean
    inverse = 1 / np.sqrt((centered * centered).mean(axes, keepdims=True) + epsilon)
    return centered * inverse, mean, inverse


def _from_axis(x: Array, axis: int) -> tuple[int, ...]:
    return tuple(range(x.ndim)[axis:])


def _per_channel(values: Array, x: Array) -> Array:
    return values.reshape(values.shape + (1,) * (x.ndim - 1 - values.ndim))


def layer_normalization(
    x: Array,
    scale: Array,
    bias: Array | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Array, Array, Array]:
    standard, mean, inverse = _standardize(x, _from_axis(x, axis), epsilon)
    return standard * scale if bias is None else standard * scale + bias, mean, inverse


def rms_normalization(
    x: Array, scale: Array, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Any:
    power = (x * x).mean(_from_axis(x, axis), keepdims=True)
    return (x / np.sqrt(power + epsilon) * scale).astype(scale.dtype, copy=False)


def group_normalization(
    x: Array,
    scale: Array,
    bias: Array,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Any:
    standard = _standardize(x.reshape(len(x), num_groups, -1), (2,), epsilon)[0].reshape(x.shape)
    # Opset 18 has one scale and one bias to a group.
    scale, bias = (np.repeat(v, x.shape[1] // v.size) for v in (scale, bias))
    return standard * _per_channel(scale, x) + _per_channel(bias, x)


def batch_normalization(
    x: Array, *parameters: Array, epsilon: float = 1e-5, training_mode: int = 0, **_: Any
) -> Any:
    if training_mode:
        return NotImplemented
    scale, bias, mean, variance = (_per_channel(values, x) for values in parameters)
    return ((x - mean) * (scale / np.sqrt(variance + epsilon)) + bias).astype(x.dtype, copy=False)


def local_response_normalization(
    x: Array, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Any:
    margins = [(0, 0), ((size - 1) // 2, size // 2), *[(0, 0)] * (x.ndim - 2)]
    squares = np.pad(x * x, margins)
    total = sum(squares[:, shift : shift + x.shape[1]] for shift in range(size))
    return x / (bias + alpha / size * total) ** beta
