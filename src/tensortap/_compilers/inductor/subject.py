"""A PyTorch model under Inductor."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from tensortap._compilers.dynamo.compiled import Compiled, run_once
from tensortap._compilers.dynamo.redirect import Backend
from tensortap._compilers.dynamo.subject import DynamoSubject
from tensortap._compilers.inductor import stages
from tensortap._compilers.inductor.compiler import (
    ObservedInductor,
    PlainInductor,
    refuse_unobservable,
)
from tensortap._core.experiments import Passes, UntriedWorkaround
from tensortap._core.findings import Finding
from tensortap._core.subject import Call


class InductorSubject(DynamoSubject):
    """A PyTorch model under `torch.compile` with its default back end."""

    name = plain_name = "inductor"
    plain_backend = PlainInductor
    stages = stages.STAGES
    lower_backends = ("aot_eager", "eager")

    def __init__(self, model: Any, call: Call, options: Mapping[str, Any], backward: bool) -> None:
        super().__init__(model, call, options, backward)
        self.instrumented = Compiled(self.model, self.keywords, self._observed_backend)
        refuse_unobservable(self.keywords.get("options") or {})

    def _observed_backend(self, settings: Mapping[str, Any]) -> Backend:
        return ObservedInductor(settings, self.observer.get, self.model.function)

    def recording_backend(self, settings: Mapping[str, Any]) -> Backend:
        return (self._observed_backend if self.model.surveyed.draws else PlainInductor)(settings)

    def passes(self, finding: Finding) -> Iterable[Passes]:
        def cures(off: Sequence[str] | None) -> bool:
            # The stage before the passes is known to be right.
            return off is None or not audit(stages.after_passes(self._without(off))).findings

        if finding.stage == "graph-pass":
            audit = self.stage_search.audit
            with stages.passes_that_act() as acting:
                audit(stages.after_passes({}))
            last_first = dict.fromkeys([*reversed(acting), *stages.GROUPS_OF_PASSES.values()])
            yield Passes("graph-pass", list(reversed(last_first)), cures)

    def workarounds(self, finding: Finding) -> Iterable[UntriedWorkaround]:
        if finding.passes:
            yield self._setting(self._without(finding.passes))
        if finding.stage == "codegen" and self.model.surveyed.coarsest:
            yield self._setting({"emulate_precision_casts": True})
        yield from super().workarounds(finding)

    def _without(self, passes: Sequence[str]) -> dict[str, Any]:
        groups = stages.GROUPS_OF_PASSES
        changes: dict[str, Any] = {key: False for key, name in groups.items() if name in passes}
        if single := [name for name in passes if name not in groups.values()]:
            already = self._options().get("disabled_passes")
            changes["disabled_passes"] = ",".join(filter(None, [already, *single]))
        return changes

    def _options(self) -> dict[str, Any]:
        """The user's settings as options, which torch.compile does not take beside a mode."""
        mode = self.keywords.get("mode") or "default"
        return {**torch._inductor.list_mode_options(mode), **(self.keywords.get("options") or {})}

    def _setting(self, changes: Mapping[str, Any]) -> UntriedWorkaround:
        options = self._options() | dict(changes)
        keywords = {**self.keywords, "mode": None, "options": options}
        shown = {key: x for key, x in options.items() if not callable(x)}
        return UntriedWorkaround(
            "pass",
            f"options={shown}",
            lambda: run_once(self.model, keywords, self.recording_backend),
        )
