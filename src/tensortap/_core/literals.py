"""What a reproducer spells out as Python: small arrays, and settings."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterable, Mapping

import numpy as np

from tensortap._core import arrays
from tensortap._core.records import Value

_MOST_ELEMENTS, _MOST_ARRAYS = 512, 10
_PRIVATE_KEY = re.compile(
    r"(^|[._])(dir|folder|path|root|file|filename|url|key|tag|token|secret|password)($|[._])", re.I
)


def shareable(settings: Mapping[str, object]) -> dict[str, object]:
    """A compiler's settings, without those that name a place or a secret of the user's."""
    return {
        key: value
        for key, value in settings.items()
        if not (isinstance(value, str | os.PathLike) and _is_private(str(key), str(value)))
    }


def _is_private(key: str, text: str) -> bool:
    is_switch = text.lower() in ("0", "1", "true", "false")
    return not is_switch and bool(_PRIVATE_KEY.search(key) or re.search(r"[/\\]", text))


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
