"""Matching given arrays to a model's inputs, in name, shape and dtype."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensortap._cli.inputs.files import Given
from tensortap._core import arrays
from tensortap._core.arrays import Array
from tensortap._core.errors import Error
from tensortap._core.inputs import InputSpec
from tensortap._core.text import counted, listing

_NUMERAL = re.compile(r"[-+.0-9eE]+")


def takes(specs: Sequence[InputSpec]) -> str:
    return f"The model takes: {listing([_describe(spec) for spec in specs]) or 'no input'}."


def _describe(spec: InputSpec) -> str:
    return f"{spec.name} ({spec.dtype.name}{_shape(spec)})"


def _shape(spec: InputSpec) -> str:
    if spec.shape is None:
        return ""
    return f"[{', '.join('?' if length is None else str(length) for length in spec.shape)}]"


def assign(given: Sequence[Given], specs: Sequence[InputSpec]) -> dict[str, Given]:
    """Each array under the name of its input."""
    names = {spec.name for spec in specs}
    assigned: dict[str, Given] = {}
    unnamed = []
    for item in _unbundled(given, specs):
        is_alone = sum(other.path == item.path for other in given) == 1
        name = item.name
        if name is None and is_alone and item.path.stem in names:
            name = item.path.stem
        if name is None:
            unnamed.append(item)
        elif name not in names:
            raise Error(f"{item.path} gives {name!r}, but no input has that name. {takes(specs)}")
        elif name in assigned:
            raise Error(f"The input {name!r} is in both {assigned[name].path} and {item.path}.")
        else:
            assigned[name] = item
    free = [spec for spec in specs if spec.name not in assigned]
    return assigned | _in_order(unnamed, free, specs)


def _unbundled(given: Sequence[Given], specs: Sequence[InputSpec]) -> Sequence[Given]:
    """A lone JSON list is one array, unless it has an item for each of the model's inputs."""
    if len(given) != 1 or given[0].name is not None or not isinstance(given[0].content, list):
        return given
    whole, required = given[0], [spec for spec in specs if not spec.optional] or specs
    if len(whole.content) != len(required) or whole.path.stem in {x.name for x in required[1:]}:
        return given
    if len(required) == 1:
        shape = required[0].shape
        if shape is None or whole.to_array().ndim != len(shape) + 1:
            return given
    return [
        dataclasses.replace(whole, name=spec.name, content=item)
        for spec, item in zip(required, whole.content, strict=True)
    ]


def _in_order(
    unnamed: Sequence[Given], free: Sequence[InputSpec], specs: Sequence[InputSpec]
) -> dict[str, Given]:
    if not unnamed:
        return {}
    for candidates in ([spec for spec in free if not spec.optional], free):
        if len(candidates) == len(unnamed):
            return {spec.name: item for spec, item in zip(candidates, unnamed, strict=True)}
    files = listing(list(dict.fromkeys(str(item.path) for item in unnamed)))
    if len(unnamed) > len(free):
        raise Error(f"There are too many arrays in {files}. {takes(specs)}")
    raise Error(
        f"{files}: {counted(len(unnamed), 'unnamed array')} for {len(free)} inputs, so the order "
        f"is not clear. Name each, as in --inputs {free[0].name}=FILE. {takes(specs)}"
    )


def check_shape(
    shape: tuple[int, ...], spec: InputSpec, origin: object, symbols: dict[str, int]
) -> None:
    """`symbols` collects the size of each named dimension."""
    spec.require_shape(shape, f" from {origin}")
    for length, wanted in zip(shape, spec.shape or (), strict=False):
        if isinstance(wanted, str):
            symbols.setdefault(wanted, length)


def conform(item: Given, spec: InputSpec, notes: list[str]) -> Array:
    """A fresh array in the model's dtype, the machine's byte order and C order."""
    array = item.to_array()
    what = f"The input {spec.name!r} from {item.path}"
    if spec.dtype.kind in "OSU":
        if array.dtype.kind not in "SU" and not all(isinstance(x, str) for x in array.flat):
            raise Error(f"{what} must be text, not {array.dtype.name}.")
        return array.astype(str).astype(object)
    if array.dtype.name.startswith("void") and array.dtype.names is None:
        if spec.dtype.isbuiltin == 1 or array.itemsize != spec.dtype.itemsize:
            raise Error(
                f"{what} was saved without its dtype. Save it as float32 or as safetensors."
            )
        array = array.view(spec.dtype)  # np.save writes bfloat16 and float8 as bare bytes
    if array.dtype.kind in "OSUMm" or array.dtype.names:
        raise Error(f"{what} must be {spec.dtype.name}, but {_offender(array)}.")
    cast = _cast(array, spec.dtype, what)
    if array.dtype.name != spec.dtype.name and arrays.is_array(item.content):
        notes.append(f"{what} was cast from {array.dtype.name} to {spec.dtype.name}.")
    return cast


def _offender(array: Array) -> str:
    if array.dtype.kind in "SU":
        words = (x for x in map(str, array.flat) if not _NUMERAL.fullmatch(x))
        word = next(words, None)
        if word is not None:
            return f"it holds the text {word[:20]!r}"
        return "it holds text. Write numbers without quotes"
    odd = [x for x in array.flat if not isinstance(x, int | float)] if array.dtype == object else []
    if array.dtype == object and not odd:
        return "it holds an integer that does not fit in 64 bits"
    return f"it holds {'null' if odd[:1] == [None] else 'something other than numbers'}"


def _cast(array: Array, dtype: np.dtype[Any], what: str) -> Array:
    if array.dtype.kind == "c" and dtype.kind != "c":
        raise Error(f"{what} is complex, but the model takes {dtype.name}.")
    if array.dtype.name == dtype.name:
        return np.array(array, dtype, order="C")
    if array.dtype.isbuiltin == 2:  # the types of ml_dtypes cannot all be cast to one another
        array = array.astype(np.float64)
    with np.errstate(all="ignore"):
        cast = np.array(array.astype(dtype), order="C")
        if arrays.float_info(dtype) is not None:
            lost = np.isfinite(array) & ~np.isfinite(cast)
        else:
            lost = (cast.astype(array.dtype) != array) | ((cast < 0) != (array < 0))
    if lost.any():
        index = [int(axis) for axis in np.argwhere(lost)[0]]
        raise Error(
            f"{what} has {array[tuple(index)]} at {index}, which does not fit {dtype.name}."
        )
    return cast
