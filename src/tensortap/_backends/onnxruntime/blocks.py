"""Undoing the runtime's blocked layout, which its own kernel does faster than NumPy."""

from __future__ import annotations

import functools

import numpy as np
import onnx
from onnx import helper

from tensortap._backends.onnxruntime.options import UNOPTIMIZED, Options
from tensortap._backends.onnxruntime.sessions import Session
from tensortap._core.arrays import Array

BLOCKED_DOMAIN = "com.microsoft.nchwc"


class Unblocker:
    """Holds threads and memory from its first use on."""

    def __call__(self, array: Array) -> Array:
        size = _block_size()
        blocks = array.reshape(len(array) * array.shape[1] // size, size, *array.shape[2:])
        (plain,) = self._session.run({"x": blocks})
        return np.asarray(plain).reshape(array.shape)

    @functools.cached_property
    def _session(self) -> Session:
        return _reordering("ReorderOutput", channels=_block_size())


@functools.cache
def _block_size() -> int:
    """It depends on the processor. A few channels are padded to exactly one block."""
    few = np.zeros((1, 4, 1, 1), np.float32)
    return int(_reordering("ReorderInput").run({"x": few})[0].shape[1])


def _reordering(op_type: str, **attributes: int) -> Session:
    graph = helper.make_graph(
        [helper.make_node(op_type, ["x"], ["y"], domain=BLOCKED_DOMAIN, **attributes)],
        op_type,
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, None)],
        [onnx.ValueInfoProto(name="y")],
    )
    opsets = [helper.make_opsetid(BLOCKED_DOMAIN, 1)]
    model = helper.make_model(graph, ir_version=7, opset_imports=opsets)
    return Session(model, Options(optimization_level=UNOPTIMIZED))
