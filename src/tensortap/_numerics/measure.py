"""Distances between values."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensortap._core import arrays
from tensortap._core.arrays import Array
from tensortap._core.records import Value

# Relative and absolute, as in torch.testing.assert_close.
_USUAL_TOLERANCES = {
    "float16": (1e-3, 1e-5),
    "bfloat16": (1.6e-2, 1e-5),
    "float32": (1.3e-6, 1e-5),
    "complex64": (1.3e-6, 1e-5),
    "float64": (1e-7, 1e-7),
    "complex128": (1e-7, 1e-7),
}

_SAMPLE = 4096  # elements


def roundoff(dtype: np.dtype[Any]) -> float:
    """The largest relative error of one rounding; 0 for integers."""
    info = arrays.float_info(dtype)
    return 0.0 if info is None else float(info.eps) / 2


def could_have_fraction(numbers: Array, dtype: np.dtype[Any]) -> Array:
    """Where being whole tells something: floats as large as a mask's are all whole."""
    return np.abs(numbers) * roundoff(dtype) < 0.25


def usual_tolerance(dtype: np.dtype[Any], scale: float = 1.0) -> tuple[float, float]:
    """Relative and absolute. The absolute one is meant for values near 1, and shrinks below."""
    relative, absolute = _USUAL_TOLERANCES.get(dtype.name, (0.0, 0.0))
    return relative, absolute * min(scale, 1.0)


def is_numeric(array: Array) -> bool:
    return array.dtype.kind not in "OSU"


def as_real(array: Array) -> Array:
    """In float64, with the two parts of a complex number along a new last axis."""
    with np.errstate(all="ignore"):
        if array.dtype.kind == "c":
            return np.stack([array.real, array.imag], axis=-1).astype(np.float64)
        return array.astype(np.float64, copy=False)


def for_subtraction(*values: Array) -> list[Array]:
    """As `as_real`, unless all are float32: the difference of near numbers is exact in that."""
    are_single = all(value.dtype == np.float32 for value in values)
    return list(values if are_single else map(as_real, values))


