"""Giving a buffer of the optimized graph the shape, layout and dtype of the original value."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tensortap._core.arrays import Array

TO_CHANNELS_FIRST = (0, 3, 1, 2)
TO_CHANNELS_LAST = (0, 2, 3, 1)


@dataclass(frozen=True)
class BufferLayout:
    """What must be undone, in this order. By default, nothing."""

    # The channels are interleaved in blocks of the vector width, and padded to whole blocks.
    blocked: bool = False
    channels: int | None = None  # without the padding, if there can be any
    axes: tuple[int, ...] | None = None  # a transposition
    shape: tuple[int, ...] | None = None
    widened: bool = False  # float16, kept in float32
    unsigned: bool = False  # int8, perhaps kept in uint8 with 128 added

    def restore(self, array: Array) -> Array:
        """A blocked buffer is given as its session has unblocked it, with the padding."""
        if self.blocked:
            array = array[:, : self.channels]
        if self.axes:
            array = array.transpose(self.axes)
        if self.shape is not None:
            array = array.reshape(self.shape)
        if self.widened and array.dtype == np.float32:
            with np.errstate(over="ignore"):
                return array.astype(np.float16)
        if self.unsigned and array.dtype == np.uint8:
            return np.asarray(array ^ np.uint8(128)).view(np.int8)
        return array

    def of_transposed_buffer(self, perm: Sequence[int]) -> BufferLayout:
        """The layout of the same value, once its buffer has been transposed."""
        return dataclasses.replace(self, axes=_chain(np.argsort(perm).tolist(), self.axes))

    def of_transposed_value(self, perm: Sequence[int]) -> BufferLayout:
        """The layout of the same buffer, taken as a transposition of its value."""
        return dataclasses.replace(self, axes=_chain(self.axes, perm))


PLAIN = BufferLayout()


@dataclass(frozen=True)
class Meaning:
    """The original value that a buffer holds, and how."""

    name: str
    layout: BufferLayout = PLAIN


def _chain(first: Sequence[int] | None, then: Sequence[int] | None) -> tuple[int, ...] | None:
    axes = [first[axis] for axis in then] if first and then else list(first or then or ())
    return None if axes == sorted(axes) else tuple(axes)
