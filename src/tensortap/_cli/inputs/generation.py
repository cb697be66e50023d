"""Random inputs, for those that were not given."""

from __future__ import annotations

import math
import zlib
from collections.abc import Mapping

import numpy as np

from tensortap._core import arrays
from tensortap._core.arrays import Array
from tensortap._core.errors import Error
from tensortap._core.model import InputSpec

_MOST_ELEMENTS = 2**28
_OPEN_LENGTH = 2  # compilers treat 0 and 1 specially


def choose_shape(
    spec: InputSpec, symbols: Mapping[str, int], example: tuple[int, ...] | None
) -> tuple[int, ...]:
    if spec.shape is None:
        raise Error(
            f"The model does not say what rank its input {spec.name!r} has. "
            f"Give --input-shapes '{spec.name}:[...]' or --inputs."
        )
    fallbacks = example or (_OPEN_LENGTH,) * len(spec.shape)
    return tuple(
        length if isinstance(length, int) else symbols.get(length or "", fallback)
        for length, fallback in zip(spec.shape, fallbacks, strict=True)
    )


def require_affordable(shapes: Mapping[str, tuple[int, ...]]) -> None:
    sizes = {name: math.prod(filter(None, shape)) for name, shape in shapes.items()}
    if sum(sizes.values()) > _MOST_ELEMENTS:
        name = max(sizes, key=sizes.__getitem__)
        raise Error(
            f"The input {name!r} of shape {list(shapes[name])} is too large to generate: the "
            f"limit is {_MOST_ELEMENTS:,} elements in all. Make it smaller, or give --inputs."
        )


def generate(spec: InputSpec, shape: tuple[int, ...], seed: int) -> Array:
    # Seeded by name too, so that giving one input does not change the others.
    random = np.random.default_rng([seed, zlib.crc32(spec.name.encode(errors="replace"))])
    dtype = spec.dtype
    if dtype.kind in "OSU":
        raise Error(f"The input {spec.name!r} is text, which cannot be generated. Give --inputs.")
    if dtype.kind == "c":
        return np.asarray(random.standard_normal(shape) + 1j * random.standard_normal(shape), dtype)
    if arrays.float_info(dtype) is not None:
        return np.asarray(random.standard_normal(shape, np.float32), dtype)
    if dtype.name in ("int8", "uint8"):  # pixels and quantized data
        bounds = np.iinfo(dtype)
        return np.asarray(random.integers(bounds.min, bounds.max, shape, dtype, endpoint=True))
    # Wider integers are mostly indices and masks, for which only 0 and 1 are always valid.
    return np.asarray(random.integers(0, 2, shape, np.int8), dtype)
