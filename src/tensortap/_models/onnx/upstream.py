"""Running one node with onnx.reference, and refusing an answer that cannot be right."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from tensortap._core import arrays
from tensortap._core.errors import Error
from tensortap._core.records import Value
from tensortap._models.onnx import nodes
from tensortap._models.onnx.nodes import Node, Proto

_TYPES = onnx.TensorProto
_NARROW_FLOATS = (_TYPES.FLOAT, _TYPES.FLOAT16, _TYPES.BFLOAT16)
_ROI_ALIGN_WITH_HALF_PIXELS = 16


class Upstream:
    """One node in `onnx.reference`. `header` is a model with its operator sets and functions."""

    def __init__(self, original: Node, header: Proto, precise: bool) -> None:
        graph = onnx.GraphProto(node=[original])
        self._node = node = graph.node[0]
        self._opsets = nodes.opsets(header)
        self._trusted = precise or not nodes.has_schema(node)
        # A name for every output, since the evaluator files those without one under "".
        node.output[:] = [name or f"{node.output[0]} {i}" for i, name in enumerate(node.output)]
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in node.output)
        if nodes.is_standard(node):
            self._adapt(precise)
        functions = list(header.functions)
        self._evaluator = ReferenceEvaluator(graph, opsets=self._opsets, functions=functions)

    def _adapt(self, precise: bool) -> None:
        node = self._node
        node.domain = ""
        for attribute in node.attribute if precise and node.op_type == "Cast" else ():
            if attribute.name == "to" and attribute.i in _NARROW_FLOATS:
                attribute.i = _TYPES.DOUBLE
        # The evaluator takes its defaults from the newest opset.
        if node.op_type == "RoiAlign" and self._opsets[""] < _ROI_ALIGN_WITH_HALF_PIXELS:
            old = onnx.helper.make_attribute("coordinate_transformation_mode", "output_half_pixel")
            node.attribute.append(old)
            self._trusted = True

    def run(self, given: Mapping[str, Value]) -> list[Value]:
        outputs = list(self._evaluator.run(None, dict(given)))
        is_cast = self._node.op_type in ("Cast", "CastLike")
        if (
            is_cast
            and arrays.is_inexact(given[self._node.input[0]])
            and outputs[0].dtype.kind in "OU"
        ):
            raise Error("the specification does not say how many digits a number has as text")
        if not self._trusted:
            self._hold_to_inference(given, outputs)
            self._trusted = True
        return outputs

    def _hold_to_inference(self, given: Mapping[str, Value], outputs: Sequence[Value]) -> None:
        """ONNX infers dtypes and shapes by code of its own, which is a second witness."""
        try:
            schema = onnx.defs.get_schema(self._node.op_type, self._opsets[""])
            types = {name: nodes.type_of(value) for name, value in given.items()}
            inferred = onnx.shape_inference.infer_node_outputs(schema, self._node, types)
        except Exception:
            return  # it has no opinion on this node
        for name, value in zip(self._node.output, outputs, strict=True):
            if name in inferred and isinstance(value, np.ndarray):
                found, expected = nodes.type_of(value).tensor_type, inferred[name].tensor_type
                if not _agrees(found, expected):
                    raise Error(f"onnx.reference gives it an impossible {arrays.describe(value)}")


def _agrees(found: Proto, expected: Proto) -> bool:
    if expected.elem_type not in (0, found.elem_type):
        return False
    if not expected.HasField("shape"):
        return True
    return len(found.shape.dim) == len(expected.shape.dim) and all(
        not other.HasField("dim_value") or own.dim_value == other.dim_value
        for own, other in zip(found.shape.dim, expected.shape.dim, strict=True)
    )
