"""The IR's operators that sum or cancel, in NumPy, where they have a float64 form too.

Each takes a node's inputs by position and its attributes by name, and may return `NotImplemented`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tensortap._core.arrays import Array
from tensortap._models.onnx.operators import dense, windows


def _elementwise(function: np.ufunc, a: Array, b: Array, *, auto_broadcast: str, **_: Any) -> Any:
    return function(a, b) if auto_broadcast.lower() in ("numpy", "none") else NotImplemented


def _reduced(function: Any, x: Array, axes: Array, *, keep_dims: bool) -> Any:
    return function(x, tuple(axes.ravel().tolist()), keepdims=keep_dims)


def _mat_mul(a: Array, b: Array, *, transpose_a: bool, transpose_b: bool) -> Any:
    pairs = (a, transpose_a), (b, transpose_b)
    return dense.mat_mul(*(x.swapaxes(-1, -2) if turn and x.ndim > 1 else x for x, turn in pairs))


def _convolution(
    x: Array,
    weight: Array,
    *,
    auto_pad: str,
    pads_begin: Sequence[int],
    pads_end: Sequence[int],
    **geometry: Any,
) -> Any:
    """The weight of a grouped one has the groups along a further axis."""
    pads, group = [*pads_begin, *pads_end], len(weight) if weight.ndim > x.ndim else 1
    if min(pads, default=0) < 0:
        return NotImplemented
    filters = weight.reshape(-1, *weight.shape[1 - x.ndim :])
    return windows.conv(x, filters, group=group, auto_pad=auto_pad.upper(), pads=pads, **geometry)


def _mvn(x: Array, axes: Array, *, eps: float, eps_mode: str, normalize_variance: bool) -> Any:
    centered = x - _reduced(np.mean, x, axes, keep_dims=True)
    if not normalize_variance:
        return centered
    variance = _reduced(np.mean, centered * centered, axes, keep_dims=True)
    is_inside = eps_mode.upper() == "INSIDE_SQRT"
    return centered / (np.sqrt(variance + eps) if is_inside else np.sqrt(variance) + eps)


def _attention(query: Array, key: Array, value: Array, *rest: Array, causal: bool) -> Any:
    mask, scale, sink = (*rest, None, None, None)[:3]
    if sink is not None:
        return NotImplemented
    scores = query @ key.swapaxes(-1, -2) * (query.shape[-1] ** -0.5 if scale is None else scale)
    if causal:
        mask = np.tri(*scores.shape[-2:], dtype=bool)
    if mask is not None and mask.dtype == bool:
        scores = np.where(mask, scores, -np.inf)
    elif mask is not None:
        scores = scores + mask
    return dense.softmax(scores) @ value


def _gelu(x: Array, *, approximation_mode: str = "none") -> Any:
    return dense.gelu(x, approximate=approximation_mode.lower())


# By the name of the operator, and the operator set in which it got the form that is meant.
OPERATORS: Mapping[tuple[str, str], Callable[..., Any]] = {
    ("Add", "opset1"): functools.partial(_elementwise, np.add),
    ("Convolution", "opset1"): _convolution,
    ("Gelu", "opset7"): _gelu,
    ("GroupConvolution", "opset1"): _convolution,
    ("MatMul", "opset1"): _mat_mul,
    ("Multiply", "opset1"): functools.partial(_elementwise, np.multiply),
    ("MVN", "opset6"): _mvn,
    ("ReduceMean", "opset1"): functools.partial(_reduced, np.mean),
    ("ReduceSum", "opset1"): functools.partial(_reduced, np.sum),
    ("ScaledDotProductAttention", "opset13"): _attention,
    ("Softmax", "opset1"): dense.softmax,
    ("Softmax", "opset8"): dense.softmax,
    ("Subtract", "opset1"): functools.partial(_elementwise, np.subtract),
}
