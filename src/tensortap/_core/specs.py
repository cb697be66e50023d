"""What a model file says about its inputs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class InputSpec:
    name: str
    dtype: np.dtype[Any]
    # An open dimension is its symbol, or None where it has none. The shape is None if the rank is.
    shape: tuple[int | str | None, ...] | None
    optional: bool = False
