"""Writing an ONNX model of any size."""

from __future__ import annotations

import contextlib
import copy
import math
from collections.abc import Iterator
from pathlib import Path

import onnx

from tensortap._core import files, protected, temporary
from tensortap._models.onnx.nodes import Proto

MOST_INLINE_BYTES = 2**31 - 2**27  # protobuf stops at 2 GB, and the nodes need room too


def weight_bytes(model: Proto) -> int:
    width = onnx.helper.tensor_dtype_to_np_dtype
    return sum(math.prod(t.dims) * width(t.data_type).itemsize for t in model.graph.initializer)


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
    onnx.save(spare, path, save_as_external_data=True, location=data.name)
