"""Sorting the elements of a value into bands of like magnitude, each judged at its own scale.

Most values are one band. A mask of -1e9, an outlier or a row of another order of magnitude is a
band of its own, so that it hides no error in the rest.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tensortap._core import arrays
from tensortap._core.arrays import Array
from tensortap._numerics import measure

# All of these count binades, which are factors of two.
_NARROWEST_GAP = 4
# Cancellation leaves k elements g binades below all others about once in 2^(g k) tries.
_UNLIKELY = 16
_WIDEST_ABOVE_QUARTILE = 8

_FEW = 1 / 24  # of a piece: so many are quicker to pick out than the others are to blank
_WORTH_PAIRING = 1 << 16  # elements


@dataclass(frozen=True)
class Band:
    """The elements of a magnitude from `low` up to `high`. `scale` is roughly their RMS."""

    low: float
    high: float
    scale: float

    def holds(self, magnitudes: Array) -> Array:
        if self.low == 0:
            return magnitudes < self.high
        if self.high == math.inf:
            return magnitudes >= self.low
        return (magnitudes >= self.low) & (magnitudes < self.high)


def split(
    bands: Sequence[Band], magnitudes: Array, *others: Array
) -> Iterator[tuple[Band, int, Sequence[Array]]]:
    """Each band that has some of the finite `magnitudes`, how many, and the arrays for it.

    The elements of other bands are either left out of those, or zero.
    """
    given = magnitudes, *others
    if len(bands) > 1:
        low, high = float(magnitudes.min()), float(magnitudes.max())
        bands = [band for band in bands if band.low <= high and low < band.high]
    if len(bands) == 1:
        yield bands[0], magnitudes.size, given
        return
    for band in bands:
        inside = band.holds(magnitudes)
        count = int(np.count_nonzero(inside))
        if count > _FEW * inside.size:  # as integers, since infinity times zero is not zero
            yield band, count, [(x.view(f"i{x.itemsize}") * inside).view(x.dtype) for x in given]
        elif count:
            at = np.flatnonzero(inside)
            yield band, count, [x[at] for x in given]


def bands_of(array: Array) -> list[Band]:
    """Smallest first. Together they hold every finite element."""
    return bands_in(x for (x,) in measure.chunks(*arrays.in_memory_order(array), widened=False))


def bands_in(pieces: Iterable[Array]) -> list[Band]:
    """Those of a value that arrives in flat pieces, all of float32 or all of float64."""
    return bands_for(*_binades(pieces))


def bands_for(counts: Array, bias: int) -> list[Band]:
    """Those of a value with so many elements of each biased exponent."""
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


def _binades(pieces: Iterable[Array]) -> tuple[Array, int]:
    """How many finite elements have each biased exponent, and the bias. Zeros come first."""
    counts, bias, pairs = np.zeros(2048, np.int64), 1023, None
    for numbers in pieces:
        info = np.finfo(numbers.dtype)
        exponents = np.right_shift(numbers.view(f"i{numbers.itemsize}"), info.nmant)
        bias = info.maxexp - 1
        if info.nexp == 8 and isinstance(numbers, np.ndarray) and numbers.size >= _WORTH_PAIRING:
            # Counting is the slowest part of a comparison, so it takes two exponents at a time.
            even = numbers.size & ~1
            found = np.bincount(exponents[:even].astype(np.uint8).view(np.uint16))
            pairs = np.zeros(1 << 16, np.int64) if pairs is None else pairs
            pairs[: found.size] += found
            exponents = exponents[even:]
        counts += np.bincount(exponents & (2 * bias + 1), minlength=counts.size)
    if pairs is not None:
        counts[:256] += pairs.reshape(256, 256).sum(0) + pairs.reshape(256, 256).sum(1)
    return counts[: 2 * bias + 1], bias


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
