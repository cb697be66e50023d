"""The reference of the IR: each node alone, by code that is none of a device's kernels."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import openvino

from tensortap._compilers.openvino import runtime
from tensortap._compilers.openvino.ir.operators import OPERATORS
from tensortap._core import arrays
from tensortap._core.records import Value

_FLOATS = ("bf16", "f16", "f32", "f64")
_UNOPTIMIZED = {"INFERENCE_PRECISION_HINT": "f32", "SNIPPETS_MODE": "DISABLE"}

_Run = Callable[[Sequence[Value]], list[Value]]


def is_float(port: Any) -> bool:
    return port.get_element_type().get_type_name() in _FLOATS


class IrReference:
    """The nodes of a model, by their position in its order."""

    def __init__(self, model: Any) -> None:
        self.borrowed: dict[str, None] = {}  # the operators that the CPU's own kernels computed
        self._model, self._nodes = model, model.get_ordered_ops()
        self._runs: dict[tuple[int, bool], _Run | None] = {}

    def evaluate(self, position: int, inputs: Sequence[Value], precise: bool) -> list[Value]:
        outputs = self._in_numpy(self._nodes[position], inputs, precise)
        if outputs is None and precise:
            outputs = self._alone(position, inputs, True)
        if outputs is None:  # without a float64 form it rounds once
            ports = self._nodes[position].input_values()
            own = [_as_declared(x, port) for x, port in zip(inputs, ports, strict=True)]
            outputs = self._alone(position, own, False)
        assert outputs is not None
        return list(map(arrays.widen, outputs)) if precise else outputs

    def _in_numpy(self, node: Any, inputs: Sequence[Value], precise: bool) -> list[Value] | None:
        kind = node.get_type_name()
        if kind == "ReadValue" and inputs:  # a new request starts from the first state
            return [inputs[0]]
        if not (inputs and is_float(node.input_value(0)) and is_float(node.output(0))):
            return None
        if kind == "Convert":
            return [inputs[0] if precise else _as_declared(inputs[0], node.output(0))]
        operator = OPERATORS.get((kind, node.get_type_info().version_id))
        if operator is None:
            return None
        # A half type is summed in float32, and rounded once.
        wide = (
            x.astype(np.float32) if arrays.is_inexact(x) and x.itemsize < 4 else x for x in inputs
        )
        result = operator(*wide, **node.get_attributes())
        return None if result is NotImplemented else [np.asarray(result, inputs[0].dtype)]

    def _alone(self, position: int, inputs: Sequence[Value], precise: bool) -> list[Value] | None:
        """By OpenVINO's reference code. None where that has no float64."""
        key = position, precise
        if key in self._runs:
            return (run := self._runs[key]) and run(inputs)
        with contextlib.suppress(RuntimeError) if precise else contextlib.nullcontext():
            self._runs[key] = None if precise else functools.partial(self._borrow, position)
            run = functools.partial(_evaluated, *self._cut_off(position, precise))
            with contextlib.suppress(RuntimeError):
                outputs, self._runs[key] = run(inputs), run
                return outputs
        return self._alone(position, inputs, precise)

    @functools.cached_property
    def _spare_nodes(self) -> dict[bool, list[Any]]:
        """For each precision, copies that can be taken apart. They share the weights."""
        return {precise: self._model.clone().get_ordered_ops() for precise in (False, True)}

    def _cut_off(self, position: int, precise: bool) -> tuple[Any, dict[int, Any]]:
        """A model of one node, and its parameter for each input that is not a fixed setting."""
        node, parameters = self._spare_nodes[precise][position], {}
        for at, port in enumerate(self._nodes[position].input_values()):
            if is_float(port) or port.get_node().get_type_name() != "Constant":
                kind = openvino.Type.f64 if precise and is_float(port) else port.get_element_type()
                parameters[at] = openvino.opset13.parameter(port.get_partial_shape(), kind)
                node.input(at).replace_source_output(parameters[at].output(0))
        node.validate_and_infer_types()
        return openvino.Model(node.outputs(), list(parameters.values())), parameters

    def _borrow(self, position: int, inputs: Sequence[Value]) -> list[Value]:
        model, parameters = self._cut_off(position, False)
        request = runtime.core().compile_model(model, "CPU", _UNOPTIMIZED).create_infer_request()
        request.infer(_tensors(parameters, inputs))
        self.borrowed[self._nodes[position].get_type_name()] = None
        return [runtime.to_numpy(tensor) for tensor in request.output_tensors]


def _tensors(parameters: dict[int, Any], inputs: Sequence[Value]) -> list[Any]:
    return [runtime.to_tensor(inputs[at], x.get_element_type()) for at, x in parameters.items()]


def _evaluated(model: Any, parameters: dict[int, Any], inputs: Sequence[Value]) -> list[Value]:
    outputs = [openvino.Tensor(port.get_element_type(), [0]) for port in model.outputs]
    if not model.evaluate(outputs, _tensors(parameters, inputs)):
        raise RuntimeError("it has no reference code")
    return [runtime.to_numpy(tensor) for tensor in outputs]


def _as_declared(value: Value, port: Any) -> Value:
    return value.astype(runtime.dtype_of(port), copy=False) if is_float(port) else value
