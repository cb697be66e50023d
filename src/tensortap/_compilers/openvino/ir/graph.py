"""An IR as a program of operations, each with a reference."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, Literal

from tensortap._compilers.openvino import runtime
from tensortap._compilers.openvino.ir.evaluation import IrReference
from tensortap._core import dataflow, files, inputs, protected
from tensortap._core.errors import Error, reworded
from tensortap._core.graph import Nature, Operation, Source, UnusedNames
from tensortap._core.inputs import InputSpec
from tensortap._core.records import Value
from tensortap._core.subject import Call
from tensortap._core.text import listing, printable

REFERENCE_NAME = "the IR's operators, one by one"
# By words in an operator's name.
_SUMS: dict[Literal["reduction", "product", "axis"], str] = {
    "product": "MatMul|Convolution|Attention|Einsum|LSTM|GRU|RNN",
    "axis": "MVN|Softmax|Normaliz|LRN|CumSum|DFT|Interpolate|GridSample|ROIAlign",
    "reduction": "Reduce(Mean|Sum|Prod|L1|L2)|AvgPool|EmbeddingBag",
}
_NATURES: dict[Nature, str] = {
    "random": "Random|Multinomial",
    "quantizes": "FakeQuantize|FakeConvert",
    "saturates": "Gelu|Sigmoid|Swish|Mish|SoftPlus|LSTM|GRU",
}
_MODULE = re.compile(r"__module\.([^/]+)/")  # as `convert_model` names the nodes of a PyTorch model


def data_files(path: Path) -> set[Path]:
    return {path.with_suffix(".bin")}


def input_specs(model: Any) -> list[InputSpec]:
    return IrGraph(model).inputs


class IrGraph:
    """A `model.xml` or an `openvino.Model`, which is left unchanged.

    `model` is a copy in which each value's tensor has the name that we give it.
    """

    def __init__(self, given: Any) -> None:
        self.model: Any = (
            _read(Path(given)) if isinstance(given, str | os.PathLike) else given.clone()
        )
        nodes = [x for x in self.model.get_ordered_ops() if x.get_type_name() != "Result"]
        self._names = _named(self.model, nodes)
        self.inputs = [self._spec(port) for port in self.model.inputs]
        self.output_names = tuple(self.name_of(x.input_value(0)) for x in self.model.get_results())
        self._reference = IrReference(self.model)
        # The position of each operation's node in the order of the model, or of a copy of it.
        self.positions = {
            self._operation(position, node): position
            for position, node in enumerate(self.model.get_ordered_ops())
            if node.get_type_name() not in ("Assign", "Parameter", "Result")
        }
        self.source = Source(self.positions)

    def name_of(self, port: Any) -> str:
        return self._names[port.get_node().get_instance_id(), port.get_index()]

    def _spec(self, port: Any) -> InputSpec:
        shape = port.get_partial_shape()
        sizes = (
            None
            if shape.rank.is_dynamic
            else [x.min_length if x.is_static else None for x in shape]
        )
        return InputSpec(
            self.name_of(port), runtime.dtype_of(port), sizes if sizes is None else (*sizes,)
        )

    def _operation(self, position: int, node: Any) -> Operation:
        kind, outputs = node.get_type_name(), tuple(map(self.name_of, node.outputs()))
        if kind == "Constant":
            return dataflow.constant(outputs[0], lambda _: runtime.view_of(node.get_tensor_view()))
        reads = tuple(map(self.name_of, node.input_values()))

        def code() -> str:
            settings = (
                f"{key}={x!r}" for key, x in node.get_attributes().items() if "body" not in key
            )
            return f"{', '.join(outputs)} = {kind}({', '.join([*reads, *settings])})"

        module = _MODULE.match(node.get_friendly_name())
        return Operation(
            kind,
            reads,
            outputs,
            functools.partial(self._reference.evaluate, position),
            code,
            module=module[1] if module else None,
            sums=next((how for how, words in _SUMS.items() if re.search(words, kind)), None),
            nature=next((how for how, words in _NATURES.items() if re.search(words, kind)), None),
            settings=reads[1:] if kind in ("FakeQuantize", "Interpolate") else (),
        )

    @property
    def notes(self) -> list[str]:
        borrowed = listing(list(self._reference.borrowed))
        state = listing([x.get_info().variable_id for x in self.model.get_variables()])
        notes = {
            borrowed: f"OpenVINO has no reference code for {borrowed}. Its CPU kernel stood in, "
            "unfused and in float32, so a fault in that kernel would pass unseen.",
            state: f"Not compared: the state {state}. Each call starts from the first state.",
        }
        return [note for subject, note in notes.items() if subject]

    def feed(self, call: Call) -> dict[str, Value]:
        given = inputs.bind(call, [spec.name for spec in self.inputs], ())
        return {spec.name: spec.conform(given[at]) for at, spec in enumerate(self.inputs)}

    def with_defaults(self, feed: Mapping[str, Value]) -> dict[str, Value]:
        return dict(feed)

    def compute(
        self, names: Collection[str], known: Mapping[str, Value], precise: bool = False
    ) -> dict[str, Value]:
        """The right values of `names`, in that order; with `precise`, computed in float64."""
        run = dataflow.in_float64 if precise else dataflow.natively
        try:
            values = dict(dataflow.stream(self.source, names, known, run))
        except dataflow.OperationFailed as failed:
            raise Error(
                f"The model does not run on these inputs: {printable(failed.operation.code())} "
                f"fails with {runtime.reason_of(failed.__cause__)}"
            ) from failed
        return {name: values[name] for name in names}


def _read(path: Path) -> Any:
    def describe(error: Exception) -> Error:
        return Error(
            f"{path} cannot be read as an IR of OpenVINO ({runtime.reason_of(error)}). It needs "
            f"{weights.name} beside it. Save both again with openvino.save_model."
        )

    files.require_file(path)
    if (weights := path.with_suffix(".bin")).is_file():
        protected.note(weights)
        files.refuse_pointer(weights)
    with reworded(describe):
        return runtime.core().read_model(path)


def _named(model: Any, nodes: list[Any]) -> dict[tuple[int, int], str]:
    """Inputs and outputs keep their names. Other values get their node's, which tells more."""
    outside = [*model.inputs, *(x.input_value(0) for x in model.get_results())]
    shown = zip(outside, [*model.inputs, *model.outputs], strict=True)
    names = {
        (port.get_node().get_instance_id(), port.get_index()): seen.get_any_name()
        for port, seen in reversed(list(shown))
        if seen.get_names()
    }
    ports = [port for node in nodes for port in node.outputs()]
    unused = UnusedNames(name for port in ports for name in port.get_names()).unused
    for port in ports:
        key, stem = (
            (port.get_node().get_instance_id(), port.get_index()),
            port.get_node().get_friendly_name(),
        )
        if key not in names:
            names[key] = stem if stem in port.get_names() else unused(stem)
        port.get_tensor().add_names({names[key]})
    return names
