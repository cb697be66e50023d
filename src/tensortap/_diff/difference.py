"""How far apart two recorded values are: by their elements where kept, else by statistics."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from tensortap._core import arrays
from tensortap._core.arrays import Array
from tensortap._numerics import measure, results
from tensortap._numerics.thresholds import MASK_BELOW, UNMASKED_WITHIN
from tensortap._observe.statistics import Statistics
from tensortap._recording.part import RecordedEvent
from tensortap._recording.tensors import known_dtype


@dataclass(frozen=True)
class RecordedDifference:
    """How far a recorded value of B is from its partner in A."""

    error: float  # relative to `size`; infinite where the shapes or the NaNs disagree
    size: float
    same: bool  # an ordinary test would pass
    by_value: bool
    roundoff: float  # of the coarser dtype; 0 for two integer ones


def difference(a: RecordedEvent, b: RecordedEvent, any_shape: bool = False) -> RecordedDifference:
    """Raises `Error` where the file of a value is damaged."""
    if not (a.kept and b.kept and _comparable(a.statistics, b.statistics, any_shape)):
        return by_statistics(a.statistics, b.statistics, any_shape)
    first, second = np.ravel(arrays.to_numpy(a.value)), np.ravel(arrays.to_numpy(b.value))
    roundoff = _roundoff(a.statistics, b.statistics)
    same = results.agree(second, first)
    if not (measure.is_numeric(first) and measure.is_numeric(second)):
        return RecordedDifference(0.0 if same else math.inf, 0.0, same, True, roundoff)
    if not roundoff:
        # As a root mean square: what follows a few flipped choices is off by about this much.
        share = np.count_nonzero(first != second) / max(first.size, 1)
        return RecordedDifference(math.sqrt(share), 0.0, same, True, roundoff)
    if (first.dtype.kind == "c") != (second.dtype.kind == "c"):
        return RecordedDifference(math.inf, 0.0, False, True, roundoff)
    if _is_masked(a.statistics) and _is_masked(b.statistics):
        first, second = _unmasked(first, second)
    size = measure.magnitude(first, first.dtype)[0] or measure.magnitude(second, second.dtype)[0]
    distance = measure.distance(second, first, first.dtype)[0]
    return RecordedDifference(_relative(distance, size), size, same, True, roundoff)


def by_statistics(a: Statistics, b: Statistics, any_shape: bool = False) -> RecordedDifference:
    roundoff = _roundoff(a, b)
    masked = _is_masked(a) and _is_masked(b)
    specials_agree = a.nans == b.nans and (masked or a.infinities == b.infinities)
    if not (_comparable(a, b, any_shape) and specials_agree):
        return RecordedDifference(math.inf, 0.0, False, False, roundoff)
    pairs = [
        (x, y)
        for x, y in [(a.high, b.high), (a.low, b.low), (a.mean, b.mean)]
        if x is not None and y is not None
    ]
    dtype = known_dtype(a.dtype)
    relative, absolute = (0.0, 0.0) if dtype is None else measure.usual_tolerance(dtype)
    same = a.dtype == b.dtype and all(abs(x - y) <= absolute + relative * abs(x) for x, y in pairs)
    pairs = pairs[:1] if masked else pairs
    size = max((max(abs(x), abs(y)) for x, y in pairs), default=0.0)
    distance = max((abs(x - y) for x, y in pairs), default=0.0)
    return RecordedDifference(_relative(distance, size), size, same, False, roundoff)


def _relative(distance: float, size: float) -> float:
    return distance / size if size else math.inf if distance else 0.0


def _comparable(a: Statistics, b: Statistics, any_shape: bool) -> bool:
    return a.shape == b.shape or (any_shape and math.prod(a.shape) == math.prod(b.shape))


def _roundoff(a: Statistics, b: Statistics) -> float:
    dtypes = (known_dtype(a.dtype), known_dtype(b.dtype))
    inexact = (dtype for dtype in dtypes if dtype is not None and dtype.kind not in "mM")
    return max(map(measure.roundoff, inexact), default=0.0)


def _is_masked(found: Statistics) -> bool:
    if found.low is None or found.high is None or abs(found.high) > UNMASKED_WITHIN:
        return False
    return found.low <= MASK_BELOW or found.infinities > 0


def _unmasked(first: Array, second: Array) -> tuple[Array, Array]:
    x, y = measure.as_real(first), measure.as_real(second)
    mask = (x <= MASK_BELOW) & (y <= MASK_BELOW)
    return np.where(mask, 0.0, x), np.where(mask, 0.0, y)


def describe(a: RecordedEvent, b: RecordedEvent, found: RecordedDifference) -> str:
    """Completes "The value ...", as in "is float32[4] in A and float32[8] in B"."""
    x, y = a.statistics, b.statistics
    if x.shape != y.shape and math.isinf(found.error):
        return f"is {x.dtype}{list(x.shape)} in A and {y.dtype}{list(y.shape)} in B"
    for kind, in_a, in_b in [("NaN", x.nans, y.nans), ("infinite", x.infinities, y.infinities)]:
        if in_a != in_b and math.isinf(found.error):
            return f"has {in_a:,} {kind} elements in A and {in_b:,} in B"
    if math.isinf(found.error):
        return "differs in elements that are not finite numbers"
    if found.by_value and not found.roundoff:
        size = math.prod(x.shape)
        return f"differs in {round(found.error**2 * size):,} of {size:,} elements"
    if found.by_value:
        return f"differs by a relative {found.error:.2g}"
    figures = {"minimum": (x.low, y.low), "maximum": (x.high, y.high), "mean": (x.mean, y.mean)}
    word = max(figures, key=lambda key: abs((figures[key][0] or 0) - (figures[key][1] or 0)))
    return f"has the {word} {figures[word][0] or 0:.7g} in A and {figures[word][1] or 0:.7g} in B"
