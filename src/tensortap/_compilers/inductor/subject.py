"""A PyTorch model under Inductor."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch._inductor import config, cpu_vec_isa

from tensortap._compilers.dynamo.compiled import Compiled, run_once
from tensortap._compilers.dynamo.fragments.runner import PythonFragments
from tensortap._compilers.dynamo.redirect import Backend
from tensortap._compilers.dynamo.subject import DynamoSubject
from tensortap._compilers.inductor import stages
from tensortap._compilers.inductor.compiler import (
    IN_PYTHON,
    NO_CUDA_GRAPHS,
    ObservedInductor,
    PlainInductor,
    refuse_unobservable,
)
from tensortap._core.crashes import native
from tensortap._core.experiments import Failure, Passes, UntriedWorkaround
from tensortap._core.findings import Audit, Finding
from tensortap._core.results import Reference
from tensortap._core.subject import Call
from tensortap._numerics.comparison import Comparison

_GRAPHS = "cudagraphs"
# The settings under which kernels are not launched from Python, with their names as passes.
_LAUNCHERS = {**dict.fromkeys(NO_CUDA_GRAPHS, _GRAPHS), **{key: key for key in IN_PYTHON}}
_AS_EAGER_ROUNDS = {"emulate_precision_casts": True}


class InductorSubject(DynamoSubject):
    """A PyTorch model under `torch.compile` with its default back end."""

    name = plain_name = "inductor"
    plain_backend = PlainInductor
    stages = stages.STAGES
    lower_backends = ("aot_eager", "eager")

    def __init__(self, model: Any, call: Call, options: Mapping[str, Any], backward: bool) -> None:
        super().__init__(model, call, options, backward)
        self.instrumented = Compiled(self.history, self.keywords, self._observed_backend)
        refuse_unobservable({**(self.keywords.get("options") or {}), **IN_PYTHON})
        self._wrappers: dict[str, bool] = {}  # those that were asked for, as turned off
        if native.rehearses:  # or each fork would probe the CPU anew, which takes seconds
            cpu_vec_isa.pick_vec_isa()

    def _observed_backend(self, settings: Mapping[str, Any]) -> Backend:
        asked = (key for key in IN_PYTHON if settings.get(key, getattr(config, key)))
        self._wrappers.update(dict.fromkeys(asked, False))
        in_python = {**settings, **IN_PYTHON}
        return ObservedInductor(in_python, self.observer.get, lambda: self.model.function)

    @property
    def stand_in(self) -> str | None:
        return f"a compile without {' and '.join(self._wrappers)}" if self._wrappers else None

    def recording_backend(self, settings: Mapping[str, Any]) -> Backend:
        return (self._observed_backend if self.model.surveyed.draws else PlainInductor)(settings)

    def earlier_stages(self, reference: Reference, wrong: Collection[str]) -> Iterator[Audit]:
        yield from super().earlier_stages(reference, wrong)
        for name in [*self._wrappers, *[_GRAPHS] * self.plainly_compiled.has_cuda_graphs]:
            yield self._audit_launches(name, reference, wrong)

    def _audit_launches(self, name: str, reference: Reference, wrong: Collection[str]) -> Audit:
        """With the same kernels launched from Python, the results must be no better."""
        without = run_once(self.history, self._keywords_with(self._without([name])), PlainInductor)
        doubted = {found.name for found in Comparison(without, reference).far}
        replayed = Comparison(self.plain(), reference)
        for found in replayed.far:
            is_new = found.name in wrong and found.name not in doubted
            if is_new and not (replayed.is_allowed(found) or replayed.doubt):
                finding = Finding("codegen", replayed.mismatch(found), (), result=found.name)
                return Audit(findings=[replace(finding, pass_name=name, passes=(name,))])
        return Audit()

    def passes(self, finding: Finding, failure: Failure | None) -> Iterable[Passes]:
        if not (finding.stage == "graph-pass" or (finding.crash and finding.stage is None)):
            return
        fragments = failure and failure.fragments
        alone = None
        if failure and isinstance(fragments, PythonFragments):
            alone = fragments.prober(failure.operations)

        def is_right(changes: Mapping[str, Any]) -> bool:
            stage = stages.after_passes(changes)
            # A crash may need the lowering, which a wrong value after the passes does not.
            make = functools.partial(_changed, changes) if finding.crash else stage.make
            if alone:
                return alone(make)
            if finding.crash:
                run = functools.partial(run_once, self.history, self.keywords, make)
                return not finding.crash.recurs_in(run)
            return not self.stage_search.audit(stage).findings

        def cures(off: Sequence[str] | None) -> bool:
            if off is None and not finding.crash:  # the stage before the passes was right
                return True
            return is_right(self._without(off or list(stages.GROUPS_OF_PASSES.values())))

        with stages.passes_that_act() as acting:
            is_right_with_all = is_right({})
        if not is_right_with_all:
            last_first = dict.fromkeys([*reversed(acting), *stages.GROUPS_OF_PASSES.values()])
            yield Passes("graph-pass", list(reversed(last_first)), cures)
        elif alone:  # the fragment goes wrong only once it is lowered
            yield from self.passes(finding, None)

    def workarounds(self, finding: Finding) -> Iterable[UntriedWorkaround]:
        yield from self.settings_to_try(finding)
        yield from super().workarounds(finding)

    def settings_to_try(self, finding: Finding) -> Iterator[UntriedWorkaround]:
        if finding.passes:
            yield self._setting(self._without(finding.passes))
        if finding.stage == "codegen" and self.model.surveyed.coarsest:
            yield replace(self._setting(_AS_EAGER_ROUNDS), may_cure=_is_from_rounding)

    def _without(self, passes: Sequence[str]) -> dict[str, Any]:
        groups = {**stages.GROUPS_OF_PASSES, **_LAUNCHERS}
        changes: dict[str, Any] = {key: False for key, name in groups.items() if name in passes}
        if single := [name for name in passes if name not in groups.values()]:
            already = self._options().get("disabled_passes")
            changes["disabled_passes"] = ",".join(filter(None, [already, *single]))
        return changes

    def _options(self) -> dict[str, Any]:
        """The user's settings as options, which torch.compile does not take beside a mode."""
        mode = self.keywords.get("mode") or "default"
        return {**torch._inductor.list_mode_options(mode), **(self.keywords.get("options") or {})}

    def _keywords_with(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        return {**self.keywords, "mode": None, "options": self._options() | dict(changes)}

    def _setting(self, changes: Mapping[str, Any]) -> UntriedWorkaround:
        keywords = self._keywords_with(changes)
        shown = {key: x for key, x in keywords["options"].items() if not callable(x)}
        return UntriedWorkaround(
            "pass",
            f"options={shown}",
            lambda: run_once(self.history, keywords, self.recording_backend),
        )


def _is_from_rounding(failure: Failure) -> bool:
    if not isinstance(failure.fragments, PythonFragments):
        return True
    return failure.fragments.prober(failure.operations)(
        functools.partial(_changed, _AS_EAGER_ROUNDS)
    )


def _changed(changes: Mapping[str, Any], settings: Mapping[str, Any]) -> Backend:
    return PlainInductor({**settings, **changes})
