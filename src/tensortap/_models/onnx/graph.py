"""An ONNX model as a program of operations, each with a reference."""

from __future__ import annotations

import copy
import functools
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx

from tensortap._core import dataflow
from tensortap._core.arrays import Array
from tensortap._core.errors import Error, first_line
from tensortap._core.graph import Operation, Source
from tensortap._core.records import Value
from tensortap._core.subject import Call
from tensortap._core.text import listing, printable
from tensortap._models.onnx import inputs, loading, locality, nodes, traits, weights
from tensortap._models.onnx.draws import OnnxDraws
from tensortap._models.onnx.evaluation import NodeEvaluator, Specification
from tensortap._models.onnx.nodes import Node, Proto

REFERENCE_NAME = "the ONNX specification"


class OnnxGraph:
    """A model from a file or from memory, which is left unchanged.

    `proto` has the local functions inlined, and may lack the weights; `standalone` has them.
    In `source`, an initializer is an operation without inputs, unless a feed may override it.
    """

    def __init__(self, model_or_path: str | os.PathLike[str] | Proto) -> None:
        self.path: Path | None = None
        self._on_disk: dict[str, weights.OnDisk] = {}
        given: Proto = model_or_path
        if isinstance(model_or_path, str | os.PathLike):
            self.path = Path(model_or_path).absolute()
            given, self._on_disk = loading.read(Path(model_or_path))
        if not given.graph.output:
            raise Error(f"{self.path or 'The ONNX model'} has no output. Export it again.")
        self.as_given: Path | Proto = self.path or given
        self.had_functions = bool(given.functions)
        self.proto = loading.without_functions(given)
        self.output_names = tuple(value.name for value in self.proto.graph.output)
        self.nodes = loading.in_order(self.proto.graph)
        self._stored = nodes.stored(self.proto.graph)
        self._find_external_data()
        fed = {value.name for value in inputs.declared(self.proto)}
        self._defaults = [name for name in self._stored if name in fed]
        self._constants = dict.fromkeys(name for name in self._stored if name not in fed)
        self._specification = Specification(self.proto)

    def _find_external_data(self) -> None:
        for tensor in weights.external_tensors(self.proto):
            data = weights.locate(tensor, self.path.parent if self.path else None)
            if tensor.name in self._stored and self._stored[tensor.name] is tensor:
                self._on_disk[tensor.name] = data
            else:
                weights.embed(tensor, data.read())

    def weight(self, name: str, aligned: bool = True) -> Array:
        """An initializer. To compute with it, it must be `aligned`, which may take a copy."""
        try:
            if name in self._on_disk:
                return weights.from_bytes(self._stored[name], self._on_disk[name].read(aligned))
            return weights.to_array(self._stored[name])
        except (KeyError, TypeError, ValueError) as error:
            raise Error(f"The model's weight {name!r} is damaged: {first_line(error)}") from error

    def standalone(self) -> Proto:
        """A copy of the model with all of its data in it."""
        model = onnx.ModelProto()
        model.CopyFrom(self.proto)
        for tensor in model.graph.initializer:
            if tensor.name in self._on_disk:
                weights.embed(tensor, self._on_disk[tensor.name].read())
        return model

    def initializer(self, name: str) -> Proto:
        """An initializer with its bytes in it, unless they are external data."""
        tensor = self._stored[name]
        if name in self._on_disk and tensor.data_location != onnx.TensorProto.EXTERNAL:
            return onnx.numpy_helper.from_array(self.weight(name), name)
        return tensor

    def feed(self, call: Call) -> dict[str, Value]:
        """The arguments of a call as NumPy arrays by name. Inputs left to a default are absent."""
        return inputs.bind(self.proto, call)

    def with_defaults(self, feed: Mapping[str, Value]) -> dict[str, Value]:
        """All that the operations read from outside."""
        return {name: self.weight(name) for name in self._defaults if name not in feed} | {**feed}

    @functools.cached_property
    def producers(self) -> Mapping[str, Node]:
        """The node that yields each value. Inputs and initializers have none."""
        return {name: node for node in self.nodes for name in nodes.yields(node)}

    @functools.cached_property
    def source(self) -> Source:
        stored = (dataflow.constant(name, self.weight) for name in self._constants)
        return Source([*stored, *map(self.operation_of, self.nodes)])

    def with_nodes(self, body: Sequence[Node], stored: Mapping[str, Proto]) -> OnnxGraph:
        """The same model with other nodes, which may read further initializers."""
        other = copy.copy(self)
        other.nodes, other._stored = list(body), {**self._stored, **stored}
        other._constants = {**self._constants, **dict.fromkeys(stored)}
        for derived in ("producers", "source"):
            vars(other).pop(derived, None)
        return other

    @property
    def notes(self) -> list[str]:
        """What the user should know about the answers that the reference has given so far."""
        borrowed = listing(list(self._specification.borrowed))
        note = (
            f"The ONNX reference has no reliable result for {borrowed}. Unoptimized ONNX Runtime "
            "stood in, so a fault in its own kernel would pass unseen."
        )
        return [note] if borrowed else []

    def operation_of(self, node: Node) -> Operation:
        return Operation(
            node.op_type,
            nodes.reads(node),
            nodes.yields(node),
            NodeEvaluator(node, self._specification),
            functools.partial(nodes.code, node),
            *nodes.lines_and_module(node),
            internal=node.op_type == "Constant",
            sums=traits.sums(node),
            nature=traits.nature(node, self._is_zero),
            settings=traits.settings(node),
            free_axes=locality.free_axes(node),
            site=nodes.yields(node),
            operand_axes=locality.operand_axes(node),
        )

    def _is_zero(self, name: str) -> bool:
        if name in self._constants:
            return not self.weight(name).any()
        node = self.producers.get(name)
        if node is None or node.op_type != "Constant":
            return False
        return not NodeEvaluator(node, self._specification)((), False)[0].any()

    def reference(
        self, feed: Mapping[str, Value], precise: bool = False, draws: OnnxDraws | None = None
    ) -> dict[str, Value]:
        """The right outputs by name; with `precise`, computed in float64."""
        values = dict(self.stream(self.output_names, self.with_defaults(feed), precise, draws))
        return {name: values[name] for name in self.output_names}

    def compute(
        self, names: Collection[str], known: Mapping[str, Value], precise: bool = False
    ) -> dict[str, Value]:
        """The right values of `names`, in that order."""
        values = dict(self.stream(names, known, precise))
        return {name: values[name] for name in names}

    def stream(
        self,
        names: Iterable[str],
        known: Mapping[str, Value],
        precise: bool = False,
        draws: OnnxDraws | None = None,
    ) -> Iterator[tuple[str, Value]]:
        """The right values of `names` as they arise, holding only what is still to be read."""

        def run(op: Operation, given: Sequence[Value]) -> Sequence[Value]:
            outputs = _evaluate(op, given, precise)
            return (
                draws.in_place_of(op, given, outputs)
                if draws and op.nature == "random"
                else outputs
            )

        given = {name: dataflow.widened(x) if precise else x for name, x in known.items()}
        return dataflow.stream(self.source, names, given, run)


