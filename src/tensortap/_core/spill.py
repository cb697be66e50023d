"""A temporary file for arrays that are too many for memory."""

from __future__ import annotations

import tempfile
from typing import Any, NamedTuple

import numpy as np

from tensortap._core.arrays import Array
from tensortap._core.errors import Error

_ALIGNMENT = 64  # bytes


class Spilled(NamedTuple):
    """Where an array lies in a `SpillFile`."""

    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


class SpillFile:
    """Arrays on disk, which are read through a memory map."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self.close = self._file.close

    def write(self, array: Array) -> Spilled:
        try:
            offset = self._file.seek(-(-self._file.seek(0, 2) // _ALIGNMENT) * _ALIGNMENT)
            self._file.write(np.ascontiguousarray(array).reshape(-1).view("u1").data)
            self._file.flush()
        except OSError as error:
            raise Error(
                f"Cannot keep the reference's values in {tempfile.gettempdir()}: "
                f"{error.strerror}. Give smaller inputs, or set TMPDIR to a larger disk."
            ) from error
        return Spilled(offset, array.shape, array.dtype)

    def read(self, place: Spilled) -> Array:
        return np.asarray(np.memmap(self._file, place.dtype, "r", place.offset, place.shape))
