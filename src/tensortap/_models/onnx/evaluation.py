"""Evaluating nodes by the ONNX specification, in their own dtypes or in float64."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from tensortap._core import arrays
from tensortap._core.errors import Error
from tensortap._core.records import Value
from tensortap._models.onnx import control_flow, nodes, operators, traits, weights
from tensortap._models.onnx.nodes import Node, Proto
from tensortap._models.onnx.upstream import Upstream

_HALVES = ("float16", "bfloat16")
_FIRST_SCAN_WITHOUT_BATCHES = 9


class Specification:
    """The operator sets of one model, and the operators for which they gave no answer."""

    def __init__(self, model: Proto) -> None:
        self.header = nodes.assemble(model, (), (), ())
        self.opsets = nodes.opsets(model)
        self.borrowed: dict[str, None] = {}  # evaluated by ONNX Runtime instead, in order


class NodeEvaluator:
    """The `evaluate` of one node. Its inputs are the values that `nodes.reads` names."""

    def __init__(self, node: Node, specification: Specification) -> None:
        self._node = node
        self._specification = specification
        self._evaluators: dict[bool, Upstream] = {}
        self._bodies: dict[str, list[NodeEvaluator]] = {}

    @functools.cached_property
    def _reads(self) -> tuple[str, ...]:
        return nodes.reads(self._node)

    @functools.cached_property
    def _attributes(self) -> dict[str, Any]:
        return nodes.attributes(self._node)

    def __call__(self, inputs: Sequence[Value], precise: bool) -> list[Value]:
        given = dict(zip(self._reads, inputs, strict=True))
        try:
            outputs = self._rounded_once(given, precise)
            named = zip(self._node.output, outputs[: len(self._node.output)], strict=False)
            results = [_plain(value) for name, value in named if name]
            if len(results) < len(nodes.yields(self._node)):
                raise Error("onnx.reference does not compute all of its outputs")
        except Exception:
            # The first opinion's failure says more than the second's.
            if (second := self._second_opinion(_narrowed(given) if precise else given)) is None:
                raise
            results = second
        return [arrays.widen(value) for value in results] if precise else results

    def _rounded_once(self, given: Mapping[str, Value], precise: bool) -> list[Value]:
        op_type = self._node.op_type
        first = next(iter(given.values()), None)
        if op_type in traits.WIDENED and _is_half(first):
            wide = {k: v.astype(np.float32) if _is_half(v) else v for k, v in given.items()}
            outputs = self._specified(wide, precise)
            # The statistics of a LayerNormalization stay in float32.
            count = 1 if op_type == "LayerNormalization" else len(outputs)
            return [
                *(arrays.cast_like(value, first) for value in outputs[:count]),
                *outputs[count:],
            ]
        outputs = self._specified(given, precise)
        if op_type == "LayerNormalization" and not precise:
            outputs[1:] = [np.asarray(value, np.float32) for value in outputs[1:]]
        return outputs

    def _specified(self, given: Mapping[str, Value], precise: bool) -> list[Value]:
        node = self._node
        if not nodes.is_standard(node):
            return self._by_onnx_reference(given, precise)
        arguments = [given[name] if name else None for name in node.input]
        opset = self._specification.opsets[""]
        if flow := control_flow.OPERATORS.get(node.op_type):
            if node.op_type == "Scan" and opset < _FIRST_SCAN_WITHOUT_BATCHES:
                raise Error("onnx.reference has no Scan for this opset")
            return flow(functools.partial(self._run, given, precise), arguments, self._attributes)
        if node.op_type == "Constant" and len(node.attribute) == 1:
            stored = onnx.helper.get_attribute_value(node.attribute[0])
            if hasattr(stored, "dims"):
                return [weights.to_array(stored)]
        if precise and node.op_type == "BitCast":
            raise Error("a bit cast has no float64 form")
        if operator := operators.find(node.op_type, opset, len(nodes.yields(node))):
            result = operator(*arguments, **self._attributes)
            if result is not NotImplemented:
                return list(result) if isinstance(result, tuple) else [result]
        return self._by_onnx_reference(given, precise)

    def _run(
        self, outer: Mapping[str, Value], precise: bool, attribute: str, inputs: Sequence[Value]
    ) -> list[Value]:
        graph = self._attributes[attribute]
        if attribute not in self._bodies:
            self._bodies[attribute] = [NodeEvaluator(n, self._specification) for n in graph.node]
        values = dict(outer)
        for name, tensor in nodes.stored(graph).items():
            array = weights.to_array(tensor)
            values[name] = arrays.widen(array) if precise else array
        values.update(zip((value.name for value in graph.input), inputs, strict=True))
        for inner in self._bodies[attribute]:
            outputs = inner([values[name] for name in inner._reads], precise)
            values.update(zip(nodes.yields(inner._node), outputs, strict=True))
        return [values[value.name] for value in graph.output]

    def _by_onnx_reference(self, given: Mapping[str, Value], precise: bool) -> list[Value]:
        if precise not in self._evaluators:
            self._evaluators[precise] = Upstream(self._node, self._specification.header, precise)
        return self._evaluators[precise].run(given)

    def _second_opinion(self, given: Mapping[str, Value]) -> list[Value] | None:
        """The answer of ONNX Runtime with no optimization, if it is installed and has one."""
        try:
            import onnxruntime

            options = onnxruntime.SessionOptions()
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
            options.log_severity_level = 4
            outputs = [onnx.ValueInfoProto(name=name) for name in nodes.yields(self._node)]
            header = self._specification.header
            # A session is fed no array of a type that NumPy lacks, such as int4.
            packed = {
                k: x for k, x in given.items() if isinstance(x, np.ndarray) and x.dtype.kind == "V"
            }
            given = {name: x for name, x in given.items() if name not in packed}
            stored = [onnx.numpy_helper.from_array(x, name) for name, x in packed.items()]
            model = nodes.assemble(header, [self._node], nodes.declare(given), outputs, stored)
            session = onnxruntime.InferenceSession(
                model.SerializeToString(), options, ["CPUExecutionProvider"]
            )
            results: list[Value] = session.run(None, dict(given))
        except Exception:
            return None
        self._specification.borrowed[self._node.op_type] = None
        return results


def _narrowed(given: Mapping[str, Value]) -> dict[str, Value]:
    """An operator without a float64 form rounds once, and the rest of a precise run goes on."""
    is_wide = {name: getattr(x, "dtype", None) == np.float64 for name, x in given.items()}
    return {name: x.astype(np.float32) if is_wide[name] else x for name, x in given.items()}


def _is_half(value: Value) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.name in _HALVES


def _plain(value: Value) -> Value:
    """A result as a runtime returns it: never a NumPy scalar, and strings as objects."""
    if not isinstance(value, np.ndarray | np.generic):
        return value
    return np.asarray(value, object if value.dtype.kind == "U" else None)
