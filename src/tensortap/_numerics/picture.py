"""Small summaries of a value and its error, for a report to draw."""

from __future__ import annotations

import itertools

import numpy as np

from tensortap._core import arrays
from tensortap._core.arrays import Array
from tensortap._core.findings import Picture
from tensortap._core.records import Value
from tensortap._numerics import measure

_MAP_SAMPLE = 1 << 16  # elements
_BINS = 24
_MAP_ROWS, _MAP_COLUMNS = 12, 24


def picture(value: Value, reference: Value | None = None, roughly: bool = False) -> Picture | None:
    """A histogram of `value` and, given a reference, a map of where the two differ.

    A map that is drawn `roughly` goes by a sample of the rows.
    """
    array = arrays.on_device(value)
    if array.size == 0 or not measure.is_numeric(array):
        return None
    some = measure.sample(array)
    sample, is_sample = measure.as_real(some).ravel(), some.size < array.size
    is_drawn = _is_drawn(sample, array)
    left_out, sample = _kinds(sample[~is_drawn]), sample[is_drawn]
    if is_sample:
        sample = np.concatenate([sample, _extremes(array)])
    low, high = (float(sample.min()), float(sample.max())) if sample.size else (0.0, 0.0)
    bins = ((sample - low) / (high - low or 1.0) * _BINS).astype(np.int64)
    counts = tuple(np.bincount(np.minimum(bins, _BINS - 1), minlength=_BINS).tolist())
    errors = () if reference is None else _error_map(array, arrays.on_device(reference), roughly)
    return Picture(arrays.describe(array), low, high, counts, errors, left_out, is_sample)


def _is_drawn(numbers: Array, array: Array) -> Array:
    is_number: Array = measure.special_class(numbers, array.dtype) == 0
    return is_number & (np.abs(numbers) < 1e300)


def _extremes(array: Array) -> list[float]:
    """The least and the largest of the numbers that are drawn, which a sample would miss."""
    if array.dtype.kind != "c":
        with np.errstate(all="ignore"):
            found = [float(array.min()), float(array.max())]
        if _is_drawn(np.array(found), array).all():
            return found
    pieces = (x[_is_drawn(x, array)] for (x,) in measure.chunks(array))
    found = [float(end) for x in pieces if x.size for end in (x.min(), x.max())]
    return [min(found), max(found)] if found else []


def _kinds(numbers: Array) -> tuple[tuple[str, int], ...]:
    kinds = {
        "NaN": np.isnan(numbers),
        "infinite": np.isinf(numbers),
        "at the end of its type's range, as in a mask": np.isfinite(numbers),
    }
    return tuple((words, int(found.sum())) for words, found in kinds.items() if found.any())


def _error_map(actual: Array, expected: Array, roughly: bool) -> tuple[tuple[float, ...], ...]:
    if actual.shape != expected.shape or not measure.is_numeric(expected):
        return ()
    columns = next((length for length in reversed(actual.shape) if length > 1), 1)
    a, e = actual.reshape(-1, columns), expected.reshape(-1, columns)
    if roughly and (stride := min(a.size // _MAP_SAMPLE, len(a) // (2 * _MAP_ROWS))) > 1:
        a, e = a[:: stride | 1], e[:: stride | 1]
    edges = np.linspace(0, columns, min(columns, _MAP_COLUMNS), endpoint=False).astype(np.int64)
    is_complex = "c" in (a.dtype.kind, e.dtype.kind)
    bands, rows = min(len(a), _MAP_ROWS), []
    for start, stop in itertools.pairwise(len(a) * band // bands for band in range(bands + 1)):
        x, y = a[start:stop], e[start:stop]
        with np.errstate(all="ignore"):
            x, y = (x, y.astype(np.complex128)) if is_complex else measure.for_subtraction(x, y)
            error = np.abs(x - y)
            if not np.isfinite((largest := error.max(axis=0)).max()):
                error[np.isnan(error)] = np.inf
                error[(x == y) | (np.isnan(x) & np.isnan(y))] = 0.0
                largest = error.max(axis=0)
        rows.append(tuple(np.maximum.reduceat(largest, edges).tolist()))
    return tuple(rows) if any(map(any, rows)) else ()