def sample(value: Value) -> Array:
    """Evenly spaced elements, at the same places in all values of one size. All of a small one."""
    array = arrays.on_device(value)
    # A stride that shares a factor with an axis would always pass over the same channels.
    strides = itertools.count(max(array.size // _SAMPLE, 1))
    return array.flat[:: next(x for x in strides if math.gcd(x, array.size) == 1)]


def rms(array: Array) -> float:
    if array.size == 0:
        return 0.0
    flat = array.ravel()
    with np.errstate(all="ignore"):
        mean = _mean_square(flat)
        # Outside this range, some squares have vanished or overflowed.
        if float(np.finfo(flat.dtype).tiny) * 1e8 < mean < math.inf:
            return math.sqrt(mean)
        peak = float(np.abs(flat).max())
        return peak * math.sqrt(_mean_square(flat / peak)) if 0 < peak < math.inf else peak


def _mean_square(flat: Array) -> float:
    return sum(_sum_of_squares(piece) for (piece,) in arrays.pieces(flat)) / flat.size


def _sum_of_squares(flat: Array) -> float:
    if isinstance(flat, np.ndarray) and flat.dtype == np.float32:
        return float(np.dot(flat, flat))
    return float(np.einsum("i,i->", flat, flat))  # BLAS would wake its threads for float64


@dataclass
class Norms:
    """The RMS and the largest of some magnitudes that arrive in pieces."""

    length: float = 0.0
    count: int = 0
    largest: float = 0.0

    def add(self, magnitudes: Array, count: int) -> None:
        """All but `count` of them are zeros that stand for no element."""
        self.count += count
        if largest := float(magnitudes.max(initial=0.0)):
            self.length = math.hypot(self.length, rms(magnitudes) * math.sqrt(magnitudes.size))
            self.largest = max(self.largest, largest)

    @property
    def rms(self) -> float:
        return self.length / math.sqrt(max(self.count, 1))

    @property
    def both(self) -> Array:
        return np.array([self.rms, self.largest])


def is_ordinary(numbers: Array, dtype: np.dtype[Any]) -> bool:
    """Whether none of them has a `special_class`."""
    return not numbers.size or bool(numbers.min() > _lowest(dtype) and numbers.max() < math.inf)


@functools.cache
def _lowest(dtype: np.dtype[Any]) -> float:
    info = arrays.float_info(dtype)
    return -math.inf if info is None or dtype.itemsize == 1 else float(info.min) * 0.75


def special_class(numbers: Array, dtype: np.dtype[Any]) -> Array:
    """0 for ordinary numbers, and one code each for NaN, +inf and -inf.

    A mask value near the dtype's minimum counts as -inf: whether it overflows is an accident.
    """
    codes = np.zeros_like(numbers, np.int8)
    if not is_ordinary(numbers, dtype):
        codes[np.isnan(numbers)] = 1
        codes[numbers == math.inf] = 2
        codes[numbers <= _lowest(dtype)] = 3
    return codes


def chunks(*values: Array, widened: bool = True) -> Iterator[list[Array]]:
    """Arrays of one shape, side by side in flat pieces of float64, or else `for_subtraction`."""
    for piece in arrays.pieces(*values) if values[0].size else ():
        yield [x.ravel() for x in (map(as_real, piece) if widened else for_subtraction(*piece))]


def distance(actual: Array, expected: Array, dtype: np.dtype[Any]) -> tuple[float, float]:
    """The RMS and the largest difference; infinite where NaNs or infinities disagree."""
    norms, largest = [0.0], 0.0
    for a, e in chunks(actual, expected):
        special = special_class(e, dtype)
        if not np.array_equal(special, special_class(a, dtype)):
            return math.inf, math.inf
        with np.errstate(all="ignore"):
            difference = np.abs(a[special == 0] - e[special == 0] if special.any() else a - e)
        norms.append(rms(difference) * math.sqrt(difference.size))
        largest = max(largest, float(difference.max(initial=0.0)))
    return math.hypot(*norms) / math.sqrt(max(expected.size, 1)), largest


def magnitude(array: Array, dtype: np.dtype[Any]) -> tuple[float, float]:
    """The RMS and the largest size of the ordinary elements."""
    norms, largest = [0.0], 0.0
    for (numbers,) in chunks(array):
        special = special_class(numbers, dtype)
        sizes = np.abs(numbers[special == 0] if special.any() else numbers)
        norms.append(rms(sizes) * math.sqrt(sizes.size))
        largest = max(largest, float(sizes.max(initial=0.0)))
    return math.hypot(*norms) / math.sqrt(max(array.size, 1)), largest


def relative_error(actual: Value, expected: Value, most: float = 1.0) -> float:
    """The RMS difference over the RMS of `expected`, up to `most`."""
    if arrays.same_bits(actual, expected):
        return 0.0
    a, e = arrays.on_device(actual), arrays.on_device(expected)
    if a.shape != e.shape or not (is_numeric(a) and is_numeric(e)):
        return most
    if (a.dtype.kind == "c") != (e.dtype.kind == "c"):
        return most
    a, e = arrays.in_memory_order(a, e)
    error, size = _quick_norms(a, e) or (distance(a, e, a.dtype)[0], magnitude(e, a.dtype)[0])
    return _share(error, size, most)


def errors_of_rows(actual: Array, expected: Array, most: float) -> Iterator[float]:
    """The `relative_error` of each row of two small matrices."""
    if all(x.dtype == np.float32 and is_ordinary(x, x.dtype) for x in (actual, expected)):
        a, e = as_real(actual), as_real(expected)
        errors, sizes = np.linalg.norm([a - e, e], axis=2).tolist()
        yield from (_share(error, size, most) for error, size in zip(errors, sizes, strict=True))
    else:
        yield from (relative_error(a, e, most) for a, e in zip(actual, expected, strict=True))


def _share(error: float, size: float, most: float) -> float:
    return error / size if error < most * size else most if error > 0 else 0.0


def _quick_norms(actual: Array, expected: Array) -> tuple[float, float] | None:
    """The norms of the difference and of `expected`, where float32 has the range for them."""
    if not actual.dtype == expected.dtype == np.float32:
        return None
    squares = np.zeros(2)
    with np.errstate(all="ignore"):
        for a, e in chunks(actual, expected, widened=False):
            squares += [_sum_of_squares(a - e), _sum_of_squares(e)]
    error, size = np.sqrt(squares).tolist()
    return (error, size) if all(1e-12 < norm < math.inf for norm in (error, size)) else None
