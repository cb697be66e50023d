"""ONNX Runtime's part in a check: one ONNX model on one feed, wherever the model came from."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar

from tensortap._backends.onnx_source.draws import Draws
from tensortap._backends.onnx_source.fragments import Compiler, OnnxFragments
from tensortap._backends.onnx_source.model import OnnxModel
from tensortap._backends.onnxruntime import narrow_products, sessions
from tensortap._backends.onnxruntime.blame import Blame
from tensortap._backends.onnxruntime.compiled import Compiled, run_plainly
from tensortap._backends.onnxruntime.options import Options
from tensortap._backends.onnxruntime.remedies import Remedies
from tensortap._backends.onnxruntime.stages import audit_values
from tensortap._core.findings import Audit, Finding
from tensortap._core.observer import Observer, Together
from tensortap._core.progress import Budget
from tensortap._core.records import Value
from tensortap._core.results import Results
from tensortap._core.subject import Call, Fragments, Remedy

_is_trial = ContextVar("is_trial", default=False)


@contextlib.contextmanager
def as_trial(call: Call | None) -> Iterator[Call | None]:
    """The `preserving` of a subject. All that a run changes is where the random nodes are."""
    token = _is_trial.set(True)
    try:
        yield call
    finally:
        _is_trial.reset(token)


class Runtime:
    def __init__(self, model: OnnxModel, feed: Mapping[str, Value], options: Options) -> None:
        self.model = model
        self.feed = feed
        self.options = options
        self.draws: Draws  # once it has been observed

    @functools.cached_property
    def compiled(self) -> Compiled:
        return Compiled(self.model, self.options)

    def run(self, feed: Mapping[str, Value], observer: Observer) -> dict[str, Value]:
        return self.compiled.run(feed, observer, afresh=_is_trial.get())

    def plain(self) -> dict[str, Value]:
        return run_plainly(self.model, self.options, self.feed)

    def observed(self, observer: Observer) -> dict[str, Value]:
        """The outputs of a run, whose random numbers are then in `draws`."""
        self.draws = Draws(self.model.source)
        both = Together(self.draws, observer) if self.draws.operations else observer
        return self.compiled.run(self.feed, both)

    def why_unshared(self) -> str | None:
        """Why a reference cannot have the random numbers of a plain run, if it cannot."""
        for op in self.draws.operations:
            if self.draws.drawn_by(op) is None or not self.compiled.keeps_draws:
                return f"the random numbers of {op.kind} ({op.outputs[0]}) cannot be shared"
        return None

    def earlier_stages(self) -> Iterator[Audit]:
        """Judge the precision that the optimizers gave up, and the outputs that they computed."""
        yield narrow_products.audit(self.model, self.feed, self.compiled.graph.kernels)
        if folded := self.compiled.folded:
            names = [name for name in self.model.source.producers if name in folded]
            inputs = self.model.with_defaults(self.feed)
            yield audit_values(
                "graph-pass", self.model.source, inputs, names, map(folded.get, names)
            )

    def blame(self, finding: Finding, budget: Budget) -> Finding:
        return Blame(self.model, self.feed, self.options, self._in_the_model(finding)).settle(
            budget
        )

    def _in_the_model(self, finding: Finding) -> Finding:
        """Put a fault in a node that the runtime added down to the operations that it serves."""
        own = self.model.source.producers
        if any(op.outputs[0] in own for op in finding.suspects) or finding.step is None:
            return finding
        served = self.compiled.kernel_served_by(finding.step.index)
        suspects = [op for op in reversed(served.shown_operations) if op.outputs[0] in own]
        return dataclasses.replace(finding, suspects=tuple(suspects) or finding.suspects)

    def fragments(self, finding: Finding) -> Fragments:
        compiler = Compiler(
            lambda model, feed: sessions.Session(model, self.options).run(feed),
            ["import onnxruntime"],
            [*self.options.code("model.SerializeToString()"), "outputs = session.run(None, feed)"],
            sessions.VERSION,
        )
        return OnnxFragments(self.model, self.feed, finding.suspects, compiler)

    def remedies(
        self, finding: Finding, as_results: Callable[[Mapping[str, Value]], Results]
    ) -> Iterator[Remedy]:
        return Remedies(self.model, self.feed, self.options, as_results).narrowest_first(finding)

    def close(self) -> None:
        if compiled := vars(self).pop("compiled", None):
            compiled.close()
