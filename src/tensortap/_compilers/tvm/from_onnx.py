"""An ONNX model as the source, through TVM's ONNX importer."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tvm.relax.frontend.onnx import onnx_frontend

from tensortap._compilers.tvm import onnx_workarounds, support, tensors
from tensortap._compilers.tvm.imported import Imported, importing, refs_of
from tensortap._compilers.tvm.plan import Origins
from tensortap._compilers.tvm.trace import Trace, leaf_types
from tensortap._core import arrays
from tensortap._core.errors import Error
from tensortap._core.experiments import Code
from tensortap._core.graph import Operation
from tensortap._core.model import Feed, Model, Outputs
from tensortap._core.records import Value
from tensortap._models.onnx.inputs import input_specs
from tensortap._models.onnx.model import OnnxModel

_FIXED = (
    f"{support.VERSION} cannot compile this model with open dimensions, so it was imported for "
    "the shapes of the inputs (shape_dict)."
)


def imports(model: Model, feed: Feed) -> list[Imported]:
    """With its open dimensions, and failing that, for the shapes of the feed."""
    assert isinstance(model, OnnxModel)
    _require_tensors(model, feed)
    shapes = [spec.shape for spec in input_specs(model.graph.proto)]
    is_open = any(s is None or not all(isinstance(size, int) for size in s) for s in shapes)
    return [_ImportedGraph(model, x) for x in [None, *[_shapes(feed)] * is_open]]


def _require_tensors(model: OnnxModel, feed: Feed) -> None:
    defaults = {tensor.name for tensor in model.graph.proto.graph.initializer}
    for name, value in feed.items():
        if name in defaults:
            raise Error(f"TVM treats the default of {name!r} as a constant. Leave it out.")
        if not arrays.is_array(value):
            raise Error(f"TVM takes only tensors as inputs, and {name!r} is not one.")


class _ImportedGraph(Imported):
    importing = Code(["mod = from_onnx(model)"], ["from tvm.relax.frontend.onnx import from_onnx"])
    running = Code(
        [
            'result = vm["main"](*[tvm.runtime.tensor(x, device) for x in feed.values()])',
            "results = result if len(model.graph.output) > 1 else [result]",
            'outputs = [x.numpy() if hasattr(x, "numpy") else np.array(x) for x in results]',
        ],
        ["import numpy as np"],
    )

    def __init__(self, given: OnnxModel, shapes: Mapping[str, list[int]] | None) -> None:
        self._given, self._shapes = given, shapes
        self._model = given.graph
        self.notes = () if shapes is None else (_FIXED,)
        self._input_names = list(given.feed)

    def load(self) -> None:
        model = self._model
        support.require(onnx_frontend, "ONNXGraphImporter.from_onnx", "_get_convert_map")
        importer = onnx_frontend.ONNXGraphImporter(self._shapes, "float32")
        support.require(importer, "_nodes", "_input_names")
        graph = model.standalone().graph
        with importing(functools.partial(self._stuck_at, importer)):
            self.module = importer.from_onnx(graph, onnx_workarounds.opset_of(model))
        self.output_names = _flattened(model.output_names, self.module[self.entry].ret_ty)
        self._expressions = {name: importer._nodes.get(name) for name in model.producers}
        self._input_names = list(importer._input_names)

    def _stuck_at(self, importer: Any) -> Operation | None:
        model, known = self._model, onnx_frontend._get_convert_map()
        nodes = [op for op in model.source.operations if op.outputs[0] in model.producers]
        unknown = [op for op in nodes if op.kind not in known and op.kind != "If"]
        left = [op for op in nodes if op.outputs[0] not in importer._nodes]
        return next(iter([*unknown, *left]), None)

    def fits(self, feed: Feed) -> bool:
        _require_tensors(self._given, feed)
        return self._shapes in (None, _shapes(feed))

    def arguments(self, feed: Feed) -> list[Value]:
        return [feed[name] for name in self._input_names]

    def named(self, arguments: Sequence[Value]) -> Mapping[str, Value]:
        return self._model.with_defaults(dict(zip(self._input_names, arguments, strict=True)))

    def origins(self, trace: Trace) -> Origins:
        return Origins(self._model.source, refs_of(self._expressions, trace), self.output_names)

    def outputs(self, returned: Value) -> Outputs:
        def present(value: Value) -> Value:
            return [present(x) for x in value] if type(value) is tuple else tensors.as_result(value)

        names = self._model.output_names
        return dict(
            zip(names, map(present, [returned] if len(names) == 1 else returned), strict=True)
        )

    def other_imports(self, faulty: Sequence[Operation]) -> Iterator[str]:
        feed = self._given.feed
        return onnx_workarounds.texts(self._model, feed, faulty, _shapes(feed))

    def pasted_into(self) -> dict[str, Any]:
        return {"model": self._model.standalone()}


def _flattened(names: Sequence[str], returned: Any) -> list[str | None]:
    """A name for each item of the result. The items of a sequence have none."""
    kinds = zip(names, returned.fields if len(names) > 1 else [returned], strict=True)
    return [name if leaf is kind else None for name, kind in kinds for leaf in leaf_types(kind)]


def _shapes(feed: Mapping[str, Value]) -> dict[str, list[int]]:
    return {name: list(value.shape) for name, value in feed.items()}
