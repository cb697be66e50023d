"""One export of a PyTorch model to ONNX, and the way between the values of the two."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from tensortap._convert.export_stages import audit_conversion
from tensortap._core.errors import Error
from tensortap._core.findings import Audit
from tensortap._core.model import Outputs
from tensortap._core.records import Value
from tensortap._core.subject import Call
from tensortap._core.temporary import Folder
from tensortap._models.exported.export import exporting, shapes_for
from tensortap._models.exported.program import Exported
from tensortap._models.onnx.model import OnnxModel
from tensortap._models.pytorch.model import TorchModel

_REGISTRY_LOG = logging.getLogger("torch.onnx._internal.exporter._registration")


class OnnxExport:
    """An ONNX model in a temporary folder, and the very program that it was translated from."""

    def __init__(self, model: TorchModel, options: Mapping[str, Any]) -> None:
        self.options = options  # keywords of `torch.onnx.export`
        self._temporary = Folder()
        folder, self.close = self._temporary.path, self._temporary.close
        with exporting(model, "cannot be exported to ONNX") as (module, scratch):
            program = _export(module, scratch, options)
            program.save(folder / "model.onnx", external_data=True)
        _require_opset(program.model.opset_imports[""], options.get("opset_version"))
        self.exported = Exported(model, program.exported_program)
        self.onnx = OnnxModel(folder / "model.onnx", self.onnx_call(model.call))
        returned = [name for name in self.exported.output_names if name]
        if len(returned) != len(self.onnx.graph.output_names):
            raise Error("The exporter changed the number of outputs. Return only tensors.")
        self._output_pairs = list(zip(returned, self.onnx.graph.output_names, strict=True))
        self._examples = {n.name: n.meta.get("val") for n in self.exported.program.graph.nodes}

    def turn_to(self, model: TorchModel) -> None:
        self.exported.turn_to(model)
        self.onnx.turn_to(self.onnx_call(model.call))

    def onnx_call(self, call: Call) -> Call:
        return Call(tuple(_as_real(value) for value in self.exported.inputs(call).values()))

    def returned(self, outputs: Outputs) -> object:
        """The outputs of the ONNX model, in the structure that the PyTorch model returns."""
        pairs = self._output_pairs
        return self.exported.outputs({x: self._as_in_torch(x, outputs[y]) for x, y in pairs})

    def _as_in_torch(self, name: str, value: Value) -> Value:
        example = self._examples.get(name)
        if not isinstance(example, torch.Tensor):
            return value.item() if value.size == 1 else value
        if example.is_complex() and value.shape[-1:] == (2,):
            return np.ascontiguousarray(value).view(f"c{2 * value.itemsize}")[..., 0]
        return value

    def audit(self) -> Audit:
        """Evaluate the ONNX model by the specification. Its values are named after the FX nodes."""
        graph = self.onnx.graph
        same = {name: name for name in graph.source.producers}
        same.update((other, name) for name, other in self._output_pairs)
        counterparts: dict[str, str] = {}
        for other in graph.source.producers:
            example = self._examples.get(name := same[other])
            is_real = isinstance(example, torch.Tensor) and not example.is_complex()
            if is_real and name in self.exported.source.producers:
                counterparts.setdefault(name, other)
        values = graph.stream(counterparts.values(), graph.with_defaults(self.onnx.feed))
        return audit_conversion(self.exported, counterparts, (value for _, value in values))


@contextlib.contextmanager
def quiet_exporter() -> Iterator[None]:
    """Each export would warn that it skips the operators of torchvision."""

    def is_about_the_model(record: logging.LogRecord) -> bool:
        return "torchvision is not installed" not in record.getMessage()

    _REGISTRY_LOG.addFilter(is_about_the_model)
    try:
        yield
    finally:
        _REGISTRY_LOG.removeFilter(is_about_the_model)


@quiet_exporter()
def _export(module: Any, call: Call, options: Mapping[str, Any]) -> Any:
    keywords = dict(options)
    if keywords.get("dynamic_shapes") is True:
        keywords["dynamic_shapes"] = shapes_for(True, module, call)
    try:
        return torch.onnx.export(
            module,
            call.args,
            kwargs=dict(call.kwargs),
            dynamo=True,
            verbose=False,
            **keywords,
        )
    except torch.onnx.OnnxExporterError as error:
        # Its own message is a page of general advice.
        cause: BaseException = error
        while isinstance(cause, torch.onnx.OnnxExporterError) and cause.__cause__:
            cause = cause.__cause__
        raise cause from cause.__cause__


def _require_opset(version: int, wanted: int | None) -> None:
    """The exporter only logs that it could not convert the model."""
    if wanted not in (None, version):
        raise Error(
            f"torch.onnx.export cannot convert this model to opset {wanted}, and leaves it at "
            f"{version}. Give that opset_version, or a later one."
        )


def _as_real(value: Value) -> Value:
    """The exporter passes a complex number as a pair along a new last axis."""
    return np.stack([value.real, value.imag], -1) if np.iscomplexobj(value) else value
