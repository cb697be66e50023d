"""A Relax module as the source model. Its reference is itself, compiled without optimizations."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tvm_ffi
from tvm import relax

from tensortap._compilers.tvm import signature, support, tensors
from tensortap._compilers.tvm.assembly import assemble
from tensortap._compilers.tvm.bindings import Bindings, Statement
from tensortap._compilers.tvm.builder import Builder
from tensortap._compilers.tvm.imported import Imported
from tensortap._compilers.tvm.plan import Origins
from tensortap._compilers.tvm.relax_fragment import RUN, ModuleCutter
from tensortap._compilers.tvm.trace import Trace
from tensortap._compilers.tvm.vm_runner import VmRunner
from tensortap._core import arrays
from tensortap._core.dataflow import Dataflow, constant
from tensortap._core.errors import Error
from tensortap._core.experiments import Code
from tensortap._core.findings import Finding
from tensortap._core.graph import Operation, Source
from tensortap._core.model import Cutter, Feed, Model, Outputs
from tensortap._core.records import Value
from tensortap._core.replay import replay
from tensortap._core.results import Results
from tensortap._core.subject import Call


class RelaxModel(Model):
    """An `IRModule`. `builder` compiles its reference."""

    format = "Relax"
    reference_name = "the unoptimized module"

    def __init__(self, module: Any, call: Call, builder: Builder) -> None:
        self._builder = builder
        self.imported = _Itself(module, builder)
        self.feed = self.feed_of(call)
        self._example = self.imported.arguments(self.feed)

    @property
    def notes(self) -> Sequence[str]:
        return (
            "The reference is TVM's own code for each operator, so a fault in that would pass "
            "unseen. Check the ONNX or PyTorch model that the module came from, if there is one.",
        )

    def feed_of(self, call: Call) -> Feed:
        # By position, since two parameters may have one name.
        return {str(i): x for i, x in enumerate(signature.bind(self.imported.function, call))}

    def returned(self, outputs: Outputs) -> object:
        return outputs["output"]

    def results(self, outputs: Outputs) -> Results:
        return dict(_named_results("output", outputs["output"]))

    @functools.cached_property
    def _unoptimized(self) -> VmRunner:
        return VmRunner(self.imported, self._builder)

    @functools.cached_property
    def _bindings(self) -> Bindings:
        """Those that the example inputs pass through."""
        itself, path = self.imported, self._unoptimized.path(self._example)
        return Bindings(Trace(itself.module, itself.entry, path), itself.evaluate)

    def reference(self, precise: bool = False) -> Results:
        results = dict(_named_results("output", self._unoptimized.plain(self._example)))
        if not precise:
            return results
        origins = self._bindings.origins
        given = {**origins.weights, **self.imported.named(self._example)}
        exact = replay(origins.source.operations, given, {}, _in_float64)
        for name in origins.outputs:
            if name not in exact.values:
                raise Error(exact.gaps.get(name or "", "an output is not a tensor"))
        return dict(
            zip(results, (exact.values[name or ""] for name in origins.outputs), strict=True)
        )

    def dataflow(self) -> Dataflow:
        origins = self._bindings.origins
        named = zip(self.reference(), origins.outputs, strict=True)
        weights = (constant(name, origins.weights.__getitem__) for name in origins.weights)
        source = Source([*weights, *origins.source.operations])
        inputs = self.imported.named(self._example)
        return Dataflow(source, inputs, {result: name for result, name in named if name})

    def cutters(self, finding: Finding) -> Iterator[Cutter]:
        cutter = ModuleCutter(self._bindings, self.imported.named(self._example), self._builder)
        own = self._bindings.origins.source.counterparts(finding.suspects)
        suspects = [op for op in own if op in cutter.operations]
        yield Cutter(cutter.operations, suspects, cutter.cut, self.reference_name)


def _in_float64(op: Operation, inputs: Sequence[Value]) -> Sequence[Value]:
    try:
        return op.evaluate([arrays.widen(value) for value in inputs], True)
    except Error:  # TVM has some operators only in narrower types
        return op.evaluate(inputs, False)


class _Itself(Imported):
    output_names: Sequence[str | None] = ()
    importing, running = Code(), Code([f"outputs = {RUN}"])
    has_importer = False

    def __init__(self, module: Any, builder: Builder) -> None:
        self.module = module.clone()
        self.entry = signature.entry_of(module)
        self.function = module[self.entry]
        self.evaluate = _Evaluator(self.module, builder)

    def named(self, arguments: Sequence[Value]) -> Mapping[str, Value]:
        return dict(zip(self._input_names, tensors.leaves(arguments), strict=False))

    @functools.cached_property
    def _input_names(self) -> Sequence[str]:
        function = self.function
        stub = relax.Function(function.params, relax.Tuple([]), relax.TupleType([]))
        return Bindings(Trace(type(self.module)({"f": stub}), "f", ()), self.evaluate).inputs

    def origins(self, trace: Trace) -> Origins:
        return Bindings(trace, self.evaluate).origins

    def outputs(self, returned: Value) -> Outputs:
        return {"output": returned}


def _named_results(name: str, value: Value) -> Iterator[tuple[str, Value]]:
    if isinstance(value, tuple) and not isinstance(value, tvm_ffi.Shape):
        for index, item in enumerate(value):
            yield from _named_results(f"{name}[{index}]", item)
    elif isinstance(value, np.ndarray | tvm_ffi.Shape | int | float):
        yield name, tensors.as_result(value)


class _Evaluator:
    """Runs one binding alone. Bindings that differ only in their operands share a compile."""

    def __init__(self, module: Any, builder: Builder) -> None:
        self._module = module
        self._builder = builder
        self._by_structure: dict[int, Any] = {}
        self._by_statement: dict[tuple[Statement, bool], tuple[Any, Mapping[str, Any]]] = {}

    def __call__(self, statement: Statement, inputs: Sequence[Value], precise: bool) -> list[Value]:
        given = dict(zip(statement.inputs, inputs, strict=True))
        with support.building:
            if (statement, precise) not in self._by_statement:
                self._by_statement[statement, precise] = self._compile(statement, given, precise)
            function, params = self._by_statement[statement, precise]
            arguments = [_as_type(given[name], kind) for name, kind in params.items()]
            return list(self._builder.call(function, arguments))

    def _compile(
        self, statement: Statement, given: Mapping[str, Value], precise: bool
    ) -> tuple[Any, Mapping[str, Any]]:
        # Some operators look into constants, such as axes or a fill value, but none into weights.
        constants = {
            name: given[name]
            for operand in statement.operands
            for name in operand.names
            if not isinstance(operand.expr, relax.Var)
            and not (arrays.is_inexact(given[name]) and given[name].size > 1)
        }
        with support.explained("has a binding that cannot be built alone"):
            module, params = assemble(
                self._module, [statement], statement.outputs, constants, precise
            )
        key = tvm_ffi.structural_hash(module)
        if key not in self._by_structure:
            self._by_structure[key] = self._builder.load(self._builder.compile(module))["main"]
        return self._by_structure[key], params


def _as_type(value: Value, kind: Any) -> Value:
    is_typed = isinstance(kind, relax.TensorType) and kind.dtype is not None
    return np.asarray(value, str(kind.dtype)) if is_typed and arrays.is_inexact(value) else value
