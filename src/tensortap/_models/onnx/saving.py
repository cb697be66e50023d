"""Writing an ONNX model of any size."""

from __future__ import annotations

import contextlib
import copy
import math
from collections.abc import Iterator
from pathlib import Path

import onnx
from onnx import external_data_helper

from tensortap._core import files, protected, temporary
from tensortap._models.onnx.nodes import Proto

MOST_INLINE_BYTES = 2**31 - 2**27  # protobuf stops at 2 GB, and the nodes need room too
_LEAST_EXTERNAL_BYTES = 1024  # shape inference must be able to read the smaller ones


def weight_bytes(model: Proto) -> int:
    width = onnx.helper.tensor_dtype_to_np_dtype
    tensors = external_data_helper._get_all_tensors(model)
    return sum(math.prod(t.dims) * width(t.data_type).itemsize for t in tensors)


@contextlib.contextmanager
def loadable(model: Path | Proto) -> Iterator[Path | Proto]:
    """The model itself, or a file of it where it is too large to be passed as bytes."""
    if isinstance(model, Path) or weight_bytes(model) < MOST_INLINE_BYTES:
        yield model
        return
    with temporary.Folder() as folder:
        save(model, path := Path(folder, "model.onnx"))
        yield path


def save(model: Proto, path: Path) -> None:
    """The weights of a large model go into a file beside it."""
    if weight_bytes(model) < MOST_INLINE_BYTES:
        files.write(path, model.SerializeToString())
        return
    data = path.with_name(f"{path.name}.data")
    protected.refuse(path)
    files.require_room_for_data(data, path, path.is_file)
    files.write(data, b"")  # onnx would add to what is there
    spare = copy.deepcopy(model)  # saving strips it
    # Asked to do this itself, onnx would refuse a name that exists in the current folder.
    for tensor in external_data_helper._get_all_tensors(spare):
        if len(tensor.raw_data) >= _LEAST_EXTERNAL_BYTES:
            external_data_helper.set_external_data(tensor, data.name)
    onnx.save(spare, path)
