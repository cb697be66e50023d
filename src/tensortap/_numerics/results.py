"""Comparing the results of whole runs, as an ordinary test would but each at its own scale."""

from __future__ import annotations

import functools

import numpy as np

from tensortap._core import arrays
from tensortap._core.findings import Mismatch
from tensortap._core.precision import FLOAT32_ROUNDOFF
from tensortap._core.records import Value
from tensortap._core.results import Fact, Results
from tensortap._numerics import measure
from tensortap._numerics.allowance import deviation
from tensortap._numerics.bands import bands_of, split
from tensortap._numerics.binades import in_one_pass
from tensortap._numerics.thresholds import most_rounding
from tensortap._numerics.usual import Usual


def identical(first: Results, second: Results) -> bool:
    first, second = without_minor_facts(first), without_minor_facts(second)
    return first.keys() == second.keys() and all(
        first[name] == value
        if has_fact(first[name], value)
        else arrays.same_bits(first[name], value)
        for name, value in second.items()
    )


def without_minor_facts(results: Results) -> Results:
    return {name: x for name, x in results.items() if not (isinstance(x, Fact) and x.is_minor)}


def has_fact(*values: Value) -> bool:
    return any(isinstance(value, Fact) for value in values)


def differing(actual: Results, expected: Results) -> list[str]:
    """The results that do not `agree`, those on one side only among them."""
    actual, expected = without_minor_facts(actual), without_minor_facts(expected)
    return [
        name
        for name in {**expected, **actual}
        if name not in actual or name not in expected or not agree(actual[name], expected[name])
    ]


def agree(actual: Value, expected: Value) -> bool:
    """The test of `torch.testing.assert_close`, whose absolute part shrinks for small values."""
    if has_fact(actual, expected):
        return type(actual) is type(expected) and actual == expected
    if arrays.same_bits(actual, expected):
        return True
    a, e = arrays.on_device(actual), arrays.on_device(expected)
    if not (measure.is_numeric(a) and measure.is_numeric(e)):
        return bool(np.array_equal(a, e))
    if a.shape != e.shape or a.dtype != e.dtype or arrays.float_info(e.dtype) is None:
        return False
    relative, _ = measure.usual_tolerance(e.dtype)
    if measured := in_one_pass(a, e, relative):
        return all(
            x.overshoot <= measure.usual_tolerance(e.dtype, band.scale)[1]
            for band, x in measured.items()
        )
    bands = functools.cache(lambda: bands_of(e))
    with np.errstate(all="ignore"):
        for y, x in measure.chunks(*arrays.in_memory_order(e, a), widened=False):
            size, error = np.abs(y), np.abs(x - y)
            if not np.isfinite(error.max()):
                is_same = (x == y) | (np.isnan(x) & np.isnan(y))
                size, error = np.where(is_same, 0.0, size), np.where(is_same, 0.0, error)
                if not np.isfinite(error.max()):
                    return False
            beyond = error - relative * size
            if (most := beyond.max()) > measure.usual_tolerance(e.dtype)[1]:
                return False
            for band, _, (_, over) in split(bands(), size, beyond) if most > 0 else ():
                if over.max() > measure.usual_tolerance(e.dtype, band.scale)[1]:
                    return False
    return True


def is_near(actual: Value | None, expected: Value | None) -> bool:
    """Whether two results differ by no more than a well-conditioned model builds up in float32."""
    return Usual().covers("", actual, expected, most_rounding(FLOAT32_ROUNDOFF))


def mismatch_of(
    name: str, actual: Results, native: Results, exact: Results | None = None
) -> Mismatch | None:
    """How one result is wrong, if it is by more than the reference's own rounding."""
    got, want = actual.get(name), native.get(name)
    if has_fact(got, want):
        return Mismatch(f"in that {contrast(name, got, want)}")
    if got is None:
        return Mismatch(f"in that it does not produce or change {name}")
    if want is None:
        return Mismatch(f"in that it produces or changes {name}, and should not")
    found = deviation(got, want, in_float64(name, want, exact or {}))
    return found.mismatch if found.is_wrong else None


def in_float64(name: str, native: Value, exact: Results) -> Value | None:
    """The counterpart of a result, unless the float64 run went another way and has none."""
    value = exact.get(name)
    return value if getattr(value, "shape", None) == native.shape else None


def contrast(name: str, got: Value | None, want: Value | None) -> str:
    """As in `the type of output is list, should be tuple`. One of the two is a fact."""

    def text(value: Value | None) -> str:
        if value is None:
            return "absent"
        return value.text if isinstance(value, Fact) else arrays.describe(value)

    return f"{name} is {text(got)}, should be {text(want)}"
