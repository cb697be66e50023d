"""The inputs that an ONNX model declares, and binding a call to them."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from tensortap._core import inputs
from tensortap._core.errors import Error
from tensortap._core.inputs import InputSpec
from tensortap._core.records import Value
from tensortap._core.subject import Call
from tensortap._models.onnx import loading, nodes, weights
from tensortap._models.onnx.nodes import Proto


def input_specs(path_or_model: str | os.PathLike[str] | Proto) -> list[InputSpec]:
    """The inputs of a model, in order. One with a default or of an optional type is optional."""
    is_path = isinstance(path_or_model, str | os.PathLike)
    model: Proto = loading.read(Path(path_or_model))[0] if is_path else path_or_model
    defaults = nodes.stored(model.graph)
    return [_spec(value, value.name in defaults) for value in declared(model)]


def data_files(path: Path) -> set[Path]:
    return weights.external_files(loading.read(path)[0], path.parent)


def declared(model: Proto) -> list[Proto]:
    """The inputs that can be fed. Before IR version 4, the constants were listed among them."""
    constants = nodes.stored(model.graph) if model.ir_version < 4 else {}
    return [value for value in model.graph.input if value.name not in constants]


def bind(model: Proto, call: Call) -> dict[str, Value]:
    """The arguments of a call by name, checked against what the model declares."""
    defaults = nodes.stored(model.graph)
    types = {value.name: value.type for value in declared(model)}
    order = sorted(types, key=lambda name: name in defaults)
    may_be_none = {name for name, kind in types.items() if kind.HasField("optional_type")}
    optional = [i for i, name in enumerate(order) if name in defaults or name in may_be_none]
    given = {order[i]: value for i, value in inputs.bind(call, order, optional).items()}
    return {
        name: _conform(name, given[name], kind) if name in given else None
        for name, kind in types.items()
        if name in given or name in may_be_none
    }


def _spec(value: Proto, has_default: bool) -> InputSpec:
    is_optional = value.type.HasField("optional_type")
    kind = value.type.optional_type.elem_type if is_optional else value.type
    if not kind.tensor_type.elem_type:
        raise Error(f"The input {value.name!r} is not a tensor. Pass it from Python.")
    return InputSpec(value.name, dtype_of(kind), _shape(kind), has_default or is_optional)


def dtype_of(kind: Proto) -> np.dtype[Any]:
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
    return InputSpec(name, dtype_of(kind), _shape(kind)).conform(value)
