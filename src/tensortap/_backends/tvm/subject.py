"""A model under TVM."""

from __future__ import annotations

import functools
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from tensortap._backends import kind_of
from tensortap._backends.tvm import blame, support
from tensortap._backends.tvm.compiler import Compiler
from tensortap._backends.tvm.frontend import Frontend, importing
from tensortap._backends.tvm.machine import Machine
from tensortap._core import frameworks
from tensortap._core.errors import Error, first_line
from tensortap._core.findings import Audit, Finding, Severity
from tensortap._core.graph import Operation
from tensortap._core.observer import Observer
from tensortap._core.progress import Budget
from tensortap._core.records import Value
from tensortap._core.results import Reference, Results
from tensortap._core.subject import Call, Fragments, Remedy, Subject

_MACHINES_KEPT = 8
_SUSPECTS_TRIED_ALONE = 3


def open_subject(model: Any, call: Call, options: Mapping[str, Any], backward: bool) -> Subject:
    support.require_basics()
    compiler = Compiler.of(options)
    return TvmSubject(_frontend(model, call, compiler), compiler)


def _frontend(model: Any, call: Call, compiler: Compiler) -> Frontend:
    kind = kind_of(model)
    if kind == "PyTorch":
        frameworks.require("torch")
        from tensortap._backends.tvm.from_torch import TorchFrontend

        return TorchFrontend(model, call)
    if kind == "ONNX":
        frameworks.require("onnx")
        from tensortap._backends.tvm.from_onnx import OnnxFrontend

        return OnnxFrontend(model, call)
    from tensortap._backends.tvm.from_relax import RelaxFrontend

    return RelaxFrontend(model, call, compiler)


class TvmSubject(Subject):
    """A run on the VM changes neither the model nor its inputs, so there is nothing to preserve."""

    name = "TVM"

    def __init__(self, frontend: Frontend, compiler: Compiler) -> None:
        self.reference_name = frontend.reference_name
        self._frontend = frontend
        self._compiler = compiler
        self._others: list[Machine] = []  # for inputs that the first was not compiled for
        self._faults: list[Finding] = []  # a workaround may have to cure several
        self._compiling = threading.RLock()

    @property
    def notes(self) -> Sequence[str]:  # type: ignore[override]
        return self._frontend.notes

    @functools.cached_property
    def _example(self) -> tuple[Machine, list[Value]]:
        return self._compile(None)

    def _compile(self, call: Call | None) -> tuple[Machine, list[Value]]:
        try:
            conversion = self._frontend.convert(call)
            machine = Machine(conversion, self._compiler)
        except Error:
            if not self._frontend.fall_back():
                raise
            return self._compile(call)
        arguments = conversion.arguments(call)
        if arguments is None:
            raise Error("The inputs do not fit the exported model. Pass its shapes and dtypes.")
        return machine, arguments

    def _prepared(self, call: Call | None) -> tuple[Machine, list[Value]]:
        with self._compiling:
            if call is None:
                return self._example
            for machine in [self._example[0], *self._others]:
                if (arguments := machine.conversion.arguments(call)) is not None:
                    return machine, arguments
            machine, arguments = self._compile(call)
            self._others = [machine, *self._others[: _MACHINES_KEPT - 1]]
            return machine, arguments

    def run(self, call: Call | None, observer: Observer) -> Any:
        machine, arguments = self._prepared(call)
        return machine.conversion.outputs(machine.observed(arguments, observer))

    def reference(self, precise: bool = False) -> Results:
        return self._frontend.reference(precise)

    def reference_for(self, compiled: Results, own: Results) -> Reference:
        return self._frontend.reference_for(own)

    def plain(self) -> Results:
        machine, arguments = self._example
        return machine.conversion.results(machine.plain(arguments))

    def observed(self, observer: Observer) -> Results:
        machine, arguments = self._example
        return machine.conversion.results(machine.observed(arguments, observer))

    def earlier_stages(self, reference: Reference, wrong: Collection[str]) -> Iterator[Audit]:
        for audit in self._audits():
            self._faults += [f for f in audit.findings if f.mismatch.severity is Severity.MAJOR]
            yield audit

    def _audits(self) -> Iterator[Audit]:
        yield from self._frontend.earlier_stages()
        if self._frontend.is_imported:
            try:
                yield blame.audit_import(*self._example)
            except Error as error:
                yield Audit(blind_spots=[f"the module without optimizations: {first_line(error)}"])

    def blame(self, finding: Finding, budget: Budget) -> Finding:
        return blame.name_the_pass(finding, *self._example, budget)

    def fragments(self, finding: Finding) -> Iterator[Fragments]:
        code = self._compiler.code(self._example[0].compiled.passes)
        yield self._frontend.fragments(finding, self._compiler, code)

    def remedies(self, finding: Finding) -> Iterator[Remedy]:
        if finding.pass_name:
            text = f"with tvm.transform.PassContext(disabled_pass={[finding.pass_name]!r}):"
            compiler = self._compiler.asked_to_skip(finding.pass_name)
            yield Remedy("pass", text, functools.partial(self._results_with, compiler))
        groups = self._faulty_groups(finding)
        texts = (text for group in groups for text in self._frontend.other_imports(group))
        for text in dict.fromkeys(texts):
            yield Remedy("operation", text, functools.partial(self._results_of_pasting, text))
        if self._compiler.pipeline != "default":
            compiler = self._compiler.with_default_pipeline()
            text = 'relax_pipeline="default"'
            yield Remedy("backend", text, functools.partial(self._results_with, compiler))

    def _faulty_groups(self, finding: Finding) -> Iterator[Sequence[Operation]]:
        """What to work around: the likeliest suspects one by one, and then all that went wrong."""
        yield from ([op] for op in finding.suspects[:_SUSPECTS_TRIED_ALONE])
        faults = [finding, *self._faults]
        yield [fault.suspects[0] for fault in faults if fault.suspects]
        yield [op for fault in faults for op in fault.suspects[:_SUSPECTS_TRIED_ALONE]]

    def _results_of_pasting(self, text: str) -> Results:
        machine, arguments = self._example
        namespace = self._frontend.pasted_into()
        with importing():
            exec(text, namespace)  # what is verified is the very text that the user gets
        return machine.conversion.results(self._compiler.run(namespace["mod"], arguments))

    def _results_with(self, compiler: Compiler) -> Results:
        machine, arguments = self._example
        return machine.conversion.results(Machine(machine.conversion, compiler).plain(arguments))

    def close(self) -> None:
        vars(self).pop("_example", None)
        self._others = []
