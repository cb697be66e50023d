"""A value in eighty bytes: a hash of its bits, its norm, and a few Fourier coefficients.

The coefficients are linear in the value, so their distance estimates that of two values, and
the sketches of parts add up to that of their sum. Moving a part only turns its coefficients, so
the sketches of slices also give that of the whole.
"""

from __future__ import annotations

import cmath
import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import xxhash

from tensortap._core.arrays import Array

Coefficients: TypeAlias = tuple[complex, ...]

# Both frequencies repeat after a prime number of elements, which is in step with no axis. So all
# elements that far apart are added up first, which is quick. They are a part of the format.
_PERIOD = 1021
_FREQUENCIES = (2 * math.pi * 390 / _PERIOD, 2 * math.pi * 233 / _PERIOD)
_WAVES = np.exp(1j * np.outer(np.arange(_PERIOD), _FREQUENCIES)).view(np.float64)
ZEROS: Coefficients = (0j,) * len(_FREQUENCIES)
_BLOCK = 1 << 20  # elements, which stay in the cache for all passes
_FEW = 1 << 12  # elements, which are all taken as float64
_GROUP = 64  # rows that are added up in their own dtype
_ONES = np.ones(_GROUP, np.float32)
_HUGE = 1e30  # beyond which a number is a mask's
_LEAST_SQUARES = 1e-30  # below which float32 has lost their digits


class Sketch(NamedTuple):
    """NaNs, infinities and the numbers of a mask are counted, and otherwise taken for zeros."""

    digest: int
    dtype: str
    shape: tuple[int, ...]
    norm: float
    flat: Coefficients  # over all elements in their order
    columns: Coefficients  # over the sum of all rows, so the order of those does not matter
    nans: int = 0
    infinities: int = 0

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def width(self) -> int:
        """The length of a row. A vector is one column."""
        return self.shape[-1] if len(self.shape) > 1 else 1


def digest_of(array: Array) -> int:
    return int(xxhash.xxh3_64_intdigest(_bytes(array)))


def _bytes(array: Array) -> Any:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def sketch_of(array: Array) -> Sketch:
    dtype, shape = _name_of(array.dtype), array.shape
    numbers = np.ascontiguousarray(array).reshape(-1)
    if array.dtype.kind == "c":
        numbers, shape = numbers.view(numbers.real.dtype), (*shape, 2)
    width = shape[-1] if len(shape) > 1 and numbers.size else 1
    digest, step = xxhash.xxh3_64(), max(_BLOCK // width, 1) * width
    squares, nans, infinities, flat, columns = 0.0, 0, 0, ZEROS, np.zeros(width)
    with np.errstate(all="ignore"):
        for start in range(0, numbers.size, step):
            digest.update(_bytes(block := numbers[start : start + step]))
            is_narrow = block.size > _FEW and (block.itemsize < 4 or block.dtype == np.float32)
            block = block.astype(np.float32 if is_narrow else np.float64, copy=False)
            if not _LEAST_SQUARES < (own := _squares(block)) < _HUGE:
                if not block.any():
                    continue
                is_number, its_nans = np.abs(block) < _HUGE, int(np.isnan(block).sum())
                nans += its_nans
                infinities += block.size - int(is_number.sum()) - its_nans
                own = _squares(block := np.where(is_number, block, np.float64(0)).astype(float))
            squares += own
            flat = plus(flat, moved(_coefficients(block), start))
            columns += block.sum(dtype=float) if width == 1 else _sum(block.reshape(-1, width))
    found = math.sqrt(squares), flat, _coefficients(columns), nans, infinities
    return Sketch(digest.intdigest(), dtype, shape, *found)


@functools.cache
def _name_of(dtype: np.dtype[Any]) -> str:
    return dtype.name


def _squares(vector: Array) -> float:
    pieces = (vector[at : at + _GROUP * _PERIOD] for at in range(0, vector.size, _GROUP * _PERIOD))
    return sum(float(np.dot(x, x)) for x in pieces)


def _sum(matrix: Array) -> Array:
    """That of the rows, in float64."""
    whole = len(matrix) - len(matrix) % _GROUP
    found = (_ONES[: len(matrix) - whole] @ matrix[whole:]).astype(float)
    if whole:
        found += (_ONES @ matrix[:whole].reshape(-1, _GROUP, matrix.shape[1])).sum(0, float)
    return np.asarray(found)


def _coefficients(vector: Array) -> Coefficients:
    whole = vector.size - vector.size % _PERIOD
    found = vector[whole:] @ _WAVES[: vector.size - whole]
    if whole:
        found += _sum(vector[:whole].reshape(-1, _PERIOD)) @ _WAVES
    return tuple(found.view(complex).tolist())


def plus(a: Coefficients, b: Coefficients, times: float = 1.0) -> Coefficients:
    return tuple(x + times * y for x, y in zip(a, b, strict=True))


def moved(coefficients: Coefficients, elements: int) -> Coefficients:
    """Those of the same numbers, that many places further on."""
    turns = (cmath.exp(1j * x * (elements % _PERIOD)) for x in _FREQUENCIES)
    return tuple(map(operator.mul, coefficients, turns)) if elements else coefficients


def length(coefficients: Sequence[complex]) -> float:
    """The norm that they estimate."""
    return math.hypot(*map(abs, coefficients)) / math.sqrt(len(coefficients))
