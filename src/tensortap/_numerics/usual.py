"""How far the results of a program that is called again and again usually are from eager's."""

from __future__ import annotations

import collections
import math
from dataclasses import dataclass

from tensortap._core import arrays
from tensortap._core.records import Value
from tensortap._numerics.difference import sizes_and_errors
from tensortap._numerics.measure import Norms
from tensortap._numerics.thresholds import margin_for, most_rounding


@dataclass
class _Limits:
    """Errors, relative but for the last."""

    whole: float = 0.0
    band: float = 0.0  # in its worst band, as `relative_distance` has it
    noise: float = 0.0  # of the elements that are zero but for rounding, and so have no scale


class Usual:
    """For each result, the differences that are known to be rounding without a run in float64."""

    def __init__(self) -> None:
        self._limits: dict[str, _Limits] = collections.defaultdict(_Limits)

    def allow(
        self, name: str, other: Value, expected: Value, times: float, roundoff: float, scale: float
    ) -> None:
        """From now on, so many `times` the difference that rounding has made in `other`.

        `scale` is the largest magnitude among all results. What a tie has changed allows nothing.
        """
        limits, most = self._limits[name], most_rounding(roundoff)
        bands, widest = _bands(other, expected) or [], margin_for(roundoff) * most
        for size, error in bands:
            if (relative := _relative(size, error)) <= widest:
                limits.band = max(limits.band, min(times * relative, widest))
            elif max(size.largest, error.largest) <= most * scale:
                limits.noise = max(limits.noise, times * error.largest)
        if (whole := _whole(bands)) <= widest:
            limits.whole = max(limits.whole, min(times * whole, widest))

    def covers(self, name: str, actual: Value, expected: Value, least: float) -> bool:
        """`least` is a relative error that any result may have."""
        if (bands := _bands(actual, expected)) is None:
            return False
        limits = self._limits[name]
        scaled = [(size, error) for size, error in bands if error.largest > limits.noise]
        is_near = all(_relative(*band) <= limits.band + least for band in scaled)
        return is_near and (not scaled or _whole(bands) <= limits.whole + least)


def _bands(actual: Value, expected: Value) -> list[tuple[Norms, Norms]] | None:
    """None for a difference that rounding does not make."""
    if not (arrays.is_inexact(actual) and arrays.is_inexact(expected)):
        return None
    a, e = arrays.on_device(actual), arrays.on_device(expected)
    return sizes_and_errors(a, e) if (a.shape, a.dtype) == (e.shape, e.dtype) else None


def _relative(size: Norms, error: Norms) -> float:
    if not (error.largest and size.largest):
        return math.inf if error.largest else 0.0
    return max(error.rms / size.rms, error.largest / size.largest / 2)


def _whole(bands: list[tuple[Norms, Norms]]) -> float:
    size, error = (math.hypot(*(band[at].length for band in bands)) for at in (0, 1))
    return error / size if size else math.inf if error else 0.0
