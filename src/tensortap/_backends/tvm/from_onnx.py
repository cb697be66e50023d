"""An ONNX model as the source, through TVM's ONNX importer."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tvm.relax.frontend.onnx import onnx_frontend

from tensortap._backends.onnx_source import fragments
from tensortap._backends.onnx_source.inputs import input_specs
from tensortap._backends.onnx_source.model import REFERENCE_NAME, OnnxModel, results_of
from tensortap._backends.tvm import onnx_remedies, support, tensors
from tensortap._backends.tvm.compiler import Compiler
from tensortap._backends.tvm.frontend import Conversion, Frontend, importing, refs_of
from tensortap._backends.tvm.plan import Origins
from tensortap._backends.tvm.trace import Trace, leaf_types
from tensortap._core import arrays
from tensortap._core.errors import Error
from tensortap._core.findings import Finding
from tensortap._core.graph import Operation
from tensortap._core.records import Value
from tensortap._core.results import Results
from tensortap._core.subject import Call, Fragments

_IMPORTS = ("import tvm", "from tvm import relax", "from tvm.relax.frontend.onnx import from_onnx")
_RUNNING = (
    'result = vm["main"](*[tvm.runtime.tensor(x, device) for x in feed.values()])',
    "results = result if len(expected) > 1 else [result]",
    'outputs = [x.numpy() if hasattr(x, "numpy") else np.array(x) for x in results]',
)


class OnnxFrontend(Frontend):
    reference_name = REFERENCE_NAME

    def __init__(self, model: Any, call: Call) -> None:
        self._model = OnnxModel(model)
        self._feed = self._checked(self._model.feed(call))
        self._fixes_shapes = False

    def _checked(self, feed: Mapping[str, Value]) -> Mapping[str, Value]:
        defaults = {tensor.name for tensor in self._model.proto.graph.initializer}
        for name, value in feed.items():
            if name in defaults:
                raise Error(f"TVM takes the default of {name!r} for a constant. Leave it out.")
            if not arrays.is_array(value):
                raise Error(f"TVM takes only tensors as inputs, and {name!r} is none.")
        return feed

    @property
    def notes(self) -> Sequence[str]:
        fixed = (
            f"{support.VERSION} cannot compile this model with open dimensions, so it was imported "
            "for the shapes of the inputs (shape_dict)."
        )
        return [*self._model.notes, *([fixed] if self._fixes_shapes else [])]

    def convert(self, call: Call | None) -> Conversion:
        feed = self._feed if call is None else self._checked(self._model.feed(call))
        return _OnnxConversion(self, feed if self._fixes_shapes else None)

    def fall_back(self) -> bool:
        shapes = [spec.shape for spec in input_specs(self._model.proto)]
        is_open = any(s is None or not all(isinstance(size, int) for size in s) for s in shapes)
        was_fixed, self._fixes_shapes = self._fixes_shapes, is_open
        return is_open and not was_fixed

    def reference(self, precise: bool) -> Results:
        return results_of(self._model.reference(self._feed, precise))

    def fragments(self, finding: Finding, compiler: Compiler, code: Sequence[str]) -> Fragments:
        def run(model: Any, feed: Mapping[str, Value]) -> Sequence[Value]:
            with importing():
                module = onnx_frontend.from_onnx(model)
            return [
                tensors.as_result(x) for x in tensors.leaves(compiler.run(module, feed.values()))
            ]

        lines = ["mod = from_onnx(model)", *code, *_RUNNING]
        how = fragments.Compiler(run, _IMPORTS, lines, support.VERSION, stays_half=True)
        return fragments.OnnxFragments(self._model, self._feed, finding.suspects, how)

    def other_imports(self, faulty: Sequence[Operation]) -> Iterator[str]:
        return onnx_remedies.texts(self._model, self._feed, faulty, _shapes(self._feed))

    def pasted_into(self) -> dict[str, Any]:
        return {"model": self._model.standalone()}


class _OnnxConversion(Conversion):
    def __init__(self, frontend: OnnxFrontend, fixed_for: Mapping[str, Value] | None) -> None:
        self._frontend = frontend
        self._model = model = frontend._model
        self._shapes = None if fixed_for is None else _shapes(fixed_for)
        support.require(onnx_frontend, "ONNXGraphImporter.from_onnx", "_get_convert_map")
        importer = onnx_frontend.ONNXGraphImporter(self._shapes, "float32")
        support.require(importer, "_nodes", "_input_names")
        graph = model.standalone().graph
        with importing(functools.partial(self._stuck_at, importer)):
            self.module = importer.from_onnx(graph, onnx_remedies.opset_of(model))
        self.output_names = _flattened(model.output_names, self.module[self.entry].ret_ty)
        self._expressions = {name: importer._nodes.get(name) for name in model.producers}
        self._input_names = list(importer._input_names)

    def _stuck_at(self, importer: Any) -> Operation | None:
        model, known = self._model, onnx_frontend._get_convert_map()
        nodes = [op for op in model.source.operations if op.outputs[0] in model.producers]
        unknown = [op for op in nodes if op.kind not in known and op.kind != "If"]
        left = [op for op in nodes if op.outputs[0] not in importer._nodes]
        return next(iter([*unknown, *left]), None)

    def arguments(self, call: Call | None) -> list[Value] | None:
        frontend = self._frontend
        feed = frontend._feed if call is None else frontend._checked(self._model.feed(call))
        if self._shapes not in (None, _shapes(feed)):
            return None
        return [feed[name] for name in self._input_names]

    def named(self, arguments: Sequence[Value]) -> Mapping[str, Value]:
        return self._model.with_defaults(dict(zip(self._input_names, arguments, strict=True)))

    def origins(self, trace: Trace) -> Origins:
        return Origins(self._model.source, refs_of(self._expressions, trace), self.output_names)

    def outputs(self, returned: Value) -> Any:
        return list(_by_output(self._model, returned).values())

    def results(self, returned: Value) -> Results:
        return results_of(_by_output(self._model, returned))


def _flattened(names: Sequence[str], returned: Any) -> list[str | None]:
    """A name for each item of the result. The items of a sequence have none."""
    kinds = zip(names, returned.fields if len(names) > 1 else [returned], strict=True)
    return [name if leaf is kind else None for name, kind in kinds for leaf in leaf_types(kind)]


def _by_output(model: OnnxModel, returned: Value) -> dict[str, Value]:
    def present(value: Value) -> Value:
        return [present(x) for x in value] if type(value) is tuple else tensors.as_result(value)

    items = [returned] if len(model.output_names) == 1 else returned
    return dict(zip(model.output_names, map(present, items), strict=True))


def _shapes(feed: Mapping[str, Value]) -> dict[str, list[int]]:
    return {name: list(value.shape) for name, value in feed.items()}
