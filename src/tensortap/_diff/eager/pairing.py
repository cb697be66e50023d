"""Walking through one stretch of B, and holding each value to its counterpart in A.

The same operation on values that differ by rounding can only magnify that. So where the runs do
the same, any difference is rounding, however large. Where they do not, the size of it decides.
"""

from __future__ import annotations

import math
import statistics
from collections import deque
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

from tensortap._core.precision import FLOAT32_ROUNDOFF
from tensortap._diff.eager.allowance import Standing, inherited, traits_of
from tensortap._diff.eager.graph import FoldedGraph, FoldedNode, Value
from tensortap._diff.eager.partners import Partners
from tensortap._diff.eager.run import RecordedRun, StretchIndex
from tensortap._numerics.joining import ANY, WHOLE, Gap
from tensortap._numerics.thresholds import (
    MOST_GROWTH,
    SAME_OPERATION_GROWTH,
    SKETCH_ERROR,
    UNRECOGNIZABLE,
    USUAL_GROWTH,
)
from tensortap._recording.operations import ARRANGEMENT, EARLIER, INPUT, LOSS, STATE, STEP, Site

SCALAR = "local_scalar_dense"  # the operator that hands a number to Python
_RECENT, _FADING = 9, 0.8
_SLIGHT = 0.1  # a relative error
UNRELATED = 0.7  # a relative error
_MOST_BY_CONTENT = 0.1  # the error up to which two values can pair for being near
_FEW, _MOST_FOR_FEW = 8, 1e-4  # elements, which are often near by chance


@dataclass
class Context:
    """What holds for two runs as a whole, or carries over from one stretch to the next."""

    runs: tuple[RecordedRun, RecordedRun]
    is_exact: bool
    has_same_kernels: bool
    reduced: float  # the roundoff of matrix products, where a setting lowers it
    errors: deque[float] = field(default_factory=lambda: deque(maxlen=_RECENT))
    scalars: deque[float] = field(default_factory=lambda: deque([0.0], maxlen=_RECENT))
    # The places where data comes in that is seen to be computed from the run's own values.
    round_trips: set[Site] = field(default_factory=set)
    # For each value of an iteration, the largest of its late errors. Older ones count for less.
    usual: dict[Hashable, float] = field(default_factory=dict)
    earlier: list[StretchPairing] = field(default_factory=list)  # the first stretch, and the latest

    @property
    def is_regrouped(self) -> bool:
        return len(self.runs[0].parts) != len(self.runs[1].parts)


