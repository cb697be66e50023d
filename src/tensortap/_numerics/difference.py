"""How far one result is from its reference, against the reference's own distance from float64."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from tensortap._core import arrays
from tensortap._core.arrays import Array
from tensortap._core.precision import FLOAT32_ROUNDOFF
from tensortap._core.records import Value
from tensortap._numerics import measure
from tensortap._numerics.allowance import ordinary
from tensortap._numerics.bands import Band, bands_of, split
from tensortap._numerics.binades import in_one_pass
from tensortap._numerics.measure import Norms
from tensortap._numerics.thresholds import CANCELLED, CANCELLED_MARGIN, FULL_MARGIN, most_rounding

_OUTLIER = 0.05  # the error of one element, beside the largest in its band, that is not a tie
_NEARER, _MUCH_NEARER = 1.1, 2.0  # times


@dataclass(frozen=True)
class Difference:
    """One result that differs. Errors are relative root mean squares, and at most 1."""

    name: str
    # In the worst band of its elements, leaving aside what is zero but for rounding.
    error: float = 1.0
    # In multiples of the reference's own distance from float64.
    excess: float = math.inf
    is_nearer: bool = False  # to float64, than the reference is
    # Its number of elements and its error as a whole, by which to recognize it among the steps.
    # None for a difference that rounding cannot make, such as one in dtype or in a fact.
    as_whole: tuple[int, float] | None = None


def difference(
    name: str, actual: Value, native: Value, exact: Value | None, coarsest: float, may_cancel: bool
) -> Difference:
    """`coarsest` is the largest roundoff among the values that may have led to this one.

    `may_cancel` allows a result that all but vanishes in float64 to be taken for rounding.
    """
    a, n = arrays.on_device(actual), arrays.on_device(native)
    if a.dtype != n.dtype or not measure.is_numeric(n):
        return Difference(name)
    whole = a.size, measure.relative_error(a, n)
    if a.shape != n.shape:
        return Difference(name, as_whole=whole)
    e = n if exact is None else arrays.on_device(exact)
    if arrays.float_info(n.dtype) is None:
        is_nearer = bool(((a == n) | (a == e)).all())
        return Difference(name, whole[1], 0.0 if is_nearer else math.inf, is_nearer, whole)
    with np.errstate(all="ignore"):
        measured = _by_band(a, n, e)
        if measured is None:
            return Difference(name, as_whole=whole)
        off = [band for band in measured if band.to_native.largest]

        @functools.cache
        def beside_native() -> float:
            """For a reference that is far from float64. That has taken another path, with values
            of another size perhaps, and excuses nothing.
            """
            most = most_rounding(max(measure.roundoff(n.dtype), coarsest))
            return relative_distance(a, n) / most

        excesses = [band.excess(n.dtype, coarsest, may_cancel, beside_native) for band in off]
    error = max((band.error for band in off), default=0.0)
    if whole[1] == 1 and not np.array_equal(np.isfinite(a), np.isfinite(n)):
        error = 1.0  # the reference overflows
    is_nearer = all(band.is_nearer(_NEARER) for band in off)
    return Difference(name, error, max(excesses, default=0.0), is_nearer, whole)


def relative_distance(actual: Array, expected: Array) -> float:
    """The RMS error or half of the largest one, relative to the like size, in the worst band."""
    if arrays.same_bits(actual, expected):
        return 0.0
    with np.errstate(all="ignore"):
        if (norms := sizes_and_errors(actual, expected)) is None:
            return math.inf
        off = (error.both / size.both / (1, 2) for size, error in norms if error.largest)
        return max((float(x.max()) for x in off), default=0.0)


def sizes_and_errors(actual: Array, expected: Array) -> list[tuple[Norms, Norms]] | None:
    """For each band. None where a NaN or an infinity is wrong."""
    if measured := in_one_pass(actual, expected, 0.0):
        return [(x.size, x.error) for x in measured.values()]
    bands = bands_of(expected)
    norms = {band: (Norms(), Norms()) for band in bands}
    for e, a in measure.chunks(*arrays.in_memory_order(expected, actual), widened=False):
        wrong_class, a, _, e = ordinary(a, e, e, expected.dtype)
        if wrong_class is not None:
            return None
        for band, count, magnitudes in split(bands, np.abs(e), np.abs(a - e)):
            for norm, piece in zip(norms[band], magnitudes, strict=True):
                norm.add(piece, count)
    return list(norms.values())


@dataclass
class _Measured:
    """One band of a result."""

    size: Norms = field(default_factory=Norms)  # in float64
    native_size: Norms = field(default_factory=Norms)
    own: Norms = field(default_factory=Norms)  # from the reference to float64
    to_exact: Norms = field(default_factory=Norms)
    to_native: Norms = field(default_factory=Norms)
    lead: int = 0  # the elements that are nearer to float64 than the reference's, less the further

    def add(self, count: int, size: Array, a: Array, n: Array, e: Array) -> None:
        own, to_exact = np.abs(n - e), np.abs(a - e)
        self.size.add(size, count)
        self.native_size.add(np.abs(n), count)
        self.own.add(own, count)
        self.to_exact.add(to_exact, count)
        self.to_native.add(np.abs(a - n), count)
        self.lead += int(np.count_nonzero(own > to_exact)) - int(np.count_nonzero(own < to_exact))

    @property
    def is_noise(self) -> bool:
        return self.own.length > CANCELLED * self.size.length

    @property
    def error(self) -> float:
        if self.is_noise and self.to_exact.length <= CANCELLED * self.own.length:
            return 0.0
        distance, size = self.to_native.length, self.native_size.length
        return distance / size if distance < size else float(distance > 0)

    def is_nearer(self, times: float) -> bool:
        return self.lead >= 0 and bool((times * self.to_exact.both <= self.own.both).all())

    def excess(
        self,
        dtype: np.dtype[np.generic],
        coarsest: float,
        may_cancel: bool,
        beside_native: Callable[[], float],
    ) -> float:
        if self.is_nearer(_MUCH_NEARER):
            return 0.0
        size, own = self.size.both, self.own.both
        if self.is_noise and may_cancel:
            return float((self.to_exact.both / (CANCELLED_MARGIN * own)).max())
        roundoff = measure.roundoff(dtype)
        if own[0] > most_rounding(roundoff) * size[0]:  # it has been through a coarser dtype
            roundoff = max(roundoff, coarsest)
        most = most_rounding(roundoff)
        # A deep model magnifies rounding, in its gradients above all, and yet takes the same path.
        is_same_path = (
            own <= (FULL_MARGIN * most_rounding(FLOAT32_ROUNDOFF), _OUTLIER) * size
        ).all()
        floors = (
            own if is_same_path and roundoff == FLOAT32_ROUNDOFF else np.minimum(own, most * size)
        )
        floors = floors + roundoff * size
        floors += float(arrays.float_info(dtype).smallest_subnormal)
        excess = float((self.to_exact.both / floors).max())
        return excess if own[0] <= floors[0] else min(excess, beside_native())


def _by_band(actual: Array, native: Array, exact: Array) -> list[_Measured] | None:
    """None where a NaN or an infinity is wrong."""
    measured: dict[Band, _Measured] = collections.defaultdict(_Measured)
    bands = bands_of(exact)
    for a, n, e in measure.chunks(*arrays.in_memory_order(actual, native, exact)):
        wrong_class, a, n, e = ordinary(a, n, e, native.dtype)
        if wrong_class is not None:
            return None
        for band, count, piece in split(bands, np.abs(e), a, n, e):
            measured[band].add(count, *piece)
    return list(measured.values())
