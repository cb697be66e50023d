"""A PyTorch model as an AOTInductor package."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from tensortap._compilers.aoti import parts, workarounds
from tensortap._compilers.aoti.package import (
    Package,
    PackageOptions,
    compile_and_run,
    hidden_in_package,
)
from tensortap._compilers.inductor.subject import InductorSubject
from tensortap._convert.export_stages import audit_export
from tensortap._core.crashes import Crash, native
from tensortap._core.errors import Error
from tensortap._core.experiments import Failure, Fragments, Passes, UntriedWorkaround, execute
from tensortap._core.findings import Audit, Finding, Severity
from tensortap._core.graph import full_precision
from tensortap._core.observer import Observer
from tensortap._core.progress import announce
from tensortap._core.records import Stage
from tensortap._core.results import Fact, Reference, Results
from tensortap._core.subject import Call
from tensortap._core.text import listing
from tensortap._models.exported.export import export
from tensortap._models.exported.fragment import cutters_for_crash
from tensortap._models.exported.program import Exported
from tensortap._models.exported.workarounds import for_state
from tensortap._models.pytorch.model import TorchModel
from tensortap._numerics.pairing import Boundaries

_OTHER_STRIDES = (
    "The package was compiled for other strides than {name} has in this call, and does not check "
    "them. Lay it out as in the first call."
)


class AotiSubject(InductorSubject):
    """The plain program is a package. The same model under `torch.compile` stands in for it."""

    name = "AOTInductor"
    kernels_can_wait = False  # its stages are the stand-in's, which may not show the fault

    def __init__(self, model: Any, call: Call, options: Mapping[str, Any], backward: bool) -> None:
        if backward:
            raise Error("aoti computes no gradients. Leave out backward, or choose inductor.")
        self.options = PackageOptions.of(options)
        super().__init__(model, call, {"options": dict(self.options.inductor_configs)}, False)
        self._shipped: tuple[Exported, Package] | None = None
        self.earlier: list[Call] = []  # that have changed the state inside the package
        self.state: list[str] = []  # that the current call changes
        self._is_fault_its_own = False  # the stand-in does not show it

    @property
    def stand_in(self) -> str:
        return "the same model under torch.compile"

    @property
    def notes(self) -> Sequence[str]:
        note = f"Not compared: {listing(self.state)}, inside the package. A later call shows it."
        return [*self._notes, *[note] * bool(self.state)]

    @functools.cached_property
    def exported(self) -> Exported:
        """The program behind the package, with the state that the current call starts from."""
        if self._shipped and not self.earlier:
            self._shipped[0].turn_to(self.model)
            return self._shipped[0]
        announce("exporting")
        program = export(self.model, self.options.dynamic_shapes)
        return Exported(self.model, program, program)

    def package(self) -> Package:
        if self._shipped is None:
            exported = self.exported
            self._shipped = exported, Package.of(exported.program, self.model, self.options)
        return self._shipped[1]

    def plain(self) -> Results:
        return native.run(lambda: self.package().results(self.model, self.earlier))

    def reference(self, precise: bool = False) -> Results:
        results, is_hidden = super().reference(precise), hidden_in_package(self.model)
        self.state = [k for k, x in results.items() if is_hidden(k, x) and not isinstance(x, Fact)]
        return results

    def reference_for(self, compiled: Results, own: Results) -> Reference:
        whole = super().reference_for(compiled, own)
        return dataclasses.replace(whole, is_hidden=hidden_in_package(self.model))

    def carry_out(self, call: Call) -> None:
        if self.state:
            self.earlier.append(self.model.call)
        self.model.invoke(self.model.function, call)

    def follow(self, model: TorchModel) -> None:
        super().follow(model)
        vars(self).pop("exported", None)
        self._is_fault_its_own = False
        if self._shipped and not self._shipped[0].accepts(model.call):
            self._shipped, self.earlier = None, []
            self.note("Some calls did not fit the package before them, and got one of their own.")

    def without_earlier_calls(self) -> Results | None:
        return self._compiled(self.options) if self.earlier else None

    def _compiled(self, options: PackageOptions, program: Any = None) -> Results:
        return compile_and_run(self.model, options, program or self.exported.program)

    def observable(self) -> Callable[..., Any]:
        if self.options.dynamic_shapes:
            for name, tensor in self.exported.tensors().items():
                for axis, size in enumerate(getattr(self.exported.examples[name], "shape", ())):
                    if isinstance(size, torch.SymInt):
                        torch._dynamo.maybe_mark_dynamic(tensor, axis)
        return super().observable()

    def observed(self, observer: Observer) -> Results:
        results = super().observed(observer)
        self.why_uncompiled = None  # the package is compiled all the same
        return results

    def as_one_step(self, observer: Observer) -> None:
        self._is_fault_its_own = True
        exported = self.exported
        values, inputs = exported.values_in(self.plain()), {**exported.weights, **exported.inputs()}
        Boundaries(exported.source, [list(values)], full_precision).report(inputs, values, observer)

    def earlier_stages(self, reference: Reference, wrong: Collection[str]) -> Iterator[Audit]:
        yield (audit := audit_export(self.exported))
        if audit.findings:
            self._is_fault_its_own = True
        elif not self._is_fault_its_own:
            yield from super().earlier_stages(reference, wrong)

    def stage_of(self, crash: Crash) -> Stage | None:
        self._is_fault_its_own = True
        with contextlib.suppress(Crash):
            self._is_fault_its_own = bool(crash.stage) or not crash.recurs_in(super().plain)
        return crash.stage if self._is_fault_its_own else super().stage_of(crash)

    def attributed(self, finding: Finding) -> Finding:
        if finding.suspects or finding.lines or finding.crash:
            return finding
        if self._shipped and (name := _with_other_strides(self._shipped[0], self.model.call)):
            return dataclasses.replace(finding, cause=_OTHER_STRIDES.format(name=name))
        findings = parts.audit_with_all_outputs(self.exported, self.options).findings
        major = (x.suspects for x in findings if x.mismatch.severity is Severity.MAJOR)
        writers = self.exported.writers_of_state() if self.earlier else ()
        return dataclasses.replace(finding, suspects=next(major, writers))

    def passes(self, finding: Finding, failure: Failure | None) -> Iterable[Passes]:
        """They are tried under `torch.compile`, which says nothing of a crash that it lacks."""
        return () if finding.crash and self._is_fault_its_own else super().passes(finding, failure)

    def fragments(self, finding: Finding) -> Iterable[Fragments]:
        if finding.needs_earlier_calls or finding.cause:  # a fragment is compiled for its call
            return
        fields = vars(self.runner_for(finding))
        as_package = parts.PackageRunner(**fields, options=self.options)
        if not self._is_fault_its_own:
            runner = parts.StandInRunner(**fields, as_package=as_package)
            yield from self.fragments_under(runner, finding)
        if crash := finding.crash:
            captured = None if crash.stage == "conversion" else self.exported
            for cutter in cutters_for_crash(self.model, captured, finding):
                yield parts.CrashingParts(cutter, self.options, crash)
        yield from self.fragments_under(as_package, finding)

    def workarounds(self, finding: Finding) -> Iterable[UntriedWorkaround]:
        if finding.crash:
            yield from for_state(self.model, lambda model: compile_and_run(model, self.options))
        if finding.crash and finding.stage == "conversion":
            yield UntriedWorkaround("pass", "torch.export.export(..., strict=True)", self._strictly)
        # Without the earlier calls, any new package would be right.
        if not (finding.needs_earlier_calls or finding.cause or finding.stage == "conversion"):
            yield from self.settings_to_try(finding)
            for text in workarounds.edits(self.exported, finding):
                yield UntriedWorkaround("operation", text, functools.partial(self._edited, text))
        yield UntriedWorkaround("backend", "# Run the model in eager PyTorch.", self.reference)

    def _setting(self, changes: Mapping[str, Any]) -> UntriedWorkaround:
        options = self.options.with_configs(changes)
        shown = {key: x for key, x in options.inductor_configs.items() if not callable(x)}
        return UntriedWorkaround(
            "pass", f"inductor_configs={shown}", lambda: self._compiled(options)
        )

    def _strictly(self) -> Results:
        return self._compiled(self.options, export(self.model, self.options.dynamic_shapes, True))

    def _edited(self, text: str) -> Results:
        names = execute(text, program=copy.deepcopy(self.exported.program))
        return self._compiled(self.options, names["program"])


def _with_other_strides(exported: Exported, call: Call) -> str | None:
    tensors = {name: x for name, x in exported.tensors(call).items() if torch.is_tensor(x)}
    examples = exported.examples
    return next(
        (k for k, x in tensors.items() if x.is_contiguous() != examples[k].is_contiguous()), None
    )