class StretchPairing:
    """One stretch of each run, with the `standings` of B's values."""

    def __init__(self, context: Context, moments: tuple[StretchIndex, StretchIndex]) -> None:
        self.context, self.moments = context, moments
        self.a: FoldedGraph = context.runs[0].graph(moments[0])
        self.b: FoldedGraph = context.runs[1].graph(moments[1])
        self.partners = Partners(context.runs, self.a, self.b)
        self.standings: dict[Value, Standing] = {}
        self.twins: dict[FoldedNode, FoldedNode] = {}
        self.by_digest: dict[int, Value] = {}
        for node in self.b.nodes.values():
            self._step(node)
        latest: dict[Hashable, float] = {}
        for value, found in self.standings.items():
            if found.agrees and found.error:
                key = _identity(value)
                latest[key] = max(found.error, latest.get(key, _FADING * context.usual.get(key, 0)))
        context.usual.update(latest)

    def _step(self, node: FoldedNode) -> None:
        standings = self.standings
        twin = self.partners.twin_of(node, lambda value: standings[value].partner)
        if twin:
            self.twins[node] = twin
        for at, value in enumerate(node.outputs):
            partner = twin.outputs[at] if twin and at < len(twin.outputs) else None
            found = self._held_to(value, partner)
            if not found.agrees and found.partner and self._is_stranger(value, found):
                self.partners.claimed.discard(found.partner.node)
                found = self._inherited(value, None)
            standings[value] = found if found.agrees else self._by_content(value, found) or found
            self.by_digest[value.parts.digest] = value
            if standings[value].agrees and 0 < (error := standings[value].error) < _SLIGHT:
                self.context.errors.extend([error] * (value.parts.size >= _FEW))
                self.context.scalars.extend([error] * (node.kind == SCALAR))

    def _is_stranger(self, value: Value, found: Standing) -> bool:
        """Whether a twin was proposed by chance: it is nothing like the value, nor is its code."""
        assert found.gap and found.partner
        (a, b), node = self.context.runs, value.node
        is_there = a.texts(found.partner.node.site) == b.texts(node.site)
        return not (is_there or node.name or found.change or found.gap.error < UNRELATED)

    def _inherited(self, value: Value, partner: Value | None) -> Standing:
        context, node = self.context, value.node
        usual = statistics.median(context.errors) if context.errors else 0.0
        found = inherited(value, partner, self.standings, usual, context.reduced)
        found.usual = context.usual.get(_identity(value), math.inf)
        is_computed = node.site in context.round_trips or not node.site.is_builtin
        if not node.inputs and (node.kind == EARLIER or (node.kind == INPUT and is_computed)):
            found.error = found.measured = usual
        return found

    def gap(self, value: Value, partner: Value) -> Gap:
        """A parameter or a result must be whole. A gradient on its way may be a multiple."""
        node = value.node
        is_free = not node.name or node.kind == LOSS or {"partial": True} in node.numbers
        is_scaled = node.site.phase == "backward" and not node.name
        layouts = ANY if is_free else WHOLE
        return value.parts.gap(partner.parts, layouts, is_scaled, self.context.is_regrouped)

    def _plain_gap(self, value: Value, other: Value) -> Gap:
        return value.parts.gap(other.parts, is_regrouped=self.context.is_regrouped)

    def _held_to(self, value: Value, partner: Value | None) -> Standing:
        """The standing of a value against that of its operation's twin."""
        gap = partner and self.gap(value, partner)
        if partner and gap and gap.is_identical:
            return Standing(agrees=True, partner=partner, gap=gap)
        found = self._inherited(value, partner)
        if not (partner and gap):
            return found
        found.partner, found.gap = partner, gap
        node, twin = value.node, partner.node
        operands = self.operands(node, twin)
        is_alike = operands is not None and all(x.layout in WHOLE[:2] for x in operands)
        is_alike &= all(x.factor == 1 for x in operands or ())
        is_alike &= gap.layout in WHOLE[:2]
        if is_alike or (operands is not None and node.kind == STEP):
            found.change = self._change(node, twin)
        if self.context.is_exact:
            return found
        least = 0.0 if gap.layout in WHOLE[:2] else SKETCH_ERROR
        if gap.error <= max(self._allowance(value, found, operands, is_alike), least or -1.0):
            self.context.round_trips.update([node.site] * (node.kind == INPUT))
            return _agreeing(found, partner, gap)
        # Nothing undoes another setting, nor a number that changes a value a little.
        if found.change and (
            node.kind == STEP or (found.change == "number" and gap.error < _SLIGHT)
        ):
            found.least_cause = 0.0
        elif found.change or gap.error < UNRELATED:
            found.least_cause = min(found.least_cause, gap.error)
        return found

    def _allowance(
        self, value: Value, found: Standing, operands: list[Gap] | None, is_alike: bool
    ) -> float:
        node = value.node
        if not node.inputs and found.partner and self._was_explained(value, found.partner):
            return math.inf
        if operands is None or (found.change and found.change != "number"):
            return found.allowance()
        if found.change:  # another number is not rounding, as soon as its effect shows at all
            is_setting = node.kind == STEP
            return -1.0 if is_setting else USUAL_GROWTH * found.roundoff + 2 * found.error
        if node.kind != STEP and node.name:  # it only names its operand
            return max(found.allowance(), *(USUAL_GROWTH * x.error for x in operands), 0.0)
        is_trusted = self.context.has_same_kernels and node.site.is_builtin
        magnifies = node.kind == STEP or (is_alike and (is_trusted or traits_of(node).jumps))
        magnifies &= node.kind == STEP or found.least_cause == math.inf
        if magnifies and not all(x.is_identical for x in operands):
            return math.inf
        return found.allowance(is_same_operation=True)

    def _was_explained(self, value: Value, partner: Value) -> bool:
        """Whether an earlier stretch has found these two to differ by rounding."""
        for earlier in self.context.earlier:
            if same := earlier.by_digest.get(value.parts.digest):
                found = earlier.standings[same]
                if (
                    found.agrees
                    and found.partner
                    and found.partner.parts.digest == partner.parts.digest
                ):
                    return True
        return False

    def operands(self, node: FoldedNode, twin: FoldedNode) -> list[Gap] | None:
        """The gaps of those of two operations, if all of them agree."""
        if len(node.inputs) != len(twin.inputs):
            return None
        gaps = [self.agreement(x, y) for x, y in zip(node.inputs, twin.inputs, strict=True)]
        return None if None in gaps else list(filter(None, gaps))

    def agreement(self, value: Value, other: Value) -> Gap | None:
        """The gap of a value from one that it agrees with, which need not be its partner."""
        found = self.standings[value]
        gap = found.gap if found.gap and found.partner is other else self._plain_gap(value, other)
        own = max(found.gap.error if found.gap else 0.0, found.error)
        is_near = found.agrees and not self.context.is_exact and gap.error <= 2 * own
        return gap if gap.is_identical or is_near or (found.agrees and gap is found.gap) else None

    def _change(self, node: FoldedNode, twin: FoldedNode) -> str | None:
        """What differs between two operations whose operands agree."""
        if node.draws != twin.draws or (node.draws and node.site.ops):
            return "random"
        if not node.inputs and node.kind in (INPUT, EARLIER, STATE):
            return "state" if node.kind == STATE else "input"
        if node.site.ops != twin.site.ops:
            return "code"
        changes = list(self.changed_numbers(node, twin))
        if any(isinstance(x, int | float) for _, *both in changes for x in _flat(both)):
            return "code" if changes[0][0] == ARRANGEMENT and not changes[1:] else "number"
        return "code" if changes else None

    def changed_numbers(self, node: FoldedNode, twin: FoldedNode) -> Iterator[tuple[str, Any, Any]]:
        """Each name, with B's and A's. One that Python has computed from a value may round."""
        tolerance = USUAL_GROWTH * FLOAT32_ROUNDOFF + MOST_GROWTH * max(self.context.scalars)
        tolerance *= not self.context.is_exact
        for own, theirs in zip(node.numbers or [{}], twin.numbers or [{}], strict=False):
            names = sorted({**own, **theirs}, key=lambda name: name == ARRANGEMENT)
            found = [(x, own.get(x), theirs.get(x)) for x in names]
            if found := [x for x in found if not _is_near(x[1], x[2], tolerance)]:
                yield from found
                return

    def _by_content(self, value: Value, lost: Standing) -> Standing | None:
        """With a value of A's that has the same numbers, whatever computed it."""
        if value.node.name or (lost.change and not value.node.inputs and value.parts.size < _FEW):
            return None
        if partner := self.partners.equal_to(value):
            return Standing(agrees=True, partner=partner, gap=self.gap(value, partner))
        is_few = value.parts.size < _FEW
        most = min(lost.allowance(), _MOST_FOR_FEW if is_few else _MOST_BY_CONTENT) + SKETCH_ERROR
        if self.context.is_exact or not value.parts.norm or lost.change == "number":
            return None
        near = self.partners.near(value, most)
        gaps = {x: self._plain_gap(value, x) for x in near}
        if (partner := min(gaps, key=lambda x: gaps[x].error, default=None)) is None:
            return None
        found = self._inherited(value, partner)
        is_near = gaps[partner].error <= min(most, max(found.allowance(), SKETCH_ERROR))
        return _agreeing(found, partner, gaps[partner]) if is_near else None


