"""One export of a PyTorch model to ONNX, and the way between the values of the two."""

from __future__ import annotations

import contextlib
import logging
import shutil
import tempfile
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tensortap._backends.exported.export import exporting
from tensortap._backends.exported.program import Exported
from tensortap._backends.onnx_source.model import OnnxModel
from tensortap._backends.onnxruntime.options import Options
from tensortap._backends.onnxruntime.runtime import Runtime
from tensortap._backends.pytorch.model import TorchModel
from tensortap._backends.pytorch.run import named_outputs
from tensortap._core.errors import Error
from tensortap._core.records import Value
from tensortap._core.subject import Call

_REGISTRY_LOG = logging.getLogger("torch.onnx._internal.exporter._registration")


class Conversion:
    """`exported` is the very program that the exporter translated: another has other names."""

    def __init__(
        self, model: TorchModel, options: Options, call: Call | None = None, optimize: bool = True
    ) -> None:
        folder = Path(tempfile.mkdtemp(prefix="tensortap-"))
        self._remove_files = weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        with exporting(model, call, "cannot be exported to ONNX") as (module, scratch):
            program = _export(module, scratch, optimize)
            program.save(folder / "model.onnx", external_data=True)
        self.exported = Exported(model, program.exported_program)
        self.onnx = OnnxModel(folder / "model.onnx")
        returned = [name for name in self.exported.output_names if name]
        if len(returned) != len(self.onnx.output_names):
            raise Error("The exporter changed the number of outputs. Return only tensors.")
        self.output_pairs = list(zip(returned, self.onnx.output_names, strict=True))
        self.examples = {
            node.name: node.meta.get("val") for node in self.exported.program.graph.nodes
        }
        self.runtime = Runtime(self.onnx, self.feed(call), options)

    def feed(self, call: Call | None) -> dict[str, Value]:
        values = [_as_real(value) for value in self.exported.inputs(call).values()]
        return self.onnx.feed(Call(tuple(values)))

    def outputs(self, of_onnx: Mapping[str, Value]) -> Any:
        """The outputs of the ONNX model, in the structure that the PyTorch model returns."""
        values = {
            name: self._as_in_torch(name, of_onnx[other]) for name, other in self.output_pairs
        }
        return self.exported.outputs(values)

    def results(self, of_onnx: Mapping[str, Value]) -> dict[str, Value]:
        return named_outputs(self.outputs(of_onnx))

    def result_names(self) -> set[str]:
        stand_ins = {name: np.zeros(()) for name, _ in self.output_pairs}
        return set(named_outputs(self.exported.outputs(stand_ins)))

    def _as_in_torch(self, name: str, value: Value) -> Value:
        example = self.examples.get(name)
        if not isinstance(example, torch.Tensor):
            return value.item() if value.size == 1 else value
        if example.is_complex() and value.shape[-1:] == (2,):
            return np.ascontiguousarray(value).view(f"c{2 * value.itemsize}")[..., 0]
        return value

    def close(self) -> None:
        self.runtime.close()
        self._remove_files()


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
def _export(module: Any, call: Call, optimize: bool) -> Any:
    try:
        return torch.onnx.export(
            module,
            call.args,
            kwargs=dict(call.kwargs),
            dynamo=True,
            optimize=optimize,
            verbose=False,
        )
    except torch.onnx.OnnxExporterError as error:
        # Its own message is a page of general advice.
        cause: BaseException = error
        while isinstance(cause, torch.onnx.OnnxExporterError) and cause.__cause__:
            cause = cause.__cause__
        raise cause from cause.__cause__


def _as_real(value: Value) -> Value:
    """The exporter passes a complex number as a pair along a new last axis."""
    return np.stack([value.real, value.imag], -1) if np.iscomplexobj(value) else value
