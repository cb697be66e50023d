"""The inputs that an ONNX model declares, and binding a call to them."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from tensortap._core import arrays
from tensortap._core.arrays import Array
from tensortap._core.errors import Error, first_line
from tensortap._core.model import InputSpec
from tensortap._core.records import Value
from tensortap._core.subject import Call
from tensortap._core.text import counted, listing
from tensortap._models.onnx import loading, nodes
from tensortap._models.onnx.nodes import Proto


def input_specs(path_or_model: str | os.PathLike[str] | Proto) -> list[InputSpec]:
    """The inputs of a model, in order. One with a default or of an optional type is optional."""
    is_path = isinstance(path_or_model, str | os.PathLike)
    model: Proto = loading.read(Path(path_or_model))[0] if is_path else path_or_model
    defaults = nodes.stored(model.graph)
    return [_spec(value, value.name in defaults) for value in declared(model)]


def declared(model: Proto) -> list[Proto]:
    """The inputs that can be fed. Before IR version 4, the constants were listed among them."""
    constants = nodes.stored(model.graph) if model.ir_version < 4 else {}
    return [value for value in model.graph.input if value.name not in constants]


def bind(model: Proto, call: Call) -> dict[str, Value]:
    """The arguments of a call by name, checked against what the model declares."""
    defaults = nodes.stored(model.graph)
    types = {value.name: value.type for value in declared(model)}
    order = sorted(types, key=lambda name: name in defaults)
    takes = f"The model takes: {listing(order) or 'no input'}."
    if len(call.args) > len(order):
        raise Error(f"Too many inputs: got {counted(len(call.args), 'array')}. {takes}")
    given = dict(zip(order, call.args, strict=False))
    for name, value in call.kwargs.items():
        if name not in types:
            raise Error(f"No input is named {name!r}. {takes}")
        if name in given:
            raise Error(f"The input {name!r} is given both by position and by name.")
        given[name] = value
    feed = {}
    for name, kind in types.items():
        if given.get(name) is not None:
            feed[name] = _conform(name, given[name], kind)
        elif kind.HasField("optional_type"):
            feed[name] = None
        elif name not in defaults:
            raise Error(f"The input {name!r} is missing. {takes}")
    return feed


def _spec(value: Proto, has_default: bool) -> InputSpec:
    is_optional = value.type.HasField("optional_type")
    kind = value.type.optional_type.elem_type if is_optional else value.type
    if not kind.tensor_type.elem_type:
        raise Error(f"The input {value.name!r} is no tensor. Pass it from Python.")
    return InputSpec(value.name, _dtype(kind), _shape(kind), has_default or is_optional)


def _dtype(kind: Proto) -> np.dtype[Any]:
    dtype: np.dtype[Any] = onnx.helper.tensor_dtype_to_np_dtype(kind.tensor_type.elem_type)
    return dtype


def _shape(kind: Proto) -> tuple[int | str | None, ...] | None:
    if not kind.tensor_type.HasField("shape"):
        return None
    return tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in kind.tensor_type.shape.dim
    )


def _conform(name: str, value: Any, kind: Proto) -> Value:
    if kind.HasField("optional_type"):
        kind = kind.optional_type.elem_type
    if kind.HasField("sequence_type"):
        if not isinstance(value, list | tuple):
            raise Error(f"The input {name!r} is a sequence. Give a list of arrays.")
        return [_conform(name, item, kind.sequence_type.elem_type) for item in value]
    if not kind.tensor_type.elem_type:
        return value
    array, shape = _as_array(name, value, _dtype(kind)), _shape(kind)
    if shape is not None:
        wanted = f"[{listing(['?' if size is None else str(size) for size in shape], 32)}]"
        found = f"The input {name!r} has shape {list(array.shape)}, but the model takes {wanted}"
        if array.ndim != len(shape):
            raise Error(f"{found}: rank {len(shape)}, not {array.ndim}.")
        for axis, size in enumerate(shape):
            if isinstance(size, int) and size != array.shape[axis]:
                raise Error(f"{found}: axis {axis} must have size {size}.")
    return array


def _as_array(name: str, value: Any, dtype: np.dtype[Any]) -> Array:
    is_typed = not arrays.is_foreign(value) and arrays.is_array(value)
    try:
        array = arrays.to_numpy(value) if is_typed else np.asarray(value)
    except ValueError as error:
        raise Error(f"The input {name!r} is not an array: {first_line(error)}") from error
    if dtype.kind == "O" and array.dtype.kind in "OSU":
        return array.astype(str).astype(object)
    if not is_typed:
        if array.dtype.kind not in "biufc":
            raise Error(f"The input {name!r} must be an array, not a {type(value).__name__}.")
        # Python's numbers have no width of their own.
        if arrays.float_info(dtype) is not None or np.array_equal(array.astype(dtype), array):
            array = array.astype(dtype)
    if array.dtype.name != dtype.name:
        raise Error(
            f"The input {name!r} is {array.dtype.name}, but the model takes {dtype.name}. "
            f"Convert it to {dtype.name}."
        )
    return np.asarray(array, dtype, order="C")
