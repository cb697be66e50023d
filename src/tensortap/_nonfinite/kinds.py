"""Finding NaN and infinity in a value, and describing them."""

from __future__ import annotations

import enum
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from tensortap._core import arrays
from tensortap._core.records import Value
from tensortap._observe.statistics import statistics


class Kind(enum.IntEnum):
    """The worst element of a value."""

    FINITE = 0
    MINUS_INFINITY = 1  # the only kind that a mask holds
    INFINITY = 2
    NAN = 3

    @property
    def word(self) -> str:
        return ("finite", "-inf", "inf", "NaN")[self]


def kinds_in(values: Mapping[str, Value]) -> dict[str, Kind]:
    """The values that are not finite. A finite sum clears one in a single pass."""
    # All sums are started before any is read, so that a device is waited for only once.
    types = {name: arrays.type_of(value) for name, value in values.items()}
    sums = {name: x.quick_sum(values[name]) if x else None for name, x in types.items()}
    doubted = (name for name, x in sums.items() if x is None or not math.isfinite(x.item()))
    return {name: kind for name in doubted if (kind := kind_of(values[name]))}


def kind_of(value: Value) -> Kind:
    if isinstance(value, float):
        return _kind_of_range(value, value)
    found = arrays.type_of(value)
    if not (found and found.is_inexact(value) and (size := math.prod(value.shape))):
        return Kind.FINITE
    quick = found.range_and_sum(value, size)
    if quick and not math.isnan(quick[2]):
        return _kind_of_range(*quick[:2])
    numbers = _numbers(value)
    return _kind_of_range(float(numbers.min()), float(numbers.max()))


def _kind_of_range(low: float, high: float) -> Kind:
    if math.isnan(low) or math.isnan(high):
        return Kind.NAN
    if high == math.inf:
        return Kind.INFINITY
    return Kind.MINUS_INFINITY if low == -math.inf else Kind.FINITE


def _numbers(value: Value) -> arrays.Array:
    array = arrays.on_device(value)
    with np.errstate(all="ignore"):
        return np.abs(array) if array.dtype.kind == "c" else array.astype(np.float64)


def cleaned(value: Value) -> Value:
    """The value with ones in place of its NaNs and infinities."""
    if not arrays.is_array(value):
        return 1.0
    array = arrays.to_numpy(value).copy()
    array[~np.isfinite(_numbers(value))] = 1
    return arrays.like(array, value)


def is_near_lowest(value: Value) -> bool:
    """Whether a value holds a finite mask, which overflows when another is added to it."""
    if not arrays.is_inexact(value) or not math.prod(value.shape):
        return False
    lowest = float(arrays.float_info(arrays.on_device(value).dtype).min)
    return bool(_numbers(value).min() <= 0.75 * lowest)


def _where(value: Value, kind: Kind) -> arrays.Array:
    numbers = _numbers(value)
    return np.asarray(np.isnan(numbers) if kind is Kind.NAN else np.isinf(numbers))


def first_index(value: Value, kind: Kind) -> tuple[int, ...]:
    found = _where(value, kind)
    return tuple(int(axis) for axis in np.unravel_index(int(found.argmax()), found.shape))


def share(value: Value, kind: Kind) -> str:
    found = _where(value, kind)
    return f"{found.sum():,} of {found.size:,} elements" if found.size > 1 else "its one element"


def element(value: Value, index: tuple[int, ...], shape: tuple[int, ...]) -> Any:
    """The element that an elementwise operation with a result of `shape` reads for `index`."""
    array = arrays.to_numpy(value)
    lengths = zip(reversed(array.shape), reversed(shape), strict=False)
    if array.ndim > len(shape) or any(own not in (1, whole) for own, whole in lengths):
        return None
    return np.broadcast_to(array, shape)[index].item()


def summary(value: Value) -> str:
    """As in `float32[4, 8], with 3 NaN, otherwise from -2.1 to 3.5`."""
    if not arrays.is_array(value):
        return repr(value)
    found = statistics(value)
    counts = [f"{n:,} {word}" for n, word in [(found.nans, "NaN"), (found.infinities, "inf")] if n]
    parts = [arrays.describe(value), *([f"with {' and '.join(counts)}"] if counts else [])]
    if found.low is not None:
        span = f"from {found.low:.4g} to {found.high:.4g}"
        span = f"all {found.low:.4g}" if found.low == found.high else span
        parts.append(f"otherwise {span}" if counts else span)
    return ", ".join(parts)
