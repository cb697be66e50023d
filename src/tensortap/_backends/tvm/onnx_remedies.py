"""Other ways to import one node of an ONNX model, as code that makes `mod` out of `model`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import onnx

from tensortap._backends.onnx_source.model import OnnxModel
from tensortap._core import arrays
from tensortap._core.graph import Operation
from tensortap._core.records import Value

_MOST_SUSPECTS = 3

_INLINED = """\
import onnx.inliner
from tvm.relax.frontend.onnx import from_onnx

# Replace the operator by its definition in the ONNX specification.
chosen = [("", {kind!r})]
model = onnx.inliner.inline_selected_functions(model, chosen, inline_schema_functions=True)
mod = from_onnx(model, {shapes!r})"""

_LEFT_TO_ONNX = """\
import onnx.reference
import tvm
from tvm.relax.frontend.onnx.onnx_frontend import ONNXGraphImporter

class Importer(ONNXGraphImporter):
    # Leaves one node to ONNX's reference implementation, which the VM calls in this process.
    def _construct_nodes(self, graph):
        for node in graph.node:
            if {output!r} not in node.output:
                super()._construct_nodes(onnx.GraphProto(node=[node]))
                continue
            reference = onnx.reference.ReferenceEvaluator(node, opsets={{"": self.opset}})
            inputs, outputs = [x for x in node.input if x], [x for x in node.output if x]
            @tvm.register_global_func({symbol!r}, override=True)
            def run(*tensors):
                results = reference.run(outputs, {{k: x.numpy() for k, x in zip(inputs, tensors)}})
                for tensor, result in zip(tensors[len(inputs):], results):
                    tensor.copyfrom(result)
            types = [tvm.relax.TensorType(*kind) for kind in {types!r}]
            call = tvm.relax.call_dps_packed({symbol!r}, [self._nodes[x] for x in inputs], types)
            result = self.bb.emit(call)
            for i, name in enumerate(outputs):
                self._nodes[name] = self.bb.emit(result[i]) if len(outputs) > 1 else result

mod = Importer({shapes!r}, "float32").from_onnx(model.graph, {opset})"""


def texts(
    model: OnnxModel,
    feed: Mapping[str, Value],
    suspects: Sequence[Operation],
    shapes: Mapping[str, list[int]],
) -> Iterator[str]:
    opset = opset_of(model)
    nodes = [op for op in suspects if op.outputs[0] in model.producers][:_MOST_SUSPECTS]
    for op in nodes:
        if _has_definition(op.kind, opset):
            yield _INLINED.format(kind=op.kind, shapes=shapes)
    for op in nodes:
        values = model.compute(op.outputs, model.with_defaults(feed)).values()
        if all(map(arrays.is_array, values)):
            yield _LEFT_TO_ONNX.format(
                output=op.outputs[0],
                symbol=f"onnx_reference.{op.outputs[0]}",
                types=[(list(value.shape), value.dtype.name) for value in values],
                shapes=shapes,
                opset=opset,
            )


def opset_of(model: OnnxModel) -> int:
    versions = (x.version for x in model.proto.opset_import if x.domain in ("", "ai.onnx"))
    return int(next(versions, 1))


def _has_definition(kind: str, opset: int) -> bool:
    if not onnx.defs.has(kind, opset):
        return False
    schema = onnx.defs.get_schema(kind, opset)
    return bool(schema.has_function or schema.has_context_dependent_function)
