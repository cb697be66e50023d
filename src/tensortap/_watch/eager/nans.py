"""Following NaNs and infinities through eager code, to the results that they reach."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import torch

from tensortap._core.graph import as_operation
from tensortap._core.records import Phase
from tensortap._models.pytorch import traits
from tensortap._models.pytorch.origins import CallSite
from tensortap._nonfinite import kinds, tracer
from tensortap._nonfinite.kinds import Kind
from tensortap._nonfinite.trail import Birth, Origin, Trail
from tensortap._report.report import Report
from tensortap._watch import alarm
from tensortap._watch.eager.follower import Follower, Named, parameters_of
from tensortap._watch.eager.operators import Dispatched, tensors_in
from tensortap._watch.search import Ledger, Search
from tensortap._watch.torch_compile.memory import is_readable, local_parts

if TYPE_CHECKING:
    from tensortap._watch.eager.program import EagerProgram

# From finite operands, these make nothing else.
_ONLY_MOVE = {"clone", "cat", "stack", "zeros", "zeros_like", "new_zeros", "zero", "ones_like"}


class NanFollower(Follower):
    """The follower that sums each result, and leaves a trail with any that is not finite."""

    def __init__(self, program: EagerProgram, ledger: Ledger) -> None:
        self._program, self._ledger = program, ledger
        self._due: Report | None = None  # a trace function, in which it was made, must not raise

    def before(self, call: Dispatched, is_optimizers: bool) -> object:
        self.closing()
        return is_optimizers

    def viewed(self, call: Dispatched) -> None:
        if call.operator.kind == "lift_fresh":
            self.after(call, False)

    def after(self, call: Dispatched, is_optimizers: object) -> None:
        ledger, operator = self._ledger, call.operator
        is_between = is_optimizers and not any(x.requires_grad for x in call.written)
        is_spared = is_between or operator.kind in _ONLY_MOVE
        if operator.is_collective or (is_spared and not any(map(ledger.get, call.reads))):
            return
        floats = {str(at): x for at, x in enumerate(call.outputs) if _is_open_to_view(x)}
        found = kinds.kinds_in(floats)
        for at, tensor in floats.items():
            if at in found:
                ledger.put(tensor, trail := self._trail(call, tensor, found[at], is_optimizers))
                if call.place.phase == "forward" and not trail.birth.is_mask:
                    self._program.await_outputs()
            elif call.written and ledger.get(tensor):
                ledger.forget_if_whole(tensor)

    def _trail(
        self, call: Dispatched, result: torch.Tensor, kind: Kind, is_optimizers: object
    ) -> Trail:
        place, ledger = call.place, self._ledger
        op = as_operation(call.operator.kind, place.lines, place.module)
        op = dataclasses.replace(op, sums=traits.sums(op.kind))
        named = ((name, x) for name, value in call.arguments.items() for x in tensors_in(value))
        read = {name: x for name, x in named if any(x is y for y in call.reads) and is_readable(x)}
        # What it has overwritten was finite, unless it had a trail.
        operands = {k: x for k, x in read.items() if all(x is not y for y in call.written)}
        tainted = kinds.kinds_in(operands)
        trails = {k: ledger.get(x) for k, x in read.items() if k in tainted or k not in operands}
        known = {name: trail for name, trail in trails.items() if trail}
        birth = Birth(Origin.OPERATION, kind, self._program.moment, place.phase, None, (op,))
        birth.is_eager, birth.is_optimizers = True, bool(is_optimizers)
        for name in sorted(known, key=lambda x: (known[x].birth.is_mask, known[x].is_unused)):
            trail = tracer.passed_on(known[name], op)
            if kind is not Kind.NAN or tainted.get(name, kind) is kind:
                return trail
            if not trail.birth.is_mask:
                return dataclasses.replace(trail, turned_nan_at=op)
        strays = [name for name in tainted if name not in known and not is_optimizers]
        if strays and (kind is not Kind.NAN or tainted[strays[0]] is not Kind.MINUS_INFINITY):
            is_shared = self._program.moment.ranks > 1 and call.place.phase == "backward"
            birth.origin = Origin.RECEIVED if is_shared else Origin.ARGUMENT
            birth.subject = f"the {strays[0]} of {op.kind}".replace(" self ", " operand ")
            birth.operands = (kinds.summary(operands[strays[0]]),)
            birth.is_mask = kind is Kind.MINUS_INFINITY
        else:
            is_asked_for = "-inf" in call.numbers().values() or call.operator.kind == "lift_fresh"
            tracer.describe(birth, result, operands, known, is_asked_for)
        return Trail(birth)

    def returned(self, outputs: Named, place: CallSite) -> None:
        self._due = self._alarm(outputs, "forward")

    def differentiated(self, loss: torch.Tensor, place: CallSite) -> None:
        self.closing()
        if not self._program.watch.may_overflow() or kinds.kind_of(loss) is Kind.NAN:
            self._stop(self._alarm({"the loss": loss}, "forward"))

    def accumulated(self, leaves: Sequence[torch.Tensor], place: CallSite) -> None:
        if not self._program.watch.may_overflow():
            self._require_finite("the gradient of", {x: x.grad for x in leaves}, "backward")

    def stepped(self, optimizer: torch.optim.Optimizer, place: CallSite) -> None:
        self._require_finite("the weight", {x: x for x in parameters_of(optimizer)}, "forward")

    def _require_finite(
        self, what: str, values: Mapping[torch.Tensor, torch.Tensor | None], phase: Phase
    ) -> None:
        """`values` has one for each parameter."""
        tainted = [x for x, y in values.items() if any(map(self._ledger.get, local_parts(y)))]
        if tainted:
            names = self._program.names.learn_tensors(tainted)
            self._stop(self._alarm({f"{what} {names[id(x)]}": values[x] for x in tainted}, phase))

    def _alarm(self, results: Mapping[str, object], phase: Phase) -> Report | None:
        parts = {name: part for name, x in results.items() for part in local_parts(x)}
        found = Search(self._ledger, self._program.moment).first_alarm(parts, phase)
        return alarm.report_on(*found) if found else None

    def _stop(self, report: Report | None) -> None:
        if report:
            self._program.watch.stop(self._program.moment, report)

    def closing(self) -> None:
        if self._due:
            report, self._due = self._due, None
            self._stop(report)


def _is_open_to_view(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and not tensor.is_nested and is_readable(tensor)
