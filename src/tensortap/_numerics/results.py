"""Comparing the results of whole runs."""

from __future__ import annotations

import math

from tensortap._core import arrays
from tensortap._core.findings import Mismatch
from tensortap._core.records import Value
from tensortap._core.subject import Results
from tensortap._numerics import measure
from tensortap._numerics.allowance import deviation, margin_for

_MOST_ROUNDINGS = 8  # in margins: how far a whole model's reference may be from float64


def identical(first: Results, second: Results) -> bool:
    return first.keys() == second.keys() and all(
        arrays.same_bits(first[name], second[name]) for name in first
    )


def differing(actual: Results, expected: Results) -> list[str]:
    """The results that an ordinary test would reject, those on one side only among them."""
    return [
        name
        for name in {**expected, **actual}
        if name not in actual
        or name not in expected
        or not measure.within_usual_tolerance(actual[name], expected[name])
    ]


def excess(actual: Results, native: Results, exact: Results | None) -> float:
    """How many times further from float64 the worst result is than the reference itself."""
    worst = 0.0
    for name in differing(actual, native):
        if name not in actual or name not in native:
            return math.inf
        worst = max(worst, _excess(actual[name], native[name], (exact or {}).get(name)))
    return worst


def _excess(actual: Value, native: Value, exact: Value | None) -> float:
    a, n = arrays.to_numpy(actual), arrays.to_numpy(native)
    if a.shape != n.shape or a.dtype != n.dtype or arrays.float_info(n.dtype) is None:
        return math.inf
    roundoff = measure.roundoff(n.dtype)
    e = n if exact is None or _shape(exact) != n.shape else arrays.to_numpy(exact)
    # Where the reference is far from float64, the two took different paths. That excuses nothing.
    most = _MOST_ROUNDINGS * margin_for(roundoff) * roundoff
    own = measure.distance(n, e, n.dtype)
    own_errors = zip(own, measure.magnitude(n, n.dtype), strict=True)
    floors = [min(error, most * size) + roundoff * size for error, size in own_errors]

    def against(reference: arrays.Array) -> float:
        errors = zip(measure.distance(a, reference, n.dtype), floors, strict=True)
        return max(error / floor if floor else math.inf for error, floor in errors)

    return against(e if own[0] <= floors[0] else n)


def first_mismatch(
    actual: Results, native: Results, exact: Results | None = None
) -> tuple[str, Mismatch] | None:
    """The first result that fails an ordinary test by more than the reference's own rounding."""
    for name in differing(actual, native):
        if name not in actual:
            return name, Mismatch(f"in that it does not produce or change {name}")
        if name not in native:
            return name, Mismatch(f"in that it produces or changes {name}, and should not")
        precise = (exact or {}).get(name)
        if precise is not None and _shape(precise) != _shape(native[name]):
            precise = None
        found = deviation(actual[name], native[name], precise)
        if found.is_wrong and found.mismatch:
            return name, found.mismatch
    return None


def largest_error(actual: Results, expected: Results) -> tuple[str, float]:
    """The differing result with the largest relative error, and that error."""
    errors = {
        name: measure.relative_error(actual[name], expected[name])
        if name in actual and name in expected
        else 1.0
        for name in differing(actual, expected)
    }
    return max(errors.items(), key=lambda item: item[1], default=("", 0.0))


def _shape(value: Value) -> tuple[int, ...]:
    return arrays.to_numpy(value).shape
