"""A PyTorch model under Inductor."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import torch

from tensortap._backends.dynamo.compiled import Compiled, run_once
from tensortap._backends.dynamo.redirect import Backend
from tensortap._backends.dynamo.subject import DynamoSubject
from tensortap._backends.inductor import rungs
from tensortap._backends.inductor.compiler import (
    ObservedInductor,
    PlainInductor,
    refuse_unobservable,
)
from tensortap._core.errors import Error
from tensortap._core.findings import Finding
from tensortap._core.progress import Budget
from tensortap._core.subject import Call, Remedy, Subject


def open_subject(model: Any, call: Call, options: Mapping[str, Any], backward: bool) -> Subject:
    return _InductorSubject(model, call, options, backward)


class _InductorSubject(DynamoSubject):
    name = plain_name = "inductor"
    plain_backend = PlainInductor
    rungs = rungs.RUNGS
    lower_backends = ("aot_eager", "eager")

    def __init__(self, model: Any, call: Call, options: Mapping[str, Any], backward: bool) -> None:
        super().__init__(model, call, options, backward)
        self.instrumented = Compiled(self.model, self.keywords, self._observed_backend)
        refuse_unobservable(self.keywords.get("options") or {})

    def _observed_backend(self, settings: Mapping[str, Any]) -> Backend:
        return ObservedInductor(settings, self.audience.current, self.model.function)

    def recording_backend(self, settings: Mapping[str, Any]) -> Backend:
        return (self._observed_backend if self.model.surveyed.draws else PlainInductor)(settings)

    def blame(self, finding: Finding, budget: Budget) -> Finding:
        if finding.stage != "graph-pass":
            return finding
        budget.spend_on("listing the passes that change the graph")
        with rungs.passes_that_act() as acting:
            self.ladder.audit(rungs.after_passes({}))
        # Last first: without an earlier pass, the faulty one may merely find nothing to match.
        for name in [*dict.fromkeys(reversed(acting)), *rungs.GROUPS_OF_PASSES.values()]:
            budget.spend_on(f"trying without {name}")
            with suppress(Error):  # the pipeline cannot do without this one
                if not self.ladder.audit(rungs.after_passes(self._without(name))).findings:
                    return dataclasses.replace(finding, pass_name=name)
        return finding

    def remedies(self, finding: Finding) -> Iterable[Remedy]:
        if finding.pass_name:
            yield self._setting(self._without(finding.pass_name))
        if finding.stage == "codegen" and self.model.surveyed.coarsest:
            yield self._setting({"emulate_precision_casts": True})
        yield from super().remedies(finding)

    def _without(self, pass_name: str) -> dict[str, Any]:
        for setting, group in rungs.GROUPS_OF_PASSES.items():
            if group == pass_name:
                return {setting: False}
        already = self._options().get("disabled_passes")
        return {"disabled_passes": f"{already},{pass_name}" if already else pass_name}

    def _options(self) -> dict[str, Any]:
        """The user's settings as options, which torch.compile does not take beside a mode."""
        mode = self.keywords.get("mode") or "default"
        return {**torch._inductor.list_mode_options(mode), **(self.keywords.get("options") or {})}

    def _setting(self, changes: Mapping[str, Any]) -> Remedy:
        options = self._options() | dict(changes)
        keywords = {**self.keywords, "mode": None, "options": options}
        shown = {key: x for key, x in options.items() if not callable(x)}
        return Remedy(
            "pass",
            f"options={shown}",
            lambda: run_once(self.model, keywords, self.recording_backend),
        )