def _identity(value: Value) -> Hashable:
    """What a value has in common with itself in the next iteration."""
    node = value.node
    return node.site, node.name, node.field, node.outputs.index(value)


def _agreeing(before: Standing, partner: Value, gap: Gap) -> Standing:
    """Values that differ in their bits are never taken to be nearer than the sketches can tell."""
    error = min(max(gap.error, FLOAT32_ROUNDOFF / 2), 1.0)
    if before.error > UNRECOGNIZABLE and error > _SLIGHT / 2:
        error = 1.0  # it is only rounding, of which no two runs are alike
    found = Standing(error, error, agrees=True, partner=partner, gap=gap, change=before.change)
    if error > max(before.error, before.roundoff, before.least_cause / SAME_OPERATION_GROWTH):
        found.error, found.measured = before.error, before.measured
        found.is_diluted, found.least_cause = True, before.least_cause
    return found


def _flat(items: object) -> Iterator[object]:
    if isinstance(items, list):
        yield from (x for item in items for x in _flat(item))
    else:
        yield items


def _is_near(a: object, b: object, tolerance: float) -> bool:
    if isinstance(a, list) and isinstance(b, list) and len(a) == len(b):
        return all(_is_near(x, y, tolerance) for x, y in zip(a, b, strict=True))
    if isinstance(a, int | float) and isinstance(b, int | float) and float in (type(a), type(b)):
        return math.isclose(a, b, rel_tol=tolerance)
    return a == b
