"""Keeping glibc's heap in step with segments, whose buffers come from it and not from an arena."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterable

import numpy as np

from tensortap._core.records import Value

_LARGEST_HEEDED_BLOCK = 31 << 20  # bytes
_LARGE_BLOCK = 16 << 20
_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def keep_freed_memory() -> None:
    """Without this, each segment's buffers would go back to the system and be paged in anew.

    glibc keeps up to twice the size of the largest block that it has seen freed.
    """
    np.empty(_LARGEST_HEEDED_BLOCK, np.uint8)


def has_large_block(values: Iterable[Value]) -> bool:
    return any(getattr(value, "nbytes", 0) >= _LARGE_BLOCK for value in values)


def give_back_freed_memory() -> None:
    """An aligned block seldom fits the gap that the last one left, so the heap grows by each."""
    if _TRIM:
        _TRIM(0)
