"""Holding each eager operator to float64 on the CPU, from the inputs that it saw."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.utils import _pytree as pytree

from tensortap._core.graph import Graph, Kernel, Operation
from tensortap._core.records import Value
from tensortap._diagnose import verdict
from tensortap._diagnose.reporting import report_on
from tensortap._models.pytorch import flags, traits
from tensortap._models.pytorch.precise import InFloat64
from tensortap._numerics.audit import Auditor
from tensortap._watch.eager.follower import Follower
from tensortap._watch.eager.operators import Dispatched, tensors_in
from tensortap._watch.torch_compile.memory import is_readable

if TYPE_CHECKING:
    from tensortap._watch.eager.program import EagerProgram

_NO_REFERENCE = "it is not PyTorch's own operator, and has no decomposition to be held to"


class JudgingFollower(Follower):
    """The follower that judges every Nth iteration, and reports at the end of each."""

    def __init__(self, program: EagerProgram, every: int) -> None:
        self._program, self._every = program, every
        self._auditor = Auditor(None, follows=False)

    def before(self, call: Dispatched, is_optimizers: bool) -> object:
        program, operator = self._program, call.operator
        is_due = not (program.iteration % self._every or program.cuts % self._every)
        given = [x for value in call.arguments.values() for x in tensors_in(value)]
        if not (is_due and call.reads and operator.op and all(map(is_readable, given))):
            return None
        is_written = {id(x) for x in call.written}
        inputs = {id(x): x.clone() if id(x) in is_written else x for x in given}
        return inputs, call.generator_state()

    def after(self, call: Dispatched, noted: Any) -> None:
        if noted is None or not call.outputs or call.operator.is_collective:
            return
        (given, state), operator, place = noted, call.operator, call.place
        inputs = {f"x{at}": x for at, x in enumerate(given.values())}
        outputs = {f"{operator.kind}{f'[{at}]' * (at > 0)}": x for at, x in enumerate(call.outputs)}
        operation = Operation(
            operator.kind,
            tuple(inputs),
            tuple(outputs),
            functools.partial(_on_the_cpu, call, list(given)),
            lambda: f"{operator.op}({', '.join(inputs)})",
            place.lines,
            place.module,
            sums=traits.sums(operator.kind),
            nature="random" if state != call.generator_state() else None,
            phase=place.phase,
        )
        kernel = Kernel(tuple(outputs), (operation,))
        graph = Graph((kernel,), place.phase, precision=flags.precision)
        self._auditor.enter(graph, inputs).step(kernel, outputs, None)
        # The steps and findings must not keep the operator's tensors.
        object.__setattr__(operation, "evaluate", None)
        rows = self._auditor.audit.rows
        rows[-1] = dataclasses.replace(rows[-1], picture=None)

    def ended(self, has_step: bool) -> None:
        audit, moment = self._auditor.audit, self._program.moment
        if audit.rows:
            self._auditor = Auditor(None, follows=False)
            audit.findings = [dataclasses.replace(x, is_eager=True) for x in audit.findings]
            scope = [f"Judged the eager operations of {moment}, each against float64 on the CPU."]
            report = report_on(verdict.decide(None, [audit]), [audit], scope)
            if report.culprit:
                culprit = dataclasses.replace(
                    report.culprit, iteration=moment.iteration, rank=moment.rank
                )
                report = dataclasses.replace(report, culprit=culprit)
            self._program.watch.publish_eager(moment, report)


def _on_the_cpu(
    call: Dispatched, ids: Sequence[int], inputs: Sequence[Value], precise: bool
) -> list[Value]:
    """Unless it is `precise`, it errs as a kernel would: in each term of a sum, and in its result.

    The operator itself cannot show that, since on a CPU it is the kernel under suspicion.
    """
    operator, given = call.operator, dict(zip(ids, inputs, strict=True))
    reference = operator.op if operator.is_builtin else _decomposition(operator.op)
    is_written, generator = {id(x) for x in call.written}, torch.Generator()

    def widened(tensor: torch.Tensor) -> torch.Tensor:
        value = given[id(tensor)]
        dtype = torch.float64 if value.is_floating_point() else value.dtype
        wide = value.to("cpu", dtype, copy=id(tensor) in is_written)
        if precise or not (traits.sums(operator.kind) and value.is_floating_point()):
            return wide
        roundoff = min(torch.finfo(value.dtype).eps, torch.finfo(torch.float32).eps)
        signs = torch.empty(wide.shape, dtype=torch.int8).random_(2, generator=generator)
        return wide.addcmul(wide, signs.mul_(2).sub_(1), value=roundoff)

    arguments = pytree.tree_map_only(torch.Tensor, widened, call.arguments)
    arguments |= {"device": torch.device("cpu")} if "device" in arguments else {}
    again = Dispatched(operator, arguments, call.place)
    keywords = {x.name for x in operator.op._schema.arguments if x.kwarg_only}
    if operator.kind.startswith("foreach_"):
        lists = {
            x.name for x in operator.op._schema.arguments if isinstance(x.type, torch.ListType)
        }
        arguments = {k: [x] if k in lists else x for k, x in arguments.items()}
    args = [x for name, x in arguments.items() if name not in keywords]
    with InFloat64():
        again.returned(reference(*args, **{k: x for k, x in arguments.items() if k in keywords}))
    pairs = zip(again.outputs, call.outputs, strict=True)
    return [x.to(y.device) if precise else x.to(y.device, y.dtype) for x, y in pairs]


def _decomposition(op: Any) -> Any:
    found = torch._decomp.decomposition_table.get(op)
    if found is None:
        raise NotImplementedError(_NO_REFERENCE)
    return found
