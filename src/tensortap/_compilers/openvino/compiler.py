"""OpenVINO as a `Compiler`."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import openvino

from tensortap._compilers.openvino import runtime
from tensortap._compilers.openvino.ir.graph import IrGraph
from tensortap._compilers.openvino.ir.model import IrModel
from tensortap._core import arrays
from tensortap._core.dataflow import is_stored
from tensortap._core.errors import Error
from tensortap._core.experiments import Code, UntriedWorkaround
from tensortap._core.findings import Finding
from tensortap._core.graph import Operation
from tensortap._core.literals import shareable
from tensortap._core.model import Compiler, Executable, Feed, Model, Outputs
from tensortap._core.precision import ReducedPrecision, in_narrower_type
from tensortap._core.records import Value
from tensortap._core.subject import Call
from tensortap._core.text import listing
from tensortap._models.onnx.closed import ClosedExecutable
from tensortap._models.onnx.graph import OnnxGraph
from tensortap._models.onnx.model import OnnxModel

_PRECISION = "INFERENCE_PRECISION_HINT"
_TYPES = {"bf16": "bfloat16", "f16": "float16", "f32": "float32"}  # the coarsest first
# Settings that each turn one thing off, and what is wrong if that cures the model.
_CURES = {
    (_PRECISION, "f32"): "The fault lies in computing at the lower precision.",
    ("DYNAMIC_QUANTIZATION_GROUP_SIZE", "0"): (
        "OpenVINO quantizes the activations of products with compressed weights to 8 bits."
    ),
    ("LP_TRANSFORMS_MODE", "NO"): (
        "The fault lies in its 8-bit kernels, whose products can saturate on x86 without VNNI."
    ),
    ("SNIPPETS_MODE", "DISABLE"): "The fault lies in a kernel that it generates (Snippets).",
}


@dataclasses.dataclass(frozen=True)
class OpenVinoCompiler(Compiler):
    """The runtime, with a device and its properties."""

    device: str = "CPU"
    config: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    name = "OpenVINO"

    @staticmethod
    def of(options: Mapping[str, Any]) -> OpenVinoCompiler:
        if unknown := sorted(options.keys() - {"device", "config"}):
            raise Error(f"{unknown[0]!r} is not an option of openvino. Choose: device, config.")
        device, config = options.get("device", "CPU"), options.get("config") or {}
        if not isinstance(config, Mapping):
            raise Error(
                f"config must be a mapping, such as {{{_PRECISION!r}: 'f32'}}, not {config!r}."
            )
        compiler = OpenVinoCompiler(str(device), {str(k): _text(x) for k, x in config.items()})
        compiler.number_type  # noqa: B018 (a bad device or property is not a crash of the model)
        return compiler

    @functools.cached_property
    def number_type(self) -> str:
        """That in which it computes float32, which depends on the processor by default."""
        parameter = openvino.opset13.parameter([1], openvino.Type.f32)
        empty = openvino.Model([openvino.opset13.relu(parameter)], [parameter])
        try:
            compiled = runtime.core().compile_model(empty, self.device, dict(self.config))
        except RuntimeError as error:
            raise Error(
                f"OpenVINO does not accept the device {self.device!r} with this config: "
                f"{str(error).strip().splitlines()[-1].rstrip('.')}. "
                f"The devices here are: {listing(runtime.core().available_devices)}."
            ) from error
        with contextlib.suppress(RuntimeError):  # AUTO and its like leave it to another device
            return _TYPES.get(_text(compiled.get_property(_PRECISION)), "float32")
        devices = [x.strip("()") for x in compiled.get_property("EXECUTION_DEVICES")]
        with contextlib.suppress(RuntimeError):  # AUTO starts on the CPU, and moves on to these
            listed = compiled.get_property("MULTI_DEVICE_PRIORITIES").split(",")
            devices += [x.partition("(")[0] for x in listed if x and x[0] != "-"]
        return min(map(self._number_type_on, devices), key=[*_TYPES.values()].index)

    def _number_type_on(self, device: str) -> str:
        known = runtime.core().get_property(device, "SUPPORTED_PROPERTIES")
        config = {key: x for key, x in self.config.items() if key in known}
        return OpenVinoCompiler(device, config).number_type

    def precision(self, op: Operation, inputs: Sequence[Value]) -> ReducedPrecision | None:
        given = {arrays.dtype_name(x) for x in inputs if arrays.is_inexact(x)}
        # It has no kernels for float64, and may compute a half type in the other one.
        if given - {self.number_type} and (self.number_type != "float32" or "float64" in given):
            setting = f"The property {_PRECISION} of OpenVINO"
            return in_narrower_type(setting, self.number_type)
        return None

    def compile(self, model: Model, feed: Feed) -> Executable:
        assert isinstance(model, OnnxModel | IrModel)
        return _Executable(self, model)

    def own_model(self, model: object, call: Call) -> Model:
        return IrModel(model, call)


def _text(value: Any) -> str:
    """A property as a script can spell it."""
    if isinstance(value, bool):
        return "YES" if value else "NO"
    if isinstance(value, openvino.Type):
        return str(value.get_type_name())
    if isinstance(value, openvino.properties.streams.Num):
        return {-1: "AUTO"}.get(value.to_integer(), str(value.to_integer()))
    return str(value if isinstance(value, os.PathLike) else getattr(value, "name", value))


class _Executable(ClosedExecutable):
    compiler: OpenVinoCompiler

    def __init__(self, compiler: OpenVinoCompiler, model: OnnxModel | IrModel) -> None:
        self.compiler, self.model = compiler, model

    @property
    def graph(self) -> OnnxGraph | IrGraph:
        return self.model.graph

    def _compile(self, added: Sequence[str] = ()) -> runtime.CompiledGraph:
        graph, compiler = self.graph, self.compiler
        model = graph.model.clone() if isinstance(graph, IrGraph) else runtime.imported(graph)
        return runtime.CompiledGraph(model, graph, compiler.device, compiler.config, added)

    @functools.cached_property
    def _plain(self) -> runtime.CompiledGraph:
        return self._compile()

    def plain(self, feed: Feed) -> Outputs:
        return self._plain.run(feed)

    def with_outputs(self, added: Sequence[str]) -> Callable[[Feed], Outputs]:
        return self._compile(added).run

    def steps(self) -> Sequence[Sequence[str]]:
        """The values at which the real kernels end. To add others would undo their fusion."""
        graph = self.graph
        made = (name for op in graph.source.operations if not is_stored(op) for name in op.outputs)
        position = {name: at for at, name in enumerate(made)}
        drawn = self.model.draws.wanted if isinstance(self.model, OnnxModel) else set()
        shown = {*graph.output_names, *drawn & self._plain.values()}
        for nodes in self._plain.kernels():
            own = ([name for name in names if name in position] for names in nodes)
            shown.update(max(own, key=lambda names: [position[x] for x in names], default=()))
        steps = ([name for name in op.outputs if name in shown] for op in graph.source.operations)
        return list(filter(None, steps))

    def workarounds(self, faults: Sequence[Finding]) -> Iterator[UntriedWorkaround]:
        for (key, value), cause in _CURES.items():
            config = {**self.compiler.config, key: value}
            other = dataclasses.replace(self.compiler, config=config)
            yield other.as_workaround("pass", f"config={config!r}", self.model, cause)

    def code(self) -> tuple[Code, Code]:
        arguments = f"{self.compiler.device!r}, {shareable(self.compiler.config)!r}"
        is_onnx = isinstance(self.model, OnnxModel)
        source = "io.BytesIO(model.SerializeToString())" if is_onnx else "model"
        compiling = [
            "core = openvino.Core()",
            f"imported = core.read_model({source})",
            f"executable = core.compile_model(imported, {arguments})",
        ]
        return (
            Code(compiling, [*["import io"] * is_onnx, "import openvino"], [runtime.VERSION]),
            Code(["outputs = list(executable(feed).to_tuple())"]),
        )
