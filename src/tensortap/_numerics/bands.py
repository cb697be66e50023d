"""Sorting the elements of a value into bands of like magnitude, each judged at its own scale.

Most values are one band. A mask of -1e9, an outlier or a row of another order of magnitude is a
band of its own, so that it hides no error in the rest.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tensortap._core.arrays import Array
from tensortap._numerics import measure

# All of these count binades, which are factors of two.
_NARROWEST_GAP = 4
# Cancellation leaves k elements g binades below all others about once in 2^(g k) tries.
_UNLIKELY = 16
_WIDEST_ABOVE_QUARTILE = 8


@dataclass(frozen=True)
class Band:
    """The elements of a magnitude from `low` up to `high`. `scale` is roughly their RMS."""

    low: float
    high: float
    scale: float

    def holds(self, magnitudes: Array) -> Array | slice:
        if self.low == 0 and self.high == math.inf:
            return slice(None)
        return (magnitudes >= self.low) & (magnitudes < self.high)


def bands_of(array: Array) -> list[Band]:
    """Smallest first. Together they hold every finite element."""
    counts, bias = _binades(array)
    spans = list(_spans(counts))
    if not spans:
        return [Band(0.0, math.inf, 0.0)]
    edges = [math.ldexp(1.0, span[0] - bias) for span in spans]
    scales = [_scale(counts, span, bias) for span in spans]
    # Zeros belong with the smallest numbers, unless those are one constant, as a mask is.
    if counts[0] and spans[0][-1] - spans[0][0] <= 1:
        edges, scales = [0.0, *edges], [0.0, *scales]
    limits = zip([0.0, *edges[1:]], [*edges[1:], math.inf], scales, strict=True)
    return [Band(*entry) for entry in limits]


def _binades(array: Array) -> tuple[Array, int]:
    """How many finite elements have each biased exponent, and the bias. Zeros come first."""
    is_single = array.dtype == np.float32
    bits, bias = (np.int32, 127) if is_single else (np.int64, 1023)
    counts = np.zeros(2 * bias + 2, np.int64)
    for (numbers,) in measure.chunks(array, widened=not is_single):
        exponents = np.right_shift(numbers.view(bits), np.finfo(numbers.dtype).nmant)
        exponents &= 2 * bias + 1
        counts += np.bincount(exponents, minlength=counts.size)
    return counts[:-1], bias


def _spans(counts: Array) -> Iterator[list[int]]:
    """The exponents of each band."""
    span: list[int] = []
    for exponent in (np.flatnonzero(counts[1:]) + 1).tolist():
        gap = exponent - span[-1] if span else 0
        if gap >= _NARROWEST_GAP and gap * counts[span].sum() >= _UNLIKELY:
            yield from _narrowed(counts, span)
            span = []
        span.append(exponent)
    yield from _narrowed(counts, span)


def _narrowed(counts: Array, span: list[int]) -> Iterator[list[int]]:
    """Cut up a span that goes on without a gap for many orders of magnitude."""
    while span:
        below = np.cumsum(counts[span])
        quartile = span[int(np.searchsorted(below, below[-1] / 4, side="right"))]
        length = sum(exponent <= quartile + _WIDEST_ABOVE_QUARTILE for exponent in span)
        yield span[:length]
        span = span[length:]


def _scale(counts: Array, span: list[int], bias: int) -> float:
    mean_square = np.average(4.0 ** (np.array(span) - span[-1]), weights=counts[span])
    return math.ldexp(math.sqrt(2 * mean_square), span[-1] - bias)
