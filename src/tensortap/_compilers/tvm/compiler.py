"""TVM as a `Compiler`."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence

from tensortap._compilers.tvm import definitions, support
from tensortap._compilers.tvm.builder import KERNEL_PASSES, BuildCrash, Builder, optional
from tensortap._compilers.tvm.from_relax import RelaxModel
from tensortap._compilers.tvm.imported import Imported, importing
from tensortap._compilers.tvm.plan import in_own_dtype
from tensortap._compilers.tvm.vm_runner import VmRunner
from tensortap._core.errors import Error, first_line
from tensortap._core.experiments import Code, Scope, UntriedWorkaround, execute
from tensortap._core.findings import Audit, Finding, Severity
from tensortap._core.graph import Operation
from tensortap._core.model import Compiler, Executable, Feed, Model, Outputs
from tensortap._core.observer import Observer
from tensortap._core.records import Stage, Value
from tensortap._core.subject import Call
from tensortap._numerics.audit import Auditor

_SUSPECTS_TRIED_ALONE = 3


@dataclasses.dataclass(frozen=True)
class TvmCompiler(Compiler):
    """TVM's importers, passes and VM."""

    builder: Builder
    name = "TVM"
    precision = staticmethod(in_own_dtype)

    @staticmethod
    def of(options: Mapping[str, object]) -> TvmCompiler:
        support.require_basics()
        return TvmCompiler(Builder.of(options))

    def own_model(self, model: object, call: Call) -> Model:
        return RelaxModel(model, call, self.builder.for_reference())

    def compile(self, model: Model, feed: Feed) -> Executable:
        return _Executable(self, model, feed)

    def without(self, passes: Sequence[str]) -> TvmCompiler:
        return TvmCompiler(self.builder.without(passes))

    def unoptimized(self) -> TvmCompiler:
        return TvmCompiler(self.builder.unoptimized())


def _imports(model: Model, feed: Feed) -> Sequence[Imported]:
    """The ways to import a model, best first. Each format needs another framework."""
    if isinstance(model, RelaxModel):
        return [model.imported]
    if model.format == "ONNX":
        from tensortap._compilers.tvm import from_onnx

        return from_onnx.imports(model, feed)
    from tensortap._compilers.tvm.from_torch import ImportedProgram

    return [ImportedProgram(model)]


class _Executable(Executable):
    def __init__(self, compiler: TvmCompiler, model: Model, feed: Feed) -> None:
        self.compiler, self._builder, self._model = compiler, compiler.builder, model
        self._imports = _imports(model, feed)
        # Those of the last attempt to build.
        self._imported = self._imports[0]
        self._passes: Sequence[str] = ()

    @functools.cached_property
    def _runner(self) -> VmRunner:
        *preferred, last = self._imports
        for imported in preferred:
            with contextlib.suppress(Error):  # the last attempt says why it was needed
                return self._build(imported)
        return self._build(last)

    def _build(self, imported: Imported) -> VmRunner:
        self._imported, self.notes = imported, imported.notes
        imported.load()
        try:
            runner = VmRunner(imported, self._builder)
        except BuildCrash as crash:
            self._passes = crash.passes
            raise
        self._passes = runner.built.passes
        return runner

    @property
    def _example(self) -> list[Value]:
        return self._imported.arguments(self._model.feed)

    def fits(self, feed: Feed) -> bool:
        return self._runner.imported.fits(feed)

    def plain(self, feed: Feed) -> Outputs:
        imported = self._runner.imported
        return imported.outputs(self._runner.plain(imported.arguments(feed)))

    def observed(self, feed: Feed, observer: Observer) -> Outputs:
        imported = self._runner.imported
        return imported.outputs(self._runner.observed(imported.arguments(feed), observer))

    def audits(self, feed: Feed) -> Iterator[Audit]:
        if self._imported.has_importer:
            try:
                yield self._audit_import()
            except Error as error:
                yield Audit(blind_spots=[f"the module without optimizations: {first_line(error)}"])

    def _audit_import(self) -> Audit:
        """What is wrong unoptimized is the importer's fault, unless a kernel disobeys Relax."""
        bare = VmRunner(self._imported, self._builder.unoptimized())
        auditor, operators = Auditor("conversion"), Auditor()
        bare.observed(self._example, auditor)
        audit = auditor.audit
        if audit.findings:
            bare.observed(self._example, operators, definitions.origins)
        serious = (Severity.MINOR, Severity.MAJOR)
        wrong = (x.step for x in operators.audit.findings if x.mismatch.severity in serious)
        disobedient = [audit.rows[step.index].step for step in wrong if step]

        def staged(finding: Finding) -> Finding:
            own = finding.step
            assert own is not None
            if any(x is own or x.name.rpartition(".")[0] in own.values for x in disobedient):
                return dataclasses.replace(finding, stage="codegen")
            return finding

        return dataclasses.replace(audit, findings=list(map(staged, audit.findings)))

    def passes(self) -> Mapping[Stage, Sequence[str]]:
        return {"graph-pass": optional(self._passes), "codegen": KERNEL_PASSES}

    def workarounds(self, faults: Sequence[Finding]) -> Iterator[UntriedWorkaround]:
        def setting(scope: Scope, text: str, builder: Builder) -> UntriedWorkaround:
            def run() -> Outputs:
                return self._imported.outputs(
                    VmRunner(self._imported, builder).plain(self._example)
                )

            return UntriedWorkaround(scope, text, run)

        if passes := list(faults[0].passes):
            text = f"with tvm.transform.PassContext(disabled_pass={passes!r}):"
            yield setting("pass", text, self._builder.asked_to_skip(passes))
        texts = (x for group in _faulty_groups(faults) for x in self._imported.other_imports(group))
        for text in dict.fromkeys(texts):
            yield UntriedWorkaround("operation", text, functools.partial(self._pasted, text))
        if self._builder.pipeline != "default":
            text = 'relax_pipeline="default"'
            yield setting("backend", text, self._builder.with_default_pipeline())

    def _pasted(self, text: str) -> Outputs:
        with importing():
            module = execute(text, **self._imported.pasted_into())["mod"]
        return self._imported.outputs(self._builder.run(module, self._example))

    def code(self) -> tuple[Code, Code]:
        lines = self._builder.code(self._passes)
        building = Code(lines, ["import tvm", "from tvm import relax"], [support.VERSION])
        return self._imported.importing + building, self._imported.running


def _faulty_groups(faults: Sequence[Finding]) -> Iterator[Sequence[Operation]]:
    """What to work around: the likeliest suspects one by one, and then all that went wrong."""
    yield from ([op] for op in faults[0].suspects[:_SUSPECTS_TRIED_ALONE])
    yield [fault.suspects[0] for fault in faults if fault.suspects]
    yield [op for fault in faults for op in fault.suspects[:_SUSPECTS_TRIED_ALONE]]
