"""Taking buffers out of the runtime's blocked layout as they leave a session, and back into it.

Right after its kernel, a buffer is still in the cache. And since it never leaves the session
itself, a convolution can add to it in place, as in a plain run.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from tensortap._compilers.onnxruntime.options import UNOPTIMIZED, Options
from tensortap._compilers.onnxruntime.sessions import Session
from tensortap._core.arrays import Array
from tensortap._models.onnx.nodes import Node, Proto

BLOCKED_DOMAIN = "com.microsoft.nchwc"


class Blocked:
    """A buffer in the blocked layout, and the nodes that unblock it, each block as an image."""

    def __init__(self, buffer: str) -> None:
        self.buffer = buffer
        self.unblocked = f"{buffer} (unblocked)"
        self._empty = f"{buffer} (without rows)"  # it tells the batch size and the channels
        self.outputs = (self.unblocked, self._empty)

    def leaving(self) -> list[Node]:
        size = _block_size()
        rows, sizes, images = (f"{self.buffer} ({part})" for part in ("rows", "sizes", "images"))
        return [
            _integers(rows, []),
            helper.make_node("Gather", [self.buffer, rows], [self._empty], axis=2),
            _integers(sizes, [-1, size, 0, 0]),
            helper.make_node("Reshape", [self.buffer, sizes], [images]),
            _reorder("ReorderOutput", images, self.unblocked, channels=size),
        ]

    def entering(self) -> Node:
        return _reorder("ReorderInput", self.unblocked, self.buffer)

    def reshaped(self, outputs: Mapping[str, Array]) -> Array:
        images = outputs[self.unblocked]
        return images.reshape(outputs[self._empty].shape[:2] + images.shape[2:])

    def declared(self, shapes: Mapping[str, Sequence[Any]]) -> Proto:
        """The buffer's type, given the shapes that a session has inferred for `outputs`."""
        shape = [*shapes[self._empty][:2], *shapes[self.unblocked][2:]]
        known = shape if len(shape) == 4 else None
        return helper.make_tensor_value_info(self.buffer, onnx.TensorProto.FLOAT, known)


def _integers(name: str, values: Sequence[int]) -> Node:
    tensor = onnx.numpy_helper.from_array(np.array(values, np.int64))
    return helper.make_node("Constant", [], [name], value=tensor)


def _reorder(op_type: str, source: str, target: str, **attributes: int) -> Node:
    return helper.make_node(op_type, [source], [target], domain=BLOCKED_DOMAIN, **attributes)


@functools.cache
def _block_size() -> int:
    """It depends on the processor. A few channels are padded to exactly one block."""
    given = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, None)
    node = _reorder("ReorderInput", "x", "y")
    graph = helper.make_graph([node], "block", [given], [onnx.ValueInfoProto(name="y")])
    opsets = [helper.make_opsetid(BLOCKED_DOMAIN, 1)]
    model = helper.make_model(graph, ir_version=7, opset_imports=opsets)
    session = Session(model, Options(optimization_level=UNOPTIMIZED))
    return int(session.run({"x": np.zeros((1, 4, 1, 1), np.float32)})[0].shape[1])
