"""Telling a fault of an optimizer from one of a kernel, by turning optimizers off."""

from __future__ import annotations

import bisect
import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tensortap._backends.onnx_source.model import OnnxModel, results_of
from tensortap._backends.onnxruntime import optimizers
from tensortap._backends.onnxruntime.compiled import Compiled, run_plainly
from tensortap._backends.onnxruntime.options import UNOPTIMIZED, Options
from tensortap._core.errors import Error
from tensortap._core.findings import Finding
from tensortap._core.graph import Graph, Kernel
from tensortap._core.observer import Observer, Tap
from tensortap._core.progress import Budget
from tensortap._core.records import Value
from tensortap._numerics import results
from tensortap._numerics.judge import judge
from tensortap._observe.live import LiveValues


@dataclass(frozen=True)
class Passes:
    """The detail of a finding that these optimizers, turned off together, were seen to cure."""

    names: tuple[str, ...]


class Blame:
    def __init__(
        self, model: OnnxModel, feed: Mapping[str, Value], options: Options, finding: Finding
    ) -> None:
        self._model = model
        self._feed = feed
        self._options = options
        self._finding = finding
        self._cures: dict[Options, bool | None] = {}
        self._faulty = results_of(run_plainly(model, options, feed))

    def settle(self, budget: Budget) -> Finding:
        is_cure = self._is_cure(self._options.at_level(UNOPTIMIZED), budget)
        if not is_cure:
            is_kernels = is_cure is False and self._finding.stage is None
            return (
                dataclasses.replace(self._finding, stage="codegen") if is_kernels else self._finding
            )
        names = self._passes(budget)
        return dataclasses.replace(
            self._finding,
            stage="graph-pass",
            pass_name=optimizers.family(names) if names else None,
            detail=Passes(tuple(names)),
        )

    def _passes(self, budget: Budget) -> list[str]:
        """Those after which the fault first shows. An earlier one may only have paved the way."""

        def cured_without(names: Sequence[str]) -> bool:
            return bool(self._is_cure(self._options.without(names), budget))

        order = optimizers.IN_ORDER
        found: list[str] = []
        if not cured_without(order):
            return found
        # With one pass off, another may make the same mistake later.
        while not (found and cured_without(found)):
            last = bisect.bisect_left(
                range(len(order)), True, key=lambda i: not cured_without([*found, *order[i + 1 :]])
            )
            if last == len(order) or order[last] in found:
                return []
            found.append(order[last])
        return found

    def _is_cure(self, options: Options, budget: Budget) -> bool | None:
        """None where the model does not run with these options."""
        key = dataclasses.replace(options, providers=())
        if key not in self._cures:
            budget.spend_on("naming the pass: running with some optimizers off")
            try:
                self._cures[key] = self._changes_results(options) and self._is_right_there(options)
            except Error:  # some models run only once they are optimized
                self._cures[key] = None
        return self._cures[key]

    def _changes_results(self, options: Options) -> bool:
        actual = results_of(run_plainly(self._model, options, self._feed))
        return bool(results.differing(actual, self._faulty))

    def _is_right_there(self, options: Options) -> bool:
        """Judged at the suspects, so that another fault or a tie elsewhere does not count."""
        inspector = _Inspector(self._finding)
        with contextlib.closing(Compiled(self._model, options)) as compiled:
            compiled.run(self._feed, inspector)
        return inspector.is_right


class _Inspector(Observer, Tap):
    """Judges only the kernels that cover a finding's suspects."""

    def __init__(self, finding: Finding) -> None:
        self.is_right = True
        self._names = {name for op in finding.suspects for name in op.outputs}
        self._severity = finding.mismatch.severity

    def enter(self, graph: Graph, inputs: Mapping[str, Value]) -> Tap:
        self._kernels = [k for k in graph.kernels if not self._names.isdisjoint(k.producers)]
        self._live = LiveValues(graph, inputs, self._kernels)
        return self

    def step(self, kernel: Kernel, values: Mapping[str, Value], seconds: float | None) -> None:
        if kernel in self._kernels:
            judged = judge(kernel.operations, self._live.inputs_of(kernel), values)
            found = (d.mismatch for d in judged.deviations.values() if d.mismatch)
            self.is_right &= all(mismatch.severity < self._severity for mismatch in found)
        self._live.advance(kernel, values)
