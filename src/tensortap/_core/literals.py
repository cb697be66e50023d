"""Small arrays as Python, so that a reproducer is one file."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from tensortap._core import arrays
from tensortap._core.records import Value

_MOST_ELEMENTS, _MOST_ARRAYS = 512, 10


def fit_inline(values: Iterable[Value]) -> bool:
    """Whether `numbers_of` can spell them all, and in little room."""
    sizes = [math.prod(value.shape) for value in values]
    return all(sizes) and len(sizes) <= _MOST_ARRAYS and sum(sizes) <= _MOST_ELEMENTS


def numbers_of(value: Value) -> str:
    """Nested lists of real numbers, in the fewest digits that give the same bits again."""
    array = arrays.to_numpy(value)
    if array.ndim:
        return f"[{', '.join(numbers_of(np.asarray(row)) for row in array)}]"
    if not arrays.is_inexact(array):
        return repr(array.item())
    number = array.astype(np.float32 if array.itemsize <= 4 else np.float64)[()]
    return str(number) if np.isfinite(number) else f'float("{number}")'
