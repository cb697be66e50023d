"""Measuring every band of a float32 value in one pass, where a compiler in use has a kernel for it.

NumPy takes a dozen passes, on one thread.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tensortap._core import arrays
from tensortap._core.arrays import Array
from tensortap._numerics.bands import Band, bands_for
from tensortap._numerics.measure import Norms

_SMALLEST = 1 << 17  # elements; a model without larger values is spared the build
_BIAS = 127
_LOW_ENDS = np.append(0.0, 2.0 ** np.arange(1 - _BIAS, _BIAS + 1))
_LARGEST = 2.0**126  # no mask value or infinity is within twice this


class Table(NamedTuple):
    """Of the elements with each of the 256 exponents of the reference. A NaN shows in a sum."""

    squares: Array
    squared_errors: Array
    counts: Array
    lost_zeros: Array  # how many are zero, while the reference has other bits
    largest: Array
    largest_error: Array
    overshoot: Array  # the largest error beyond the tolerance, or 0


class Measured(NamedTuple):
    """One band."""

    size: Norms
    error: Norms
    overshoot: np.float32
    has_lost_zeros: bool


# Each takes a value, its reference, both in one piece of memory, and a relative tolerance.
kernels: set[Callable[[Array, Array, float], Table | None]] = set()


def in_one_pass(actual: Array, expected: Array, tolerance: float) -> dict[Band, Measured] | None:
    """None where there is no kernel for them, or an element may have a `special_class`."""
    if not kernels or expected.size < _SMALLEST or actual.shape != expected.shape:
        return None
    e, a = arrays.in_memory_order(expected, actual)
    if not all(
        isinstance(x, np.ndarray) and x.dtype == np.float32 and x.flags.c_contiguous for x in (a, e)
    ):
        return None
    table = next(filter(None, (kernel(a, e, tolerance) for kernel in tuple(kernels))), None)
    if table is None or not np.isfinite(table.squared_errors).all():
        return None
    if max(table.largest.max(), table.largest_error.max()) >= _LARGEST:
        return None
    bands = bands_for(table.counts[:-1].astype(np.int64), _BIAS)
    return {
        band: _together(Table(*(x[:-1][band.holds(_LOW_ENDS)] for x in table))) for band in bands
    }


def _together(rows: Table) -> Measured:
    count = int(rows.counts.sum())
    return Measured(
        Norms(math.sqrt(rows.squares.sum()), count, float(rows.largest.max())),
        Norms(math.sqrt(rows.squared_errors.sum()), count, float(rows.largest_error.max())),
        np.float32(rows.overshoot.max()),
        bool(rows.lost_zeros.any()),
    )
