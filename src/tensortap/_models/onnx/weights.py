"""The tensors that a model stores, in its own file or in files beside it."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from tensortap._core import files, protected
from tensortap._core.arrays import Array
from tensortap._core.errors import Error, first_line
from tensortap._models.onnx import nodes
from tensortap._models.onnx.nodes import Proto

_WORTH_MAPPING = 1 << 20
_ALIGNMENT = 8  # NumPy is slow on numbers that straddle it


class OnDisk:
    """Bytes of a file. They are mapped only while in use, as each mapping keeps a file open."""

    def __init__(self, path: Path, span: range) -> None:
        self._path = path.absolute()
        self._span = span
        self._version = self._version_now()

    def _version_now(self) -> tuple[int, int]:
        status = self._path.stat()
        return status.st_size, status.st_mtime_ns

    def read(self, aligned: bool = True) -> Array:
        try:
            if self._version_now() != self._version:
                raise Error(f"{self._path} has changed since it was loaded. Load the model again.")
            if len(self._span) < _WORTH_MAPPING or (aligned and self._span.start % _ALIGNMENT):
                return np.fromfile(self._path, np.uint8, len(self._span), offset=self._span.start)
            return np.memmap(self._path, np.uint8, "r", self._span.start, (len(self._span),))
        except OSError as error:
            raise Error(f"Cannot read weights from {self._path}: {error.strerror}.") from error


def external_tensors(model: Proto) -> Iterator[Proto]:
    tensors = list(model.graph.initializer)
    bodies = [*model.graph.node, *(node for f in model.functions for node in f.node)]
    for node in nodes.walk(bodies):
        tensors.extend(a.t for a in node.attribute if a.type == onnx.AttributeProto.TENSOR)
        tensors.extend(t for graph in nodes.subgraphs(node) for t in graph.initializer)
    return (tensor for tensor in tensors if tensor.data_location == onnx.TensorProto.EXTERNAL)


def external_files(model: Proto, folder: Path) -> set[Path]:
    entries = (entry for tensor in external_tensors(model) for entry in tensor.external_data)
    return {folder / entry.value for entry in entries if entry.key == "location"}


def locate(tensor: Proto, folder: Path | None) -> OnDisk:
    """The bytes of an external tensor."""
    place = {entry.key: entry.value for entry in tensor.external_data}
    location = place.get("location", "")
    if folder is None:
        raise Error(
            f"The external data {location!r} of this model is not loaded. "
            "Give the path of the .onnx file instead."
        )
    # By name alone: a download cache links each file of a folder to a blob elsewhere.
    if not location or os.path.isabs(location) or ".." in Path(location).parts:
        raise Error(
            f"The external data {location!r} lies outside the model's folder, {folder}. "
            "Save the model with its data beside it."
        )
    protected.note(path := folder / location)
    try:
        files.refuse_pointer(path)
        size, offset = path.stat().st_size, int(place.get("offset", 0))
        length = int(place.get("length", size - offset))
        if not 0 <= offset <= offset + length <= size:
            raise Error(f"The external data {str(path)!r} is truncated. Copy it again.")
        return OnDisk(path, range(offset, offset + length))
    except FileNotFoundError as error:
        raise Error(
            f"The external data {location!r} is missing from {folder}. Put it beside the model."
        ) from error
    except (OSError, ValueError) as error:
        raise Error(f"Cannot read the external data {location!r}: {first_line(error)}") from error


def embed(tensor: Proto, data: Array) -> None:
    """Move the bytes of an external tensor into it."""
    tensor.raw_data = data.tobytes()
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")


def from_bytes(tensor: Proto, data: Array) -> Array:
    """The array of a tensor whose bytes are kept elsewhere, without a copy where that can be."""
    dtype: np.dtype[Any] = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
    if data.size == math.prod(tensor.dims) * dtype.itemsize and data.size > 1:
        return np.asarray(data).view(dtype.newbyteorder("<")).reshape(tuple(tensor.dims))
    packed = onnx.TensorProto(data_type=tensor.data_type, dims=tensor.dims)
    embed(packed, data)
    return to_array(packed)


def to_array(tensor: Proto) -> Array:
    if not isinstance(tensor, onnx.SparseTensorProto):
        return np.asarray(onnx.numpy_helper.to_array(tensor))
    values, indices = to_array(tensor.values), to_array(tensor.indices)
    dense = np.zeros(tuple(tensor.dims), values.dtype)
    dense.flat[indices if indices.ndim == 1 else np.ravel_multi_index(indices.T, dense.shape)] = (
        values
    )
    return dense
