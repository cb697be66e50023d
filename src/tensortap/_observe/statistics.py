"""The range, mean and non-finite counts of a value, cheap enough to take of every value."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from tensortap._core import arrays
from tensortap._core.records import Value

_FAST_DTYPES = {"float16", "bfloat16", "float32", "float64"}

# The least and the greatest element, and their sum.
Summary: TypeAlias = tuple[float, float, float]
# A back end in use may offer a faster way for some strided tensors, given with their size.
shortcuts: set[Callable[[Value, int], Summary | None]] = set()


@dataclass(frozen=True)
class Statistics:
    """The range and mean are over the finite elements, and None where there are none."""

    dtype: str
    shape: tuple[int, ...]
    low: float | None = None
    high: float | None = None
    mean: float | None = None
    nans: int = 0
    infinities: int = 0


def statistics(value: Value) -> Statistics:
    if not arrays.is_array(value):
        value = np.asarray(value)
    dtype, shape = arrays.dtype_name(value), tuple(value.shape)
    size = math.prod(shape)
    if size == 0:
        return Statistics(dtype, shape)
    if dtype in _FAST_DTYPES and (extremes := _extremes_and_sum(value, size)):
        low, high, total = extremes
        # A finite sum proves that every element is finite, and saves the passes that count.
        if math.isfinite(total):
            return Statistics(dtype, shape, low, high, total / size)
    return _thorough(arrays.to_numpy(value), dtype)


def _extremes_and_sum(value: Value, size: int) -> Summary | None:
    if not arrays.is_tensor(value):
        if value.dtype.itemsize < 4:
            return None
        with np.errstate(all="ignore"):
            return float(value.min()), float(value.max()), float(value.sum())
    torch = sys.modules["torch"]
    if value.layout != torch.strided:
        return None
    for shortcut in tuple(shortcuts):
        if found := shortcut(value, size):
            return found
    if not value.is_contiguous():  # reducing in memory order is several times faster
        value = value.permute(sorted(range(value.ndim), key=value.stride, reverse=True))
    low, high = value.detach().aminmax()
    return low.item(), high.item(), value.detach().sum().item()


def _thorough(array: arrays.Array, dtype: str) -> Statistics:
    if array.dtype.kind in "OSU":
        return Statistics(dtype, array.shape)
    if array.dtype.kind in "biu":
        low, high = int(array.min()), int(array.max())
        return Statistics(dtype, array.shape, low, high, float(array.mean(dtype=np.float64)))
    with np.errstate(all="ignore"):
        numbers = np.abs(array) if array.dtype.kind == "c" else array.astype(np.float64)
        nans, infinities = int(np.isnan(numbers).sum()), int(np.isinf(numbers).sum())
        finite = numbers[np.isfinite(numbers)]
        if finite.size == 0:
            return Statistics(dtype, array.shape, nans=nans, infinities=infinities)
        spread = float(finite.min()), float(finite.max()), float((finite / finite.size).sum())
    return Statistics(dtype, array.shape, *spread, nans, infinities)
