"""What a format declares about an operation that makes or reads quantized numbers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from tensortap._core.arrays import Array
from tensortap._core.records import Value


class Dither:
    """One trial in which numbers move by one level: all in the first, and half in a later one."""

    def __init__(self, trial: int) -> None:
        self._random, self._is_first = np.random.default_rng(trial), trial == 0

    def flipped(self, levels: Array, lowest_bits: int = 1) -> Array:
        """`lowest_bits` has that of each number which is packed into an element."""
        bits = levels.view(f"u{levels.itemsize}")
        flips = np.asarray(lowest_bits, bits.dtype)
        if not self._is_first:
            flips = flips * self._random.integers(0, 2, levels.shape, bits.dtype)
        return np.asarray(bits ^ flips).view(levels.dtype)

    def moved(self, value: Array, level: float | Array) -> Array:
        """A floating value, whose levels will be that far apart."""
        return np.asarray(value + level * self._random.choice([-1, 1], value.shape), value.dtype)


@dataclass(frozen=True)
class OnLevels:
    """Other ways to run such an operation, which show how much its levels explain."""

    dithered: Callable[[Sequence[Value], Dither], Sequence[Value]]
    # For one that rounds a value to a fixed range: its levels with their fractions, and unclipped.
    unrounded: Callable[[Sequence[Value]], Sequence[Value]] | None = None


class RoundedWeight(Protocol):
    """A weight that is stored with fewer bits. Each `block` of a row has a scale of its own."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def bits(self) -> int: ...
    @property
    def block(self) -> int: ...
    def __getitem__(self, rows: slice | Array) -> Array:
        """The numbers in some rows, which are counted through all axes but the last."""


def are_levels(value: Value) -> bool:
    """Whether it is an array of numbers with eight bits or fewer."""
    return isinstance(value, np.ndarray) and value.itemsize == 1 and value.dtype != bool
