"""The range, mean and non-finite counts of a value, cheap enough to take of every value."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from tensortap._core import arrays
from tensortap._core.records import Value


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
    if (array_type := arrays.type_of(value)) is None:
        return statistics(np.asarray(value))
    dtype, shape = arrays.dtype_name(value), tuple(value.shape)
    size = math.prod(shape)
    if size == 0:
        return Statistics(dtype, shape)
    if extremes := array_type.range_and_sum(value, size):
        low, high, total = extremes
        # A finite sum proves that every element is finite, and saves the passes that count.
        if math.isfinite(total):
            return Statistics(dtype, shape, low, high, total / size)
    return _thorough(arrays.on_device(value), dtype)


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
