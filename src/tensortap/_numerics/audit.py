"""The observer that judges every step of a run, and follows how differences accumulate."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from tensortap._core import arrays
from tensortap._core.findings import Audit, Finding, Growth, Row, weight_of
from tensortap._core.graph import Graph, Kernel, Operation, Source
from tensortap._core.observer import Observer, Tap
from tensortap._core.records import Stage, Step, Value
from tensortap._core.replay import RANDOM, replay
from tensortap._numerics import measure
from tensortap._numerics.allowance import Deviation
from tensortap._numerics.judge import Judgement, cause_of, first_flip, judge
from tensortap._numerics.picture import picture
from tensortap._observe.live import LiveValues
from tensortap._observe.numbering import Labels, Numbering

_COVERED_LATER = "holds no value of the model; its work is judged in the steps that use it"


class Auditor(Observer):
    """Fills `audit` for one call. Its findings are put down to `stage`."""

    def __init__(self, stage: Stage = "codegen") -> None:
        self.audit = Audit()
        self._stage: Stage = stage
        self._numbering = Numbering()

    def enter(self, graph: Graph, inputs: Mapping[str, Value]) -> Tap:
        live = LiveValues(graph, inputs, graph.kernels)
        labels = self._numbering.enter(graph)
        return _AuditTap(self.audit, self._stage, labels, live, graph.stays_half)


class _AuditTap(Tap):
    def __init__(
        self, audit: Audit, stage: Stage, labels: Labels, live: LiveValues, stays_half: bool
    ) -> None:
        self._stays_half = stays_half
        self._audit = audit
        self._stage: Stage = stage
        self._labels = labels
        self._live = live
        # What a reference run of the whole graph would hold, where that differs from the real run.
        self._shadow: dict[str, Value] = {}
        self._accumulated: dict[str, float] = {}
        self._findings: dict[str, Finding] = {}
        # The rows of kernels that compute a part of an operation which is yet to be judged.
        self._parts: dict[Operation, list[int]] = {}

    def refresh(self, values: Mapping[str, Value]) -> None:
        self._live.keep(values)
        for name in values:
            self._shadow.pop(name, None)

    def step(self, kernel: Kernel, values: Mapping[str, Value], seconds: float | None) -> None:
        step = self._labels.next_step(kernel)
        inputs = self._live.inputs_of(kernel)
        judgement = judge(kernel.operations, inputs, values, self._stays_half)
        self._note_finding(kernel, step, judgement)
        accumulated = self._follow(kernel, step, inputs, values, judgement)
        self._audit.rows.append(self._row(kernel, step, values, judgement, accumulated))
        self._settle_parts(kernel)
        self._live.advance(kernel, values)
        for name in kernel.reads:
            if not self._live.is_needed(name):
                self._shadow.pop(name, None)

    def _settle_parts(self, kernel: Kernel) -> None:
        rows = self._audit.rows
        if kernel.part_of:
            self._parts.setdefault(kernel.part_of, []).append(len(rows) - 1)
        for op in kernel.operations:
            for index in self._parts.pop(op, ()):
                rows[index] = dataclasses.replace(rows[index], unchecked=rows[-1].unchecked)

    def _note_finding(self, kernel: Kernel, step: Step, judgement: Judgement) -> None:
        off = {name: d.mismatch for name, d in judgement.deviations.items() if d.mismatch}
        if not off:
            return
        name = max(off, key=lambda name: off[name].severity)
        right = [other for other in judgement.deviations if other not in off]
        source = Source(kernel.operations)
        # A value that came out right clears what led to it, unless the fault lies in its fusion.
        near, far = source.behind([name], known=right), source.behind([name])
        ranked = dict.fromkeys([*reversed(near), *reversed(far)])
        suspects = tuple(op for op in ranked if op.inputs) or tuple(ranked)
        phase = step.phase if step.phase == "backward" else suspects[0].phase
        finding = Finding(self._stage, off[name], suspects, phase, step, detail=kernel)
        self._audit.findings.append(finding)
        self._findings.update(dict.fromkeys(off, finding))

    def _follow(
        self,
        kernel: Kernel,
        step: Step,
        inputs: Mapping[str, Value],
        values: Mapping[str, Value],
        judgement: Judgement,
    ) -> float | None:
        """Advance the reference run by this step, and return how far the real run is from it."""
        drifted = {name: self._shadow[name] for name in kernel.reads if name in self._shadow}
        shadow = judgement.native
        if drifted:
            shadow = replay(kernel.operations, {**inputs, **drifted}, values)
        errors = {
            name: measure.relative_error(values[name], shadow.values[name])
            for name in judgement.deviations
            if shadow.computed(name)
        }
        if not errors:
            return None
        self._accumulated.update(errors)
        for name, error in errors.items():
            if self._live.is_needed(name) and (error or name in self._findings):
                self._shadow[name] = arrays.copy(shadow.values[name])

        name = max(errors, key=errors.__getitem__)
        self._audit.accumulated = max(self._audit.accumulated, errors[name])
        before = max((self._accumulated.get(read, 0.0) for read in kernel.reads), default=0.0)
        roundoff = measure.roundoff(arrays.to_numpy(values[name]).dtype) or measure.FLOAT32_ROUNDOFF
        factor = errors[name] / max(before, roundoff)
        so_far = self._audit.growth.weight if self._audit.growth else 0.0
        if weight_of(before, errors[name], factor) > so_far:
            flipped = judgement.flipped
            if drifted:
                flipped = flipped or first_flip(
                    kernel.operations, judgement.native.values, shadow.values
                )
            near = (self._findings.get(other) for other in (*kernel.reads, *kernel.holds))
            self._audit.growth = Growth(
                cause_of(flipped),
                before,
                errors[name],
                factor,
                flipped or _amplifier(kernel, name),
                step,
                tuple(finding for finding in near if finding),
            )
        return errors[name]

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
        drawn = picture(values[name], judgement.native.values[name] if seen.error else None)
        return Row(
            step, reads, worst.error, worst.allowance, accumulated, worst.is_wrong, unchecked, drawn
        )

    def _unchecked(self, kernel: Kernel, step: Step, judgement: Judgement) -> str | None:
        gaps = judgement.native.gaps
        reasons = list(dict.fromkeys(gaps[name] for name in kernel.holds if name in gaps))
        self._audit.random |= RANDOM in reasons
        self._audit.blind_spots.extend(f"{step.name}: {why}" for why in reasons if why != RANDOM)
        return "; ".join(reasons) or None


def _badness(item: tuple[str, Deviation]) -> tuple[bool, float]:
    found = item[1]
    return found.is_wrong, found.error / (found.allowance or measure.FLOAT32_ROUNDOFF)


def _amplifier(kernel: Kernel, name: str) -> Operation:
    """The operation likeliest to have magnified a difference on the way to a value."""
    behind = Source(kernel.operations).behind([name])
    return next((op for op in reversed(behind) if op.sums), behind[-1])
