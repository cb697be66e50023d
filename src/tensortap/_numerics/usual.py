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
    band: float = 0.0  # in its worst band
    outlier: float = 0.0  # of one element, beside the largest in the result
    noise: float = 0.0  # of the elements that are zero but for rounding, and so have no scale


class Usual:
    """For each result, the differences that are known to be rounding without a run in float64.

    No limit goes beyond a margin times `most_rounding`, or else beyond `widest`.
    """

    def __init__(self, widest: float = 0.0) -> None:
        self._limits: dict[str, _Limits] = collections.defaultdict(_Limits)
        self._widest = widest

    def allow(
        self, name: str, other: Value, expected: Value, times: float, roundoff: float, scale: float
    ) -> None:
        """From now on, so many `times` the difference that rounding has made in `other`.

        `scale` is the largest magnitude among all results. What a tie has changed allows nothing.
        """
        limits, most = self._limits[name], most_rounding(roundoff)
        bands, widest = (
            _bands(other, expected) or [],
            max(margin_for(roundoff) * most, self._widest),
        )

        def widened(limit: float, error: float) -> float:
            return max(limit, min(times * error, widest)) if error <= widest else limit

        for size, error in bands:
            if (relative := _ratio(error.rms, size.rms)) <= widest:
                limits.band = widened(limits.band, relative)
                limits.outlier = widened(limits.outlier, _ratio(error.largest, _largest(bands)))
            elif max(size.largest, error.largest) <= most * scale:
                limits.noise = max(limits.noise, times * error.largest)
        limits.whole = widened(limits.whole, _whole(bands))

    def covers(self, name: str, actual: Value, expected: Value, least: float) -> bool:
        """`least` is a relative error that any result may have."""
        if (bands := _bands(actual, expected)) is None:
            return False
        limits = self._limits[name]
        scaled = [(size, error) for size, error in bands if error.largest > limits.noise]
        # A small element that is the sum of large terms errs as the large elements do.
        outlier = limits.outlier * _largest(bands)
        is_near = all(
            error.rms <= (limits.band + least) * size.rms
            and error.largest <= max(2 * (limits.band + least) * size.largest, outlier)
            for size, error in scaled
        )
        return is_near and (not scaled or _whole(bands) <= limits.whole + least)


def _bands(actual: Value, expected: Value) -> list[tuple[Norms, Norms]] | None:
    """None for a difference that rounding does not make."""
    if not (arrays.is_inexact(actual) and arrays.is_inexact(expected)):
        return None
    a, e = arrays.on_device(actual), arrays.on_device(expected)
    return sizes_and_errors(a, e) if (a.shape, a.dtype) == (e.shape, e.dtype) else None


def _ratio(error: float, size: float) -> float:
    return error / size if size else math.inf if error else 0.0


def _largest(bands: list[tuple[Norms, Norms]]) -> float:
    return max((size.largest for size, _ in bands), default=0.0)


def _whole(bands: list[tuple[Norms, Norms]]) -> float:
    return _ratio(*(math.hypot(*(band[at].length for band in bands)) for at in (1, 0)))
