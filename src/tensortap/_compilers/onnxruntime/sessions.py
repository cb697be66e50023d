"""Making and running sessions, with errors in our words and tensors of any dtype."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

from tensortap._compilers.onnxruntime.options import Options
from tensortap._core.crashes import Crash
from tensortap._core.errors import Error
from tensortap._core.records import Value
from tensortap._models.onnx import weights
from tensortap._models.onnx.nodes import Proto

VERSION = f"onnxruntime {onnxruntime.__version__}"
_OLDEST = {onnxruntime: (1, 23), onnx: (1, 19)}
_FATAL_ONLY = 4  # an error is raised as well as logged, and a warning is not the user's to act on
_NOT_IN_NUMPY = re.compile(r"bfloat16|float[468]e|int[24]\)")
# The status code, and the place in the C++ source with the signature of its function.
_NOISE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |" r"(?:/|[A-Z]:\\)\S+\.(?:cc|h):\d+ (?:[^()]*\(.*?\) )?"
)


class Session:
    """An `InferenceSession` for a file, or for a model whose external data lies in `folder`."""

    def __init__(
        self,
        model: Path | Proto,
        options: Options,
        settings: Any = None,
        folder: Path | None = None,
    ) -> None:
        settings = settings or options.for_session()
        settings.log_severity_level = _FATAL_ONLY
        # Idle threads that spin would starve the next session, or the reference.
        settings.add_session_config_entry("session.force_spinning_stop", "1")
        if options.providers != Options.providers:
            settings.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        if folder:
            key = "session.model_external_initializers_file_folder_path"
            settings.add_session_config_entry(key, str(folder))
        try:
            self.native = onnxruntime.InferenceSession(
                str(model) if isinstance(model, Path) else model.SerializeToString(),
                settings,
                list(options.without_engine_cache().providers),
                disabled_optimizers=list(options.disabled_optimizers),
                enable_fallback=False,
            )
        except Exception as error:
            raise _crash("ONNX Runtime cannot load the model", error) from error
        _require_providers(options, self.native.get_providers())
        self.output_types: dict[str, str] = {o.name: o.type for o in self.native.get_outputs()}
        self._names = [output.name for output in self.native.get_outputs()]
        self._numpy_will_do = not any(map(_NOT_IN_NUMPY.search, self.output_types.values()))
        declared = [*self.native.get_inputs(), *self.native.get_overridable_initializers()]
        self._packed_inputs = {i.name for i in declared if _NOT_IN_NUMPY.search(i.type)}

    @property
    def partitions(self) -> Sequence[Any]:
        """With providers of the user's choice. ONNX Runtime tells them from 1.24 on."""
        return list(getattr(self.native, "get_provider_graph_assignment_info", tuple)())

    def run(self, feed: Mapping[str, Value]) -> list[Value]:
        try:
            if not self._numpy_will_do:
                packed = {name: _to_runtime(value) for name, value in feed.items()}
                return [_to_numpy(v) for v in self.native.run_with_ort_values(self._names, packed)]
            if self._packed_inputs:
                feed = {
                    k: _to_runtime(v) if k in self._packed_inputs else v for k, v in feed.items()
                }
            outputs: list[Value] = self.native.run(self._names, feed)
        except Exception as error:
            raise _crash("The model fails in ONNX Runtime", error) from error
        return outputs


def require_supported() -> None:
    """Older releases cannot save every optimized graph, which would seem the model's fault."""
    for package, oldest in _OLDEST.items():
        if tuple(map(int, re.findall(r"\d+", package.__version__)[:2])) < oldest:
            raise Error(
                f"tensortap does not work with {package.__name__} {package.__version__}. "
                f"Install version {oldest[0]}.{oldest[1]} or newer."
            )


def _require_providers(options: Options, loaded: Sequence[str]) -> None:
    """The runtime goes on without a provider that fails to load, and only logs it."""
    for name in options.provider_names:
        if name not in loaded:
            raise Error(
                f"ONNX Runtime lists {name} but could not load it, and would run the model with "
                f"{loaded[0]} instead. Install the libraries that it needs, or leave it out of "
                "the providers."
            )


def parse_type(text: str) -> Proto:
    """A type as a session spells it, such as `seq(tensor(float))`."""
    kind, _, inner = text.removesuffix(")").partition("(")
    if kind == "seq":
        return onnx.helper.make_sequence_type_proto(parse_type(inner))
    if kind == "optional":
        return onnx.helper.make_optional_type_proto(parse_type(inner))
    if kind == "map":
        key, _, value = inner.partition(",")
        return onnx.helper.make_map_type_proto(_element_type(key), parse_type(value))
    return onnx.helper.make_tensor_type_proto(_element_type(inner), None)


def _element_type(name: str) -> int:
    return int(onnx.TensorProto.DataType.Value(name.upper()))


def _crash(what: str, error: Exception) -> Crash:
    cause = " ".join(_NOISE.sub("", str(error)).split())[:400]
    # Only a model that is loaded from a file has this preamble.
    return Crash(f"{what}: {cause}", re.sub(r"^Load model from .*? failed: ?", "", cause))


def _to_runtime(array: Value) -> Any:
    if array.dtype.isbuiltin == 1:
        return onnxruntime.OrtValue.ortvalue_from_numpy(array)
    tensor = onnx.numpy_helper.from_array(array)
    value = onnxruntime.OrtValue.ortvalue_from_shape_and_type(array.shape, tensor.data_type)
    if array.size:
        ctypes.memmove(value.data_ptr(), tensor.raw_data, value.tensor_size_in_bytes())
    return value


def _to_numpy(value: Any) -> Value:
    if not _NOT_IN_NUMPY.search(value.data_type()):
        return np.array(value.numpy())
    size = value.tensor_size_in_bytes()
    data = np.frombuffer(ctypes.string_at(value.data_ptr(), size) if size else b"", np.uint8)
    tensor = onnx.TensorProto(data_type=value.element_type(), dims=value.shape())
    return np.array(weights.from_bytes(tensor, data))
