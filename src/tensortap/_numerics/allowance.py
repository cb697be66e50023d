"""Whether one value is further from its reference than rounding explains."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tensortap._core import arrays
from tensortap._core.arrays import Array
from tensortap._core.findings import Mismatch, Severity
from tensortap._core.records import Value
from tensortap._numerics import measure
from tensortap._numerics.bands import bands_of

# A kernel computes a half type in float32 and rounds once, but its float32 library functions and
# orders of summation are good only to a dozen or so roundings.
_HALF_MARGIN, _FULL_MARGIN = 2.0, 32.0
_HALF_ROUNDOFF = 1e-5
_SPREAD_MARGIN = 2.0


@dataclass(frozen=True)
class Deviation:
    """How far a value is off. Errors are root mean squares, relative to its size."""

    error: float = 0.0
    allowance: float = 0.0
    mismatch: Mismatch | None = None
    wrong_elements: int = 0

    @property
    def is_wrong(self) -> bool:
        return self.mismatch is not None and self.mismatch.severity > Severity.FAINT


def margin_for(roundoff: float) -> float:
    return _HALF_MARGIN if roundoff > _HALF_ROUNDOFF else _FULL_MARGIN


def deviation(
    actual: Value,
    native: Value,
    exact: Value | None = None,
    spread: Array | None = None,
    coarsest: float = 0.0,
    reduced: float = 0.0,
) -> Deviation:
    """Judge `actual` against the reference in its own dtype and, if given, in float64.

    `spread` is how far rounding-sized noise moved each element of the float64 reference.
    `coarsest` is the largest roundoff among the values that led to this one.
    `reduced` is a roundoff that takes the place of the dtype's, if it is larger.
    """
    a, n = arrays.on_device(actual), arrays.on_device(native)
    if arrays.same_bits(a, n):
        roundoff = measure.roundoff(n.dtype)
        return Deviation(0.0, margin_for(roundoff) * roundoff)
    if a.shape != n.shape:
        return _gross(f"in shape: it is {list(a.shape)}, should be {list(n.shape)}")
    if not (measure.is_numeric(a) and measure.is_numeric(n)):
        return _by_elements(a, n, np.asarray(a != n))
    wrong_dtype = f"in dtype: it is {a.dtype.name}, should be {n.dtype.name}"
    if (a.dtype.kind == "c") != (n.dtype.kind == "c"):
        return _gross(wrong_dtype)
    e = n if exact is None else arrays.on_device(exact)
    with np.errstate(all="ignore"):
        if arrays.float_info(n.dtype) is None:
            found = _discrete(a, n, e, spread)
        else:
            roundoff = max(measure.roundoff(n.dtype), reduced)
            found = _continuous(a, n, e, spread, roundoff, margin_for(max(roundoff, coarsest)))
    if a.dtype != n.dtype and not found.is_wrong:
        return Deviation(found.error, found.allowance, Mismatch(wrong_dtype, Severity.DTYPE))
    return found


def _gross(text: str) -> Deviation:
    return Deviation(1.0, 0.0, Mismatch(text))


def _discrete(a: Array, n: Array, e: Array, spread: Array | None) -> Deviation:
    wrong = (a != n) & (a != e)
    if spread is not None:
        wrong &= ~(np.abs(measure.as_real(a) - measure.as_real(e)) <= spread) | (spread == 0)
    if wrong.any():
        return _by_elements(a, n, np.asarray(wrong))
    error = measure.relative_error(a, e)
    return Deviation(error, error)


def _by_elements(a: Array, n: Array, wrong: Array) -> Deviation:
    if not wrong.any():
        return Deviation()
    mismatch = Mismatch(_describe(a, n, wrong, int(wrong.argmax())))
    return Deviation(measure.relative_error(a, n), 0.0, mismatch, int(wrong.sum()))


def ordinary(
    a: Array, n: Array, e: Array, dtype: np.dtype[Any]
) -> tuple[Array, Array, Array, Array]:
    """Where a NaN or an infinity of `a` is wrong, and the three with zeros in place of all such.

    They are the flat elements of a value, of its reference, and of that in float64.
    """
    a_class, n_class = measure.special_class(a, dtype), measure.special_class(n, dtype)
    e_class = n_class if e is n else measure.special_class(e, dtype)
    # Being finite where the reference overflows is fine. The reverse never is, even if float64
    # agrees: it has then lost a rounding that the model relies on.
    wrong_class = (a_class != n_class) & ((a_class != 0) | (e_class != 0))
    if (a_class | n_class | e_class).any():
        e = np.where(e_class == 0, e, n)
        is_ordinary = (a_class == 0) & (measure.special_class(e, dtype) == 0)
        n = np.where(n_class == 0, n, e)
        a, n, e = (np.where(is_ordinary, x, 0.0) for x in (a, n, e))
    return wrong_class, a, n, e


def _continuous(
    actual: Array, native: Array, exact: Array, spread: Array | None, roundoff: float, margin: float
) -> Deviation:
    dtype = native.dtype
    given = (actual, native) if exact is native else (actual, native, exact)
    a, n, *others = (x.ravel() for x in measure.for_subtraction(*given))
    wrong_class, a, n, e = ordinary(a, n, others[0] if others else n, dtype)
    error, size = np.abs(a - e), np.abs(e)
    own_error = None if e is n else np.abs(n - e)
    moved = None if spread is None else _SPREAD_MARGIN * spread.ravel()
    wrong, verdicts = wrong_class.copy(), []
    for band in bands_of(e):
        inside = band.holds(size)
        own, noise = (0.0 if x is None else x[inside] for x in (own_error, moved))
        wrong[inside], verdict = _band(
            error[inside], size[inside], own, noise, dtype, roundoff, margin
        )
        verdicts.append(verdict)
    wrong |= wrong_class
    worst = max(verdicts, key=lambda x: (x.severity, x.error / (x.allowance or 1.0)))
    if not wrong.any():
        return Deviation(worst.error, worst.allowance, _faint(actual, native, a, n, e))
    if wrong_class.any():
        worst = _Band(1.0, worst.allowance, Severity.MAJOR, worst.allowed)
    position = wrong_class.argmax() if wrong_class.any() else np.where(wrong, error, -1).argmax()
    text = _describe(actual, native, wrong, int(position))
    mismatch = Mismatch(text, worst.severity, worst.allowed)
    return Deviation(worst.error, worst.allowance, mismatch, int(wrong.sum()))


class _Band(NamedTuple):
    """The judgement of one band, as in `Deviation` and `Mismatch`."""

    error: float
    allowance: float
    severity: Severity = Severity.FAINT
    allowed: float = 0.0


def _band(
    error: Array,
    size: Array,
    own_error: Array | float,
    moved: Array | float,
    dtype: np.dtype[Any],
    roundoff: float,
    margin: float,
) -> tuple[Array, _Band]:
    """Judge elements of like size, and say which are wrong. A scalar zero stands for an array."""
    typical, mean_error = measure.rms(size), measure.rms(error)
    step = float(arrays.float_info(dtype).smallest_subnormal)
    floor = margin * (_rms_of(own_error) + roundoff * typical + step)
    allowed = (margin * roundoff) * size + (margin * own_error + floor + moved)
    wrong = error > allowed

    # A small bias in every element shows only in the mean.
    mean_allowed = floor + _rms_of(moved)
    if not wrong.any() and mean_error > mean_allowed:
        wrong = error > mean_allowed
    scale = typical or max(mean_error, mean_allowed)
    if not wrong.any():
        return wrong, _Band(mean_error / scale, mean_allowed / scale)
    rtol, atol = measure.usual_tolerance(dtype, typical)
    severity = Severity.MAJOR if (wrong & (error > atol + rtol * size)).any() else Severity.MINOR
    at_worst = float(allowed[np.where(wrong, error, -1).argmax()])
    return wrong, _Band(mean_error / scale, mean_allowed / scale, severity, at_worst)


def _rms_of(numbers: Array | float) -> float:
    return 0.0 if isinstance(numbers, float) else measure.rms(numbers)


def _faint(actual: Array, native: Array, a: Array, n: Array, e: Array) -> Mismatch | None:
    """Differences too small to measure, which a logarithm or a division makes large."""
    zero = a == 0
    a, n, e = a[zero], n[zero], e[zero]
    flushed = (n != 0) & (np.abs(n - e) <= 1e-3 * np.abs(e))
    wrong = np.zeros_like(zero)
    wrong[zero] = flushed | ((n == 0) & (np.signbit(a) != np.signbit(n)))
    if not wrong.any():
        return None
    return Mismatch(_describe(actual, native, wrong, int(wrong.argmax())), Severity.FAINT)


def _describe(actual: Array, expected: Array, wrong: Array, position: int) -> str:
    if wrong.size > actual.size:  # the two parts of complex numbers
        wrong, position = wrong.flat[::2] | wrong.flat[1::2], position // 2
    index = tuple(int(axis) for axis in np.unravel_index(position, actual.shape))
    got, want = _tell_apart(actual[index], expected[index])
    if actual.size == 1:
        return f"in its one element: it is {got}, should be {want}"
    share = f"{int(wrong.sum()):,} of {actual.size:,} elements"
    return f"in {share}: {list(index)} is {got}, should be {want}"


def _tell_apart(first: Value, second: Value) -> tuple[str, str]:
    """Two elements with as few digits as show that they differ, and at least six."""
    if not (arrays.is_inexact(first) or arrays.is_inexact(second)):
        return str(first), str(second)
    x, y = (complex(v) if np.iscomplexobj(v) else float(v) for v in (first, second))
    digits = next((count for count in (6, 9) if f"{x:.{count}g}" != f"{y:.{count}g}"), 17)
    return f"{x:.{digits}g}", f"{y:.{digits}g}"
