"""The observer that judges every step of a run, and follows how differences accumulate."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence

from tensortap._core import arrays
from tensortap._core.findings import Audit, Drift, Finding, Mismatch, Row, Severity
from tensortap._core.graph import Graph, Kernel, Operation, Source, outside_inputs
from tensortap._core.observer import Observer, Tap
from tensortap._core.precision import FLOAT32_ROUNDOFF
from tensortap._core.records import Stage, Step, Value
from tensortap._core.replay import RANDOM, replay
from tensortap._numerics import measure
from tensortap._numerics.allowance import Deviation
from tensortap._numerics.following import Alongside, Sampled
from tensortap._numerics.judge import Judgement, cause_of, judge
from tensortap._numerics.picture import picture
from tensortap._observe.live import LiveValues
from tensortap._observe.numbering import Labels, Numbering

_COVERED_LATER = "holds no value of the model; its work is judged in the steps that use it"
_NOT_AS_WRITTEN = Mismatch(
    "in that the graph returns numbers for it that are not the computed ones"
)


class Auditor(Observer):
    """The observer that fills `audit` for one call. Its findings are put down to `stage`.

    If it `follows`, it finds the drifts and the accumulated errors: from the `samples` of an
    earlier reference run, or else from one that goes alongside.
    """

    def __init__(
        self,
        stage: Stage | None = "codegen",
        follows: bool = True,
        samples: Mapping[str, Value] | None = None,
    ) -> None:
        self.audit = Audit()
        self.stage: Stage | None = stage
        self.follows, self.samples = follows, samples
        # It gets each kernel of the next graph that is plainly wrong, and what that has read.
        self.on_fault: Callable[[Kernel, Mapping[str, Value]], None] | None = None
        self._numbering = Numbering()

    def enter(self, graph: Graph, inputs: Mapping[str, Value]) -> Tap:
        live = LiveValues(graph, inputs, graph.kernels)
        labels = self._numbering.enter(graph)
        return _AuditTap(self, labels, live, graph)


class _AuditTap(Tap):
    def __init__(self, auditor: Auditor, labels: Labels, live: LiveValues, graph: Graph) -> None:
        self._graph = graph
        # For each returned value: its checksum as written, and the finding if that changes.
        self._written: dict[str, tuple[object, Finding]] = {}
        self._audit = auditor.audit
        self._stage: Stage | None = auditor.stage
        self._follows, self._on_fault = auditor.follows, auditor.on_fault
        self._labels = labels
        self._live = live
        self._drifts: dict[str, Drift] = {}
        self._findings: dict[str, int] = {}  # by their positions in the audit
        samples = auditor.samples
        self._reference = Sampled(samples) if samples else Alongside(live, self._findings)
        # The rows of kernels that compute a part of an operation which is yet to be judged.
        self._parts: dict[Operation, list[int]] = {}

    def refresh(self, values: Mapping[str, Value]) -> None:
        self._live.keep(values)
        self._reference.forget(values)

    def step(self, kernel: Kernel, values: Mapping[str, Value], seconds: float | None) -> None:
        step = self._labels.next_step(kernel)
        inputs = self._live.inputs_of(kernel)
        judgement = judge(kernel.operations, inputs, values, self._graph.precision)
        self._audit.reduced += judgement.reduced
        finding = self._note_finding(kernel, step, judgement)
        if self._on_fault and finding and finding.mismatch.severity is Severity.MAJOR:
            self._on_fault(kernel, inputs)
        self._audit.overflow = self._audit.overflow or judgement.overflow
        accumulated = self._follow(kernel, step, inputs, judgement) if self._follows else None
        self._audit.rows.append(self._row(kernel, step, judgement.observed, judgement, accumulated))
        self._settle_parts(kernel)
        self._note_returned(kernel, step, {**inputs, **values} if self._graph.returned else {})
        self._live.advance(kernel, values)
        self._reference.forget(name for name in kernel.reads if not self._live.is_needed(name))

    def _note_returned(self, kernel: Kernel, step: Step, seen: Mapping[str, Value]) -> None:
        if any(op.nature == "opaque" for op in kernel.operations):  # it may still be writing
            return
        for name in self._graph.returned & kernel.producers.keys() - self._written.keys():
            views = () if name in seen else Source(kernel.operations).behind([name], seen)
            if arrays.is_array(value := replay(views, seen, {}).values.get(name)):
                suspects = tuple(reversed(views)) or (kernel.producers[name],)
                finding = Finding(self._stage, _NOT_AS_WRITTEN, suspects, step.phase, step)
                self._written[name] = arrays.checksum(value), finding

    def leave(self, outputs: Mapping[str, Value]) -> None:
        for name, (checksum, finding) in self._written.items():
            if name in outputs and arrays.checksum(outputs[name]) != checksum:
                self._audit.findings.append(finding)

    def _settle_parts(self, kernel: Kernel) -> None:
        rows = self._audit.rows
        if kernel.part_of:
            self._parts.setdefault(kernel.part_of, []).append(len(rows) - 1)
        for op in kernel.operations:
            for index in self._parts.pop(op, ()):
                rows[index] = dataclasses.replace(rows[index], unchecked=rows[-1].unchecked)

    def _note_finding(self, kernel: Kernel, step: Step, judgement: Judgement) -> Finding | None:
        off = {name: d.mismatch for name, d in judgement.deviations.items() if d.mismatch}
        if not off:
            return None
        name = max(off, key=lambda name: off[name].severity)
        right = [other for other in judgement.deviations if other not in off]
        source = Source(kernel.operations)
        # A value that came out right clears what led to it, unless the fault lies in its fusion.
        near, far = source.behind([name], known=right), source.behind([name])
        ranked = dict.fromkeys([*reversed(near), *reversed(far)])
        suspects = tuple(op for op in ranked if op.inputs) or tuple(ranked)
        phase = step.phase if step.phase == "backward" else suspects[0].phase
        finding = Finding(self._stage, off[name], suspects, phase, step)
        self._findings.update(dict.fromkeys(off, len(self._audit.findings)))
        self._audit.findings.append(finding)
        return finding

    def _follow(
        self, kernel: Kernel, step: Step, inputs: Mapping[str, Value], judgement: Judgement
    ) -> float | None:
        """Note the drifts of this step's values, and return the largest."""
        accumulated = self._reference.after(kernel, inputs, judgement)
        flipped = functools.cache(lambda: judgement.flipped or accumulated.flipped())
        source = Source(kernel.operations)
        for name, error in accumulated.errors.items():
            behind = source.behind([name])
            reads = outside_inputs(behind)
            before = Drift.largest(map(self._drifts.get, reads))
            array = arrays.on_device(judgement.observed[name])
            # What is too small to measure can make a difference grow only in a later step.
            own = [x for x, found in judgement.deviations.items() if found.is_wrong]
            near = tuple(self._findings[x] for x in (*reads, *own) if x in self._findings)
            measured = error, array.size, measure.roundoff(array.dtype)
            after = functools.partial(before.after_step, *measured, step=step, fed_by=near)
            self._drifts[name] = drift = after(amplifier(behind))
            if any(x.step is step for x in drift.growths) and (op := flipped()) in behind:
                self._drifts[name] = after(op, cause=cause_of(op))
            self._audit.drifts.append(self._drifts[name])
        return max(accumulated.errors.values(), default=None)

    def _row(
        self,
        kernel: Kernel,
        step: Step,
        values: Mapping[str, Value],
        judgement: Judgement,
        accumulated: float | None,
    ) -> Row:
        reads = tuple(self._labels.name(name) for name in kernel.reads)
        unchecked = self._unchecked(kernel, step, judgement)
        if not judgement.deviations:
            drawn = picture(values[kernel.values[-1]]) if kernel.values else None
            return Row(step, reads, unchecked=unchecked or _COVERED_LATER, picture=drawn)
        name, worst = max(reversed(list(judgement.deviations.items())), key=_badness)
        # A hidden buffer, like the mean in a norm, is drawn only where nothing else is wrong.
        shown = [
            entry
            for entry in judgement.deviations.items()
            if entry[0] in kernel.values and entry[1].is_wrong == worst.is_wrong
        ]
        name, seen = max(reversed(shown), key=_badness, default=(name, worst))
        reference = judgement.native.values[name] if seen.error else None
        drawn = picture(values[name], reference, roughly=not seen.is_wrong)
        return Row(
            step, reads, worst.error, worst.allowance, accumulated, worst.is_wrong, unchecked, drawn
        )

    def _unchecked(self, kernel: Kernel, step: Step, judgement: Judgement) -> str | None:
        gaps = judgement.native.gaps
        reasons = list(dict.fromkeys(gaps[name] for name in kernel.holds if name in gaps))
        self._audit.blind_spots.extend(f"{step.name}: {why}" for why in reasons if why != RANDOM)
        return "; ".join(reasons) or None


def _badness(item: tuple[str, Deviation]) -> tuple[bool, float]:
    found = item[1]
    return found.is_wrong, found.error / (found.allowance or FLOAT32_ROUNDOFF)


def amplifier(behind: Sequence[Operation]) -> Operation:
    """The operation likeliest to have magnified a difference on the way to a value."""
    return next((op for op in reversed(behind) if op.sums), behind[-1])
