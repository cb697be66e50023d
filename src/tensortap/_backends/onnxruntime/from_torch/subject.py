"""A PyTorch model under ONNX Runtime, judged against eager PyTorch."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from tensortap._backends.exported.program import Exported
from tensortap._backends.exported.reference import kept, reference_for
from tensortap._backends.onnxruntime.from_torch import draws, fragments, remedies
from tensortap._backends.onnxruntime.from_torch.conversion import Conversion
from tensortap._backends.onnxruntime.from_torch.stages import audit_conversion
from tensortap._backends.onnxruntime.options import Options
from tensortap._backends.onnxruntime.runtime import as_trial
from tensortap._backends.pytorch.model import TorchModel
from tensortap._core.findings import Audit, Finding
from tensortap._core.observer import Observer
from tensortap._core.progress import Budget, announce
from tensortap._core.results import Reference, Results
from tensortap._core.subject import Call, Fragments, Remedy, Subject
from tensortap._core.text import listing

_MOST_OTHER_SHAPES = 4


class TorchSubject(Subject):
    name = "ONNX Runtime"
    reference_name = "eager PyTorch"
    preserving = staticmethod(as_trial)

    def __init__(self, model: Any, call: Call, options: Options) -> None:
        self._model = TorchModel(model, call)
        self._options = options
        self._state: list[str] = []
        # An export is good for one set of shapes. One that is pushed out removes its own files.
        self._for_other_shapes: deque[Conversion] = deque(maxlen=_MOST_OTHER_SHAPES)

    @functools.cached_property
    def _conversion(self) -> Conversion:
        announce("exporting to ONNX")
        return Conversion(self._model, self._options)

    @functools.cached_property
    def _unoptimized(self) -> Conversion:
        announce("exporting to ONNX without the optimizer")
        return Conversion(self._model, self._options, optimize=False)

    @property
    def notes(self) -> list[str]:  # type: ignore[override]
        state = (
            f"Not compared: the model changes {listing(self._state)}, but an ONNX model keeps no "
            "state and changes no input."
        )
        return [*([state] if self._state else []), *self._conversion.onnx.notes]

    def run(self, call: Call | None, observer: Observer) -> Any:
        conversion = self._conversion if call is None else self._conversion_for(call)
        feed = conversion.runtime.feed if call is None else conversion.feed(call)
        return conversion.outputs(conversion.runtime.run(feed, observer))

    def _conversion_for(self, call: Call) -> Conversion:
        for conversion in (self._conversion, *self._for_other_shapes):
            if self._model.exported or conversion.exported.accepts(call):
                return conversion
        conversion = Conversion(self._model, self._options, call)
        self._for_other_shapes.append(conversion)
        return conversion

    def reference(self, precise: bool = False) -> Results:
        results = self._model.reference(precise)
        outputs = self._conversion.result_names()
        self._state = [name for name in results if name not in outputs]
        return kept(results, outputs.__contains__)

    def reference_for(self, compiled: Results, own: Results) -> Reference:
        runtime, outputs = self._conversion.runtime, self._conversion.result_names()
        shared = [] if runtime.why_unshared() else list(draws.for_eager(runtime.draws))
        return reference_for(self._model, own, outputs.__contains__, shared)

    def plain(self) -> Results:
        return self._conversion.results(self._conversion.runtime.plain())

    def observed(self, observer: Observer) -> Results:
        return self._conversion.results(self._conversion.runtime.observed(observer))

    def earlier_stages(self, reference: Reference, wrong: Collection[str]) -> Iterator[Audit]:
        yield from audit_conversion(self._conversion, lambda: self._unoptimized)
        yield from self._conversion.runtime.earlier_stages()

    def blame(self, finding: Finding, budget: Budget) -> Finding:
        if isinstance(finding.detail, Exported):
            return finding
        return self._conversion.runtime.blame(finding, budget)

    def fragments(self, finding: Finding) -> Iterable[Fragments]:
        if isinstance(finding.detail, Exported):
            return fragments.for_exporter(finding.detail, finding.suspects, self._options)
        return [self._conversion.runtime.fragments(finding)]

    def remedies(self, finding: Finding) -> Iterable[Remedy]:
        if isinstance(finding.detail, Exported):
            return remedies.for_exporter(
                finding.detail, finding, self._options, lambda: self._unoptimized
            )
        return self._conversion.runtime.remedies(finding, self._conversion.results)

    def close(self) -> None:
        made = [vars(self).pop(name, None) for name in ("_conversion", "_unoptimized")]
        for conversion in filter(None, [*made, *self._for_other_shapes]):
            conversion.close()
