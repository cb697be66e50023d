"""The rows that two values share, where one has more samples or positions than the other."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from tensortap._core import arrays
from tensortap._core.arrays import Array
from tensortap._numerics import measure
from tensortap._numerics.thresholds import MASK_BELOW

Shape: TypeAlias = tuple[int, ...]
_SAMPLE = 128  # elements
_MOST_OFFSETS = 4096
_MOST_GATHERED = 1 << 22  # pairs of rows
_COLUMNS = 32  # by which a row is recognized
_USUAL_WITHIN = 2.0  # times the error of the nearest rows


@dataclass(frozen=True)
class Selection:
    """For each axis on which two shapes differ, where the longer has each row of the shorter.

    It stands where a `Layout` does. No row of the shorter is left out, so a value of which only
    some rows are right has no selection that fits.
    """

    source: Shape  # the reference's
    shape: Shape  # the other model's
    picks: tuple[tuple[int, tuple[int, ...]], ...]

    @property
    def has_rest(self) -> bool:
        """Whether the other model's value has rows of its own."""
        return any(self.shape[axis] > self.source[axis] for axis, _ in self.picks)

    def apply(self, array: Array) -> Array:
        """The shared rows of the reference's value."""
        return self._taken(array.reshape(self.source))

    def shared(self, value: Array) -> Array:
        """Those of the other model's."""
        return self._taken(value) if value.shape == self.shape else value

    def onto(self, value: Array, rows: Array) -> Array:
        """A copy of either model's value, with other numbers in the shared rows."""
        picks, merged = dict(self.picks), np.array(value)
        sizes = zip(value.shape, rows.shape, strict=True)
        merged[np.ix_(*(picks[at] if n > m else range(m) for at, (n, m) in enumerate(sizes)))] = (
            rows
        )
        return merged

    def undo(self, rows: Array, counterpart: Array) -> Array:
        return self.onto(counterpart.reshape(self.source), rows).reshape(counterpart.shape)

    def _taken(self, array: Array) -> Array:
        for axis, rows in self.picks:
            array = array.take(rows, axis) if array.shape[axis] > len(rows) else array
        return array


def differing_axes(source: Shape, shape: Shape) -> list[int]:
    """Empty where the two cannot share rows."""
    if len(source) != len(shape):
        return []
    return [axis for axis, (m, n) in enumerate(zip(source, shape, strict=True)) if m != n]


class Selector:
    """A finder of selections by the values' numbers. It knows the latest rows between two sizes."""

    def __init__(self) -> None:
        self._usual: dict[tuple[int, int], tuple[int, ...]] = {}
        self.is_used = False

    def note(self, selection: Selection) -> None:
        self.is_used = True
        for axis, rows in selection.picks:
            if rows == tuple(range(rows[0], rows[0] + len(rows))):
                self._usual[selection.source[axis], selection.shape[axis]] = rows

    def usual(self, source: Shape, shape: Shape) -> Selection | None:
        axes = differing_axes(source, shape)
        picks = [(axis, self._usual.get((source[axis], shape[axis]), ())) for axis in axes]
        is_known = picks and all(rows for _, rows in picks)
        return Selection(source, shape, tuple(picks)) if is_known else None

    def nearest(self, array: Array, target: Array) -> Iterator[tuple[float, Selection]]:
        """Selections from the reference's `array` for `target`, with their errors on a sample."""
        if axes := differing_axes(array.shape, target.shape):
            yield self._in_a_run(array, target, axes)
        if axes == [0] and array.ndim == 2 and len(array) * len(target) <= _MOST_GATHERED:
            yield _gathered(array, target)

    def _in_a_run(
        self, array: Array, target: Array, axes: Sequence[int]
    ) -> tuple[float, Selection]:
        """The shared rows follow each other, as in a batch, beside padding or in a cache."""
        common = tuple(map(min, array.shape, target.shape))
        spare = [abs(array.shape[axis] - target.shape[axis]) for axis in axes]
        is_few = math.prod(x + 1 for x in spare) <= _MOST_OFFSETS
        starts = []
        for axis, most in zip(axes, spare, strict=True):
            usual = self._usual.get((array.shape[axis], target.shape[axis]), (0,))[0]
            # Among equal rows, as of a token that recurs, decoding has come to the next.
            others = (*range(usual, most + 1), *range(usual)) if is_few else (usual, 0, most)
            starts.append(list(dict.fromkeys(others)))
        offsets = [x.reshape(-1, 1) for x in np.meshgrid(*starts, indexing="ij")]
        spread = np.linspace(0, 1, _SAMPLE) ** 1.1 * (math.prod(common) - 1)
        sample = np.unravel_index(spread.astype(np.int64), common)

        def sampled(value: Array) -> Array:
            index = list(sample)
            for axis, offset in zip(axes, offsets, strict=True):
                index[axis] = index[axis] + offset * (value.shape[axis] > common[axis])
            return _plain(value[tuple(index)])

        expected = sampled(array)
        errors = _relative(np.linalg.norm(sampled(target) - expected, axis=1), expected)
        best = 0 if errors[0] <= _USUAL_WITHIN * errors.min() + 1e-5 else int(errors.argmin())
        firsts = zip(axes, (int(offset[best, 0]) for offset in offsets), strict=True)
        picks = tuple((axis, tuple(range(at, at + common[axis]))) for axis, at in firsts)
        return float(errors[best]), Selection(array.shape, target.shape, picks)


def _gathered(array: Array, target: Array) -> tuple[float, Selection]:
    """The shared rows lie anywhere, as among the tokens that were sorted by their experts."""
    step = max(array.shape[1] // _COLUMNS, 1)
    fewer, more = (_plain(x[:, ::step]) for x in sorted((array, target), key=len))
    rows = (np.square(more).sum(1) - 2 * fewer @ more.T).argmin(1)
    error = _relative(np.linalg.norm(more[rows] - fewer), fewer.ravel())
    return float(error), Selection(array.shape, target.shape, ((0, tuple(rows.tolist())),))


def _plain(value: Array) -> Array:
    """In float64, without what a mask puts in."""
    numbers = np.abs(arrays.widen(value)) if value.dtype.kind == "c" else measure.as_real(value)
    return np.where(np.isfinite(numbers) & (numbers > MASK_BELOW), numbers, 0.0)


def _relative(distances: Array | np.floating, expected: Array) -> Array:
    return np.asarray(distances / np.maximum(np.linalg.norm(expected, axis=-1), 1e-300))
