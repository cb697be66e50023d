"""The entry point of the back end, and an ONNX model as its subject."""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from tensortap._backends import kind_of
from tensortap._backends.onnx_source.model import REFERENCE_NAME, OnnxModel, results_of
from tensortap._backends.onnxruntime.options import Options
from tensortap._backends.onnxruntime.runtime import Runtime, as_trial
from tensortap._core import frameworks
from tensortap._core.findings import Audit, Finding
from tensortap._core.observer import Observer
from tensortap._core.progress import Budget
from tensortap._core.results import Reference, Results
from tensortap._core.subject import Call, Fragments, Remedy, Subject


def open_subject(model: Any, call: Call, options: Mapping[str, Any], backward: bool) -> Subject:
    if kind_of(model) == "ONNX":
        return OnnxSubject(OnnxModel(model), call, Options.of(options))
    frameworks.require("torch")
    frameworks.require("onnxscript")
    from tensortap._backends.onnxruntime.from_torch.subject import TorchSubject

    return TorchSubject(model, call, Options.of(options))


class OnnxSubject(Subject):
    name = "ONNX Runtime"
    reference_name = REFERENCE_NAME
    preserving = staticmethod(as_trial)

    def __init__(self, model: OnnxModel, call: Call, options: Options) -> None:
        self._model = model
        self._runtime = Runtime(model, copy.deepcopy(model.feed(call)), options)

    @property
    def notes(self) -> Sequence[str]:  # type: ignore[override]
        return self._model.notes

    def run(self, call: Call | None, observer: Observer) -> Any:
        feed = self._runtime.feed if call is None else self._model.feed(call)
        outputs = self._runtime.run(feed, observer)
        return [outputs[name] for name in self._model.output_names]

    def reference(self, precise: bool = False) -> Results:
        return results_of(self._model.reference(self._runtime.feed, precise))

    def reference_for(self, compiled: Results, own: Results) -> Reference:
        draws, unshared = self._runtime.draws, self._runtime.why_unshared()
        if unshared or not draws.operations:
            return Reference(REFERENCE_NAME, own, self.reference, unshared=unshared)

        def run(precise: bool) -> Results:
            return results_of(self._model.reference(self._runtime.feed, precise, draws))

        return Reference(REFERENCE_NAME, run(False), run, shares_draws=True)

    def plain(self) -> Results:
        return results_of(self._runtime.plain())

    def observed(self, observer: Observer) -> Results:
        return results_of(self._runtime.observed(observer))

    def earlier_stages(self, reference: Reference, wrong: Collection[str]) -> Iterable[Audit]:
        return self._runtime.earlier_stages()

    def blame(self, finding: Finding, budget: Budget) -> Finding:
        return self._runtime.blame(finding, budget)

    def fragments(self, finding: Finding) -> Iterable[Fragments]:
        return [self._runtime.fragments(finding)]

    def remedies(self, finding: Finding) -> Iterable[Remedy]:
        return self._runtime.remedies(finding, results_of)

    def close(self) -> None:
        self._runtime.close()
