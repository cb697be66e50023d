"""Whether one value is further from its reference than rounding explains."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tensortap._core import arrays
from tensortap._core.arrays import Array
from tensortap._core.findings import Mismatch, Severity
from tensortap._core.records import Value
from tensortap._numerics import measure
from tensortap._numerics.bands import Band, bands_in, split
from tensortap._numerics.binades import in_one_pass
from tensortap._numerics.limits import Limits
from tensortap._numerics.thresholds import margin_for

_MOST_DOUBTS = 1 << 13  # elements


@dataclass(frozen=True)
class Deviation:
    """How far a value is off. Errors are root mean squares, relative to its size."""

    error: float = 0.0
    allowance: float = 0.0
    mismatch: Mismatch | None = None
    wrong_elements: int = 0
    doubts: Doubts | None = field(default=None, compare=False, repr=False)

    @property
    def is_wrong(self) -> bool:
        return self.mismatch is not None and self.mismatch.severity > Severity.FAINT


@dataclass(frozen=True)
class Doubts:
    """The few elements of a value that are too far from the reference in their own dtype."""

    positions: Array
    actual: Array
    native: Array
    limits: Mapping[Band, Limits]
    faint: Mismatch | None

    def rejudged(self, again: Array, exact: Array, spread: Array) -> tuple[Array, Deviation]:
        """Which stay in doubt given float64 and noise, and the value's deviation if none does.

        `again` is what the operations that led to `exact` make of them in their own dtype.
        """
        own = np.minimum(np.abs(self.native - exact), np.abs(again - exact))
        piece = np.abs(exact), np.abs(self.actual - exact), own, spread
        left, verdicts = np.ones(len(exact), bool), []
        for band, limits in self.limits.items():
            inside = band.holds(np.abs(self.native))
            left[inside], more = limits.excuse(*(x[inside] for x in piece))
            verdicts.append(limits.relative(more))
        return left, Deviation(*max(verdicts, key=_fullness), self.faint)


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
    mismatch = Mismatch(_describe(a, n, int(wrong.sum()), int(wrong.argmax())))
    return Deviation(measure.relative_error(a, n), 0.0, mismatch, int(wrong.sum()))


def ordinary(
    a: Array, n: Array, e: Array, dtype: np.dtype[Any]
) -> tuple[Array | None, Array, Array, Array]:
    """Where a NaN or an infinity of `a` is wrong, if anywhere, and the three with zeros for such.

    They are the flat elements of a value, of its reference, and of that in float64.
    """
    if all(measure.is_ordinary(x, dtype) for x in ((a, n) if e is n else (a, n, e))):
        return None, a, n, e
    a_class, n_class = measure.special_class(a, dtype), measure.special_class(n, dtype)
    e_class = n_class if e is n else measure.special_class(e, dtype)
    # Being finite where the reference overflows is fine. The reverse never is, even if float64
    # agrees: it has then lost a rounding that the model relies on.
    wrong_class = (a_class != n_class) & ((a_class != 0) | (e_class != 0))
    if e is n:
        is_ordinary = (a_class | n_class) == 0
        a, n = np.where(is_ordinary, a, 0.0), np.where(is_ordinary, n, 0.0)
        return wrong_class if wrong_class.any() else None, a, n, n
    e = np.where(e_class == 0, e, n)
    is_ordinary = (a_class == 0) & (measure.special_class(e, dtype) == 0)
    n = np.where(n_class == 0, n, e)
    a, n, e = (np.where(is_ordinary, x, 0.0) for x in (a, n, e))
    return wrong_class if wrong_class.any() else None, a, n, e


@dataclass
class _Piece:
    """Flat, `ordinary` elements of a value and its references, from position `start` on."""

    start: int
    moved: list[Array]
    wrong_class: Array | None
    a: Array
    n: Array
    e: Array

    def magnitudes(self) -> list[Array]:
        """As `Limits` takes them."""
        own = [np.abs(self.n - self.e)] if self.moved or self.e is not self.n else []
        return [np.abs(self.e), np.abs(self.a - self.e), *own, *self.moved]

    def faint(self) -> Array | None:
        """Differences too small to measure, which a logarithm or a division makes large."""
        a, n, e, bits = self.a, self.n, self.e, f"i{self.a.itemsize}"
        lost: Array
        if not (zero := a == 0).any() or not (lost := zero & (a.view(bits) != n.view(bits))).any():
            return None
        return lost if e is n else lost & ((n == 0) | (np.abs(n - e) <= 1e-3 * np.abs(e)))


@dataclass
class _Tally:
    """The elements of a value that are wrong in some way, and the first of the worst."""

    actual: Array
    native: Array
    count: int = 0
    position: int = 0
    worst: float = -1.0

    def add(self, start: int, wrong: Array | None, error: Array | None = None) -> None:
        if wrong is None or not wrong.any():
            return
        is_complex = self.actual.dtype.kind == "c"  # its two parts lie side by side
        self.count += int(np.count_nonzero(wrong[::2] | wrong[1::2] if is_complex else wrong))
        at = int((wrong if error is None else np.where(wrong, error, -1)).argmax())
        if (worst := 0.0 if error is None else float(error[at])) > self.worst:
            self.worst, self.position = worst, (start + at) // (1 + is_complex)

    def text(self, position: int | None = None) -> str:
        position = self.position if position is None else position
        return _describe(self.actual, self.native, self.count, position)


def _continuous(
    actual: Array, native: Array, exact: Array, spread: Array | None, roundoff: float, margin: float
) -> Deviation:
    """The bands are measured first. Only if one is wrong are the elements sought."""
    given = (actual, native) if exact is native else (actual, native, exact)
    all_ordinary: set[int] = set()  # the starts of such pieces, which a later pass need not test

    def pieces() -> Iterator[_Piece]:
        start, moves = 0, [] if spread is None else [spread]
        for chunk in measure.chunks(*given, *moves, widened=False):
            a, n, e = chunk[0], chunk[1], chunk[len(given) - 1]
            numbers = (None, a, n, e) if start in all_ordinary else ordinary(a, n, e, native.dtype)
            if numbers[1] is a:
                all_ordinary.add(start)
            yield _Piece(start, chunk[len(given) :], *numbers)
            start += chunk[0].size

    special, faint, wrong = (_Tally(actual, native) for _ in range(3))
    new_limits = functools.partial(Limits, native.dtype, roundoff, margin)
    is_first_test = exact is native and spread is None
    if measured := is_first_test and in_one_pass(actual, native, margin * roundoff):
        limits = {band: new_limits(x.size, x.error, x.overshoot) for band, x in measured.items()}
        for piece in pieces() if any(x.has_lost_zeros for x in measured.values()) else ():
            faint.add(piece.start, piece.faint())
    else:
        limits = {band: new_limits() for band in bands_in(piece.e for piece in pieces())}
        for piece in pieces():
            special.add(piece.start, piece.wrong_class)
            faint.add(piece.start, piece.faint())
            for band, count, magnitudes in split(list(limits), *piece.magnitudes()):
                limits[band].add(count, *magnitudes)

    failed = {band: x for band, x in limits.items() if x.has_outliers or x.is_biased}
    lowest, found = min((x.floor for x in failed.values()), default=math.inf), []
    for piece in pieces() if failed or special.count else ():
        size, error, *leeway = piece.magnitudes()
        if piece.wrong_class is None and error.max() < lowest:
            continue
        where = np.zeros_like(size, bool) if piece.wrong_class is None else piece.wrong_class
        for band, its_limits in failed.items():
            where = where | its_limits.seek(band.holds(size), size, error, *leeway)
        wrong.add(piece.start, where, error)
        if is_first_test and wrong.count <= _MOST_DOUBTS and actual.dtype.kind != "c":
            at = np.flatnonzero(where)
            found.append((piece.start + at, piece.a[at], piece.n[at]))

    worst = max(limits.values(), key=lambda x: (x.severity, _fullness(x.relative())))
    mean, allowance = worst.relative()
    slight = Mismatch(faint.text(), Severity.FAINT) if faint.count else None
    if not wrong.count:
        return Deviation(mean, allowance, slight)
    if special.count:
        mismatch = Mismatch(wrong.text(special.position), Severity.MAJOR, worst.allowed)
        return Deviation(1.0, allowance, mismatch, wrong.count)
    doubts = None
    if found and wrong.count <= _MOST_DOUBTS and actual.dtype == native.dtype:
        positions, a, n = map(np.concatenate, zip(*found, strict=True))
        doubts = Doubts(positions, measure.as_real(a), measure.as_real(n), limits, slight)
    mismatch = Mismatch(wrong.text(), worst.severity, worst.allowed)
    return Deviation(mean, allowance, mismatch, wrong.count, doubts)


def _fullness(verdict: tuple[float, float]) -> float:
    error, allowance = verdict
    return error / (allowance or 1.0)


def _describe(actual: Array, expected: Array, count: int, position: int) -> str:
    index = tuple(int(axis) for axis in np.unravel_index(position, actual.shape))
    got, want = _tell_apart(actual[index], expected[index])
    if actual.size == 1:
        return f"in its one element: it is {got}, should be {want}"
    share = f"{count:,} of {actual.size:,} elements"
    return f"in {share}: {list(index)} is {got}, should be {want}"


def _tell_apart(first: Value, second: Value) -> tuple[str, str]:
    """Two elements with as few digits as show that they differ, and at least six."""
    if not (arrays.is_inexact(first) or arrays.is_inexact(second)):
        return str(first), str(second)
    x, y = (complex(v) if np.iscomplexobj(v) else float(v) for v in (first, second))
    digits = next((count for count in (6, 9) if f"{x:.{count}g}" != f"{y:.{count}g}"), 17)
    return f"{x:.{digits}g}", f"{y:.{digits}g}"
