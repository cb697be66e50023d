"""Compiling and running with OpenVINO, with errors in our words and tensors of any dtype."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import io
import itertools
import re
import struct
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import openvino

from tensortap._core.crashes import Crash, native
from tensortap._core.errors import Error, reworded
from tensortap._core.model import Feed
from tensortap._core.records import Stage, Value
from tensortap._models.onnx import saving, weights
from tensortap._models.onnx.closed import ClosedGraph
from tensortap._models.onnx.graph import OnnxGraph

VERSION = f"openvino {openvino.__version__.partition('-')[0]}"
# The places in the C++ source that an error has passed through.
_NOISE = re.compile(
    r"(?:Exception from|Check '.*' failed at) \S+:\d+:|FrontEnd API failed with \w+:"
)
_NOT_IN_NUMPY = {
    "bf16": onnx.TensorProto.BFLOAT16,
    "f8e4m3": onnx.TensorProto.FLOAT8E4M3FN,
    "f8e5m2": onnx.TensorProto.FLOAT8E5M2,
    "f8e8m0": onnx.TensorProto.FLOAT8E8M0,
    "f4e2m1": onnx.TensorProto.FLOAT4E2M1,
    "i4": onnx.TensorProto.INT4,
    "u4": onnx.TensorProto.UINT4,
}
_NO_SIGNAL_STACK = struct.pack("PiN", 0, 2, 0)  # a `stack_t` with SS_DISABLE


def _drop_signal_stack() -> None:
    """Each core sets its own, and can leave a freed one in force, on which any signal crashes.

    The one from before a run cannot be put back, since its core may have been collected.
    """
    if sys.platform == "linux":
        ctypes.CDLL(None).sigaltstack(_NO_SIGNAL_STACK, None)


native.clean_up = _drop_signal_stack
_shared_core = functools.cache(openvino.Core)


def core() -> Any:
    """A core keeps idle threads for its next model, which a fork would wait for in vain."""
    return openvino.Core() if native.rehearses else _shared_core()


def imported(graph: OnnxGraph) -> Any:
    """The `openvino.Model` that its importer makes of an ONNX model."""
    with (
        saving.loadable(graph.as_given) as given,
        _failing("OpenVINO cannot read the model", "conversion"),
    ):
        return core().read_model(
            given if isinstance(given, Path) else io.BytesIO(given.SerializeToString())
        )


class CompiledGraph:
    """A `CompiledModel` of `model`, which stands for `graph`. It also returns those in `added`."""

    def __init__(
        self,
        model: Any,
        graph: ClosedGraph,
        device: str,
        config: Mapping[str, Any],
        added: Sequence[str] = (),
    ) -> None:
        self._ports: dict[str, int | str] = {x: i for i, x in enumerate(graph.output_names)}
        self._ports.update((name, name) for name in added)
        self._values_of = {
            op.get_friendly_name(): [name for port in op.outputs() for name in port.get_names()]
            for op in model.get_ops()
        }
        with _failing("OpenVINO cannot compile the model"):
            model.add_outputs(list(added))
            self._compiled = core().compile_model(model, device, dict(config))
        self._graph = graph

    def kernels(self) -> Iterator[list[list[str]]]:
        """For each kernel, the values of each node of the model that it is known to cover."""
        for op in self._compiled.get_runtime_model().get_ops():
            notes = op.get_rt_info()
            if notes["layerType"].astype(str) != "Const":
                covered = notes["originalLayersNames"].astype(str).split(",")
                yield [self._values_of[name] for name in covered if self._values_of.get(name)]

    def values(self) -> set[str]:
        """The names of those that survive the import."""
        return {name for names in self._values_of.values() for name in names}

    def run(self, feed: Feed) -> dict[str, Value]:
        if overridden := sorted(feed.keys() & self._graph.with_defaults({})):
            raise Error(
                f"OpenVINO treats the default of the input {overridden[0]!r} as a constant. Leave "
                "it out of the inputs, or remove its initializer from the model."
            )
        with _failing("The model fails in OpenVINO"):
            request = self._compiled.create_infer_request()
            ports = self._compiled.inputs
            # The importer may give an input the name of a value that merely copies it.
            renamed = (x for x in feed if not any(x in port.get_names() for port in ports))
            for port in ports:
                name = next(itertools.chain(filter(port.get_names().__contains__, feed), renamed))
                request.set_tensor(port, to_tensor(feed[name], port.get_element_type()))
            request.infer()
            tensors = {
                x: request.get_tensor(self._compiled.output(at)) for x, at in self._ports.items()
            }
            return {name: to_numpy(tensor) for name, tensor in tensors.items()}


def reason_of(error: BaseException | None) -> str:
    return " ".join(_NOISE.sub("", str(error)).split())[:400]


def _failing(what: str, stage: Stage | None = None) -> contextlib.AbstractContextManager[None]:
    def describe(error: Exception) -> Crash:
        return Crash(f"{what}: {reason_of(error)}", reason_of(error), stage=stage)

    return reworded(describe)


def to_tensor(array: Value, element_type: Any) -> Any:
    if array.dtype == object:
        return openvino.Tensor(array.astype(str))
    tensor = openvino.Tensor(element_type, list(array.shape))
    if array.size and array.dtype.isbuiltin == 1 and array.dtype == tensor.data.dtype:
        tensor.data[...] = array
    elif array.size:
        packed = onnx.numpy_helper.from_array(array).raw_data
        tensor.data.reshape(-1).view(np.uint8)[:] = np.frombuffer(packed, np.uint8)
    return tensor


def view_of(tensor: Any) -> Value:
    """An array on the tensor's own memory, where NumPy can read that."""
    name = tensor.get_element_type().get_type_name()
    if name == "string":
        return np.array(tensor.str_data, object)
    if name not in _NOT_IN_NUMPY:
        return tensor.data
    declared = onnx.TensorProto(data_type=_NOT_IN_NUMPY[name], dims=list(tensor.shape))
    return weights.from_bytes(declared, tensor.data.reshape(-1).view(np.uint8))


def to_numpy(tensor: Any) -> Value:
    return np.array(view_of(tensor))


def dtype_of(port: Any) -> np.dtype[Any]:
    dtype: np.dtype[Any] = view_of(openvino.Tensor(port.get_element_type(), [2])).dtype
    return dtype
