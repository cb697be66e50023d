"""JSON from a file that cannot be trusted, held to the types of our records."""

from __future__ import annotations

import dataclasses
import functools
import json
import math
import types
import typing
from typing import Any, Literal, NamedTuple

from tensortap._observe.statistics import Statistics

_LARGEST_INTEGER = 2**64
_MOST_AXES = 64


class Malformed(Exception):
    """A record is not what the format says."""


class Sample(NamedTuple):
    """A line of the events file."""

    value: int  # its place among the value records
    call: int
    statistics: Statistics
    file: int | None


def parse(text: bytes) -> dict[str, Any]:
    try:
        data = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise Malformed("it is not JSON") from error
    if not isinstance(data, dict):
        raise Malformed("it is not a JSON object")
    return data


def decode(kind: Any, data: Any) -> Any:
    """`data` as an instance of `kind`. Keys that a dataclass does not know are passed over."""
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):  # always `X | None`
        return None if data is None else decode(parts[0], data)
    if origin is Literal and data in parts:
        return data
    if origin is tuple and isinstance(data, list):
        return tuple(decode(parts[0], item) for item in data)
    if origin is dict and isinstance(data, dict):
        return {key: decode(parts[1], item) for key, item in data.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(data, dict):
        return kind(**{key: decode(hint, data.get(key)) for key, hint in _hints(kind).items()})
    if kind is int:
        return _count(data)
    if type(data) is kind:
        return data
    raise Malformed("a field is missing or of the wrong type")


@functools.cache
def _hints(kind: type) -> dict[str, Any]:
    return typing.get_type_hints(kind)


def sample(text: bytes) -> Sample:
    """Spelled out, unlike the other records, since there can be millions."""
    data = parse(text)
    dtype, shape, file = data.get("dtype"), data.get("shape"), data.get("file")
    if not (isinstance(dtype, str) and isinstance(shape, list) and len(shape) <= _MOST_AXES):
        raise Malformed("the dtype or the shape is missing")
    statistics = Statistics(
        dtype,
        tuple(map(_count, shape)),
        _number(data.get("low")),
        _number(data.get("high")),
        _number(data.get("mean")),
        _count(data.get("nans", 0)),
        _count(data.get("infinities", 0)),
    )
    if math.prod(statistics.shape) > _LARGEST_INTEGER:
        raise Malformed("the shape is impossible")
    number = None if file is None else _count(file)
    return Sample(_count(data.get("value")), _count(data.get("call")), statistics, number)


def _count(data: Any) -> int:
    if type(data) is not int or not 0 <= data <= _LARGEST_INTEGER:
        raise Malformed("a count is missing or out of range")
    return data


def _number(data: Any) -> float | None:
    if data is None or (type(data) is int and abs(data) <= _LARGEST_INTEGER):
        return data
    if type(data) is not float or not math.isfinite(data):
        raise Malformed("a statistic is not a finite number")
    return data
