"""Telling that two arrays hold the same numbers, and how one is rearranged into the other."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tensortap._core import arrays
from tensortap._core.arrays import Array
from tensortap._numerics import measure

CORRELATED = 0.7  # the relative error below which two arrays resemble each other
_SAMPLE = 48
_MOST_AXES = 5
_MOST_SIZES = 8  # in a shape
_HUGE = 1e30  # beyond which a number is a mask's


def is_numbers(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.size > 0 and value.dtype.kind in "biufcV"


class Fingerprint(NamedTuple):
    """What no rearrangement of an array changes."""

    size: int
    rms: float
    mean: float
    bits: int
    is_inexact: bool
    is_masked: bool

    @staticmethod
    def of(array: Array) -> Fingerprint:
        flat = array.ravel("K")
        bits = int(flat.view(f"u{min(flat.itemsize, 8)}").sum(dtype=np.uint64))
        numbers = flat if flat.dtype == np.float32 else measure.as_real(flat).ravel()
        if is_masked := not (rms := measure.rms(numbers)) < _HUGE:
            numbers = np.where(np.abs(numbers) < _HUGE, numbers, 0)
            rms = measure.rms(numbers)
        mean = float(numbers.mean(dtype=np.float64))
        return Fingerprint(array.size, rms, mean, bits, arrays.is_inexact(array), is_masked)

    @property
    def is_bookkeeping(self) -> bool:
        """Whether it is a shape, an index or the like."""
        return not self.is_inexact and self.size <= _MOST_SIZES

    def is_twin(self, other: Fingerprint) -> bool:
        is_as_large = math.isclose(self.rms, other.rms, rel_tol=1e-4)
        return self.size == other.size and self.bits == other.bits and is_as_large

    def distance(self, other: Fingerprint) -> float:
        return (abs(self.rms - other.rms) + abs(self.mean - other.mean)) / (self.rms or 1.0)


@dataclass(frozen=True)
class Layout:
    """A transpose, a reshape to `shape` as `after` permutes it, and the transpose back."""

    before: tuple[int, ...]
    shape: tuple[int, ...]
    after: tuple[int, ...]
    has_rest = False  # as in `Selection`

    def apply(self, array: Array) -> Array:
        sizes = _long_axes(self.shape)
        middle = array.squeeze().transpose(self.before).reshape([sizes[x] for x in self.after])
        return middle.transpose(np.argsort(self.after).astype(int)).reshape(self.shape)

    def shared(self, value: Array) -> Array:
        """What the other model's value has in common with the reference's: all of it."""
        return value

    def onto(self, value: Array, shared: Array) -> Array:
        return shared

    def undo(self, array: Array, counterpart: Array) -> Array:
        """The array like `counterpart` which `apply` makes this one of."""
        shape = counterpart.shape
        sizes = _long_axes(shape)
        middle = array.squeeze().transpose(self.after).reshape([sizes[x] for x in self.before])
        return middle.transpose(np.argsort(self.before).astype(int)).reshape(shape)


def _long_axes(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def as_it_is(array: Array, shape: tuple[int, ...]) -> Layout:
    """The elements in their order."""
    before, after = (tuple(range(len(_long_axes(x)))) for x in (array.shape, shape))
    return Layout(before, shape, after)


def nearest(array: Array, target: Array) -> tuple[float, Layout]:
    """The layout that brings an array nearest to a target of its size, going by a sample."""
    layouts, in_array, in_target = _samples(array.shape, target.shape)
    x, y = array.flat[in_array], target.flat[in_target]
    if arrays.is_inexact(x) and arrays.is_inexact(y) and x.dtype != y.dtype:
        x, y = arrays.widen(x), arrays.widen(y)
    best = math.inf, layouts[0]
    for layout, error in zip(layouts, measure.errors_of_rows(y, x, 2.0), strict=True):
        if error < best[0] * 0.9:
            best = error, layout
            if error < 1e-4 and np.unique(y[0]).size > _SAMPLE // 2:
                break
    return best


@functools.lru_cache(256)
def _samples(shape: tuple[int, ...], target: tuple[int, ...]) -> tuple[list[Layout], Array, Array]:
    """The layouts between two shapes, and for each a row of flat positions that meet under it."""
    spaced = np.linspace(0, 1, _SAMPLE) ** 1.1  # out of step with the axes
    sample = (spaced * (math.prod(shape) - 1)).astype(np.int64)

    def positions(sizes: list[int], order: tuple[int, ...]) -> Array:
        index = np.unravel_index(sample, [sizes[x] for x in order] or [1])
        return np.asarray(
            np.ravel_multi_index([index[x] for x in np.argsort(order or [0])], sizes or [1])
        )

    ours, theirs = _long_axes(shape), _long_axes(target)
    layouts = list(_layouts(Layout(tuple(range(len(ours))), target, tuple(range(len(theirs))))))
    in_array = np.stack([positions(ours, x.before) for x in layouts])
    return layouts, in_array, np.stack([positions(theirs, x.after) for x in layouts])


def _layouts(plain: Layout) -> Iterator[Layout]:
    yield plain
    if len(plain.before) <= _MOST_AXES:
        for before in itertools.islice(itertools.permutations(plain.before), 1, None):
            yield Layout(before, plain.shape, plain.after)
    if len(plain.after) <= _MOST_AXES:
        for after in itertools.islice(itertools.permutations(plain.after), 1, None):
            yield Layout(plain.before, plain.shape, after)
