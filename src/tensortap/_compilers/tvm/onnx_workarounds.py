"""Other ways to import some nodes of an ONNX model, as code that makes `mod` out of `model`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import onnx

from tensortap._core import arrays
from tensortap._core.graph import Operation
from tensortap._core.records import Value
from tensortap._models.onnx.graph import OnnxGraph

_INLINED = """\
import onnx.inliner
from tvm.relax.frontend.onnx import from_onnx

# Replace the operator by its definition in the ONNX specification.
chosen = {chosen!r}
for weight in model.graph.initializer:  # the inliner needs every type
    typed = onnx.helper.make_tensor_value_info(weight.name, weight.data_type, weight.dims)
    model.graph.value_info.append(typed)
model = onnx.shape_inference.infer_shapes(model)
model = onnx.inliner.inline_selected_functions(model, chosen, inline_schema_functions=True)
mod = from_onnx(model, {shapes!r})"""

_LEFT_OUT = """\
import numpy, onnx, {package}, tvm
from tvm.relax.frontend.onnx.onnx_frontend import ONNXGraphImporter

# The VM calls {package}, in this process, for the nodes with these first outputs.
left_out = {types!r}

class Importer(ONNXGraphImporter):
    def _construct_nodes(self, graph):
        for node in graph.node:
            if node.output[0] in left_out:
                self.leave_out(node, f"left_out.{{node.output[0]}}")
            else:
                super()._construct_nodes(onnx.GraphProto(node=[node]))

    def leave_out(self, node, symbol):
        part = onnx.ModelProto(ir_version=model.ir_version, opset_import=model.opset_import)
        part.graph.node.append(node)
        outputs, operands = [name for name in node.output if name], {{}}
        part.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
        for name in dict.fromkeys(filter(None, node.input)):
            x = self._nodes[name]
            if isinstance(x.ty, tvm.relax.ShapeType):
                x = self.bb.emit(tvm.relax.op.shape_to_tensor(x))
            operands[name] = x
            dtype = onnx.helper.np_dtype_to_tensor_dtype(numpy.dtype(str(x.ty.dtype)))
            part.graph.input.append(onnx.helper.make_tensor_value_info(name, dtype, None))
        runner = {runner}
        @tvm.register_global_func(symbol, override=True)
        def run(*tensors):
            results = runner.run(outputs, {{k: x.numpy() for k, x in zip(operands, tensors)}})
            for tensor, result in zip(tensors[len(operands):], results):
                tensor.copyfrom(result)
        types = [tvm.relax.TensorType(*kind) for kind in left_out[node.output[0]]]
        result = self.bb.emit(tvm.relax.call_dps_packed(symbol, list(operands.values()), types))
        for i, name in enumerate(outputs):
            self._nodes[name] = self.bb.emit(result[i]) if len(outputs) > 1 else result

mod = Importer({shapes!r}, "float32").from_onnx(model.graph, {opset})"""

# The first needs nothing more installed, but it has faults of its own.
_RUNNERS = {
    "onnx.reference": "onnx.reference.ReferenceEvaluator(part)",
    "onnxruntime": "onnxruntime.InferenceSession(part.SerializeToString())",
}


def texts(
    model: OnnxGraph,
    feed: Mapping[str, Value],
    faulty: Sequence[Operation],
    shapes: Mapping[str, list[int]],
) -> Iterator[str]:
    """First the one that leaves a module which runs without Python."""
    opset = opset_of(model)
    nodes = [op for op in faulty if op.outputs[0] in model.producers]
    kinds = dict.fromkeys(op.kind for op in nodes)
    if nodes and all(_has_definition(kind, opset) for kind in kinds):
        yield _INLINED.format(chosen=[("", kind) for kind in kinds], shapes=shapes)
    values = model.compute([name for op in nodes for name in op.outputs], model.with_defaults(feed))
    if not (nodes and all(map(arrays.is_array, values.values()))):
        return
    types = {
        op.outputs[0]: [(list(values[x].shape), values[x].dtype.name) for x in op.outputs]
        for op in nodes
    }
    for package, runner in _RUNNERS.items():
        yield _LEFT_OUT.format(
            package=package, runner=runner, types=types, shapes=shapes, opset=opset
        )


def opset_of(model: OnnxGraph) -> int:
    versions = (x.version for x in model.proto.opset_import if x.domain in ("", "ai.onnx"))
    return int(next(versions, 1))


def _has_definition(kind: str, opset: int) -> bool:
    if not onnx.defs.has(kind, opset):
        return False
    schema = onnx.defs.get_schema(kind, opset)
    return bool(schema.has_function or schema.has_context_dependent_function)