def _evaluate(op: Operation, inputs: Sequence[Value], precise: bool) -> Sequence[Value]:
    try:
        return op.evaluate(inputs, precise)
    except Exception as error:
        raise Error(
            f"The model does not run on these inputs under {REFERENCE_NAME}: "
            f"{printable(op.code())} fails with {first_line(error)}"
        ) from error


def results_of(outputs: Mapping[str, Value]) -> dict[str, Value]:
    """Outputs as `Results`: the items of a sequence or a map one by one, and no empty optional."""
    results = {}
    for name, value in outputs.items():
        if _is_table(value):  # as ZipMap makes of a matrix, whose numbers share one scale
            results[f"the keys of {name}"] = np.asarray(list(value[0]))
            results[name] = np.array([list(row.values()) for row in value], np.float32)
        elif isinstance(value, list | dict):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            results.update(results_of({f"{name}[{key!r}]": item for key, item in items}))
        elif value is not None:
            results[name] = np.asarray(value)
    return results


def _is_table(value: Value) -> bool:
    """Whether it is a sequence of maps from the same keys to numbers."""
    if not (isinstance(value, list) and value and all(isinstance(row, dict) for row in value)):
        return False
    keys = list(value[0])
    return all(list(row) == keys and all(type(x) is float for x in row.values()) for row in value)
