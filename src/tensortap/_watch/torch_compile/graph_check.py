"""Holding each run of a compiled graph to the captured graph in eager."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch

from tensortap._core.crashes import Crash
from tensortap._core.findings import Audit, Finding, Severity
from tensortap._core.observer import Observer
from tensortap._core.results import NoReference, Reference, Results
from tensortap._core.subject import Subject
from tensortap._diagnose import verdict
from tensortap._diagnose.verdict import Decision
from tensortap._models.pytorch import failures, gradients
from tensortap._models.pytorch.apart import COMMUNICATES
from tensortap._models.pytorch.draws import Draws, recording
from tensortap._models.pytorch.eager_call import Derivative
from tensortap._models.pytorch.originals import ProgramTensor
from tensortap._nonfinite import kinds, shared
from tensortap._numerics import results
from tensortap._numerics.audit import Auditor
from tensortap._numerics.comparison import Comparison
from tensortap._torch import compat
from tensortap._watch.judging import JudgedKernels, Judging
from tensortap._watch.torch_compile import derivatives, uses
from tensortap._watch.torch_compile.boundary import Gradients
from tensortap._watch.torch_compile.captured_graph import CapturedGraph, GraphCall
from tensortap._watch.torch_compile.compiled_call import CompiledCall, running_call
from tensortap._watch.torch_compile.eager_check import EagerCheck
from tensortap._watch.torch_compile.kept import KeptCall, MakeSubject

_REPEATS = 3
_ONLY_UNOBSERVED = (
    "The same graph is right when it is compiled afresh and observed. The cause may be a stale "
    "entry in Inductor's cache: try TORCHINDUCTOR_FORCE_DISABLE_CACHES=1."
)
_BY_STEPS = (
    f"it {COMMUNICATES}, so each kernel was held to its ATen operators, from what the collectives "
    "returned"
)
_OVERFLOWED = "the scaled gradients overflow in eager too, which a gradient scaler does on purpose"


def judged(compiled: Callable[..., Any], graph: CapturedGraph) -> Callable[..., Any]:
    """`compiled`, with a check of each run that belongs to a judged call."""

    def run(*arguments: Any) -> Any:
        call = running_call.get()
        if not (call and call.is_judged and call.watched.judging) or _is_recomputation():
            return compiled(*arguments)
        # DDP splits a graph by its buckets, and traces each piece that it has compiled.
        if any(isinstance(x, compat.FakeTensor) for x in arguments):
            return compiled(*arguments)
        check = GraphCheck(call, call.watched.judging, graph, arguments)
        try:
            with check.real_run():
                outputs = compiled(*arguments)
        except Exception as error:
            check.raised(error)
            raise
        check.returned(outputs)
        return outputs

    return run


def _is_recomputation() -> bool:
    """Of a checkpoint that only wants the saved tensors, and may end the run once it has them."""
    return bool(torch._C._current_autograd_node()) and gradients.is_inside_checkpoint()


class GraphCheck(EagerCheck):
    """The check of one run of a graph, and of its backward passes."""

    eager: GraphCall | None

    def __init__(
        self, call: CompiledCall, judging: Judging, graph: CapturedGraph, arguments: Sequence[Any]
    ) -> None:
        super().__init__(call, judging)
        self.steps, self._graph = JudgedKernels(), graph
        self._overwritten: tuple[ProgramTensor, torch.fx.Node] | None = None
        self._has_agreed = False  # in the forward pass
        call.graphs.append(graph)
        with self.working():
            self.eager = graph.call_on(arguments)
            # A graph that draws runs after the real one in any case.
            if not graph.only_draws:
                graph.only_draws = self.eager.rehearse().only_draws

    @contextlib.contextmanager
    def real_run(self) -> Iterator[None]:
        record = self.eager.record if self.eager else Draws()
        if self.eager:
            self.eager.originals.is_past = True
        self.call.graph_check, token = self, recording.set(record)
        try:
            yield
        finally:
            self.call.graph_check = None
            recording.reset(token)
        if self.eager and self._graph.has_stand_in and self.eager.run is None:
            with self.working():  # its seeds are the real run's, which cannot be read
                self._graph.run_stand_in(self.eager, Observer())
        record.pass_on()

    def leave_out(self, reason: str) -> None:
        if not self.has_returned:
            self.reason = reason  # which matters only if the real run has results
            self.steps.are_alone = True
        elif reason.startswith(COMMUNICATES) and self.steps.audits:
            self.judging.go_by_steps(self.steps.audits)
            name = self.call.watched.moment.function
            self.judging.unchecked[f"the decompositions of {name}"] = _BY_STEPS
        else:
            what = "it" if self.phase == "forward" else "the backward pass"
            self.judging.leave_out(f"{what} {reason}", self.steps.audits)

    def raised(self, error: Exception) -> None:
        with self.working():
            if self.eager and self.call.scope.watch.settings.is_check:
                if self._graph.only_draws:
                    self.eager.rehearse()
                self._crashed(error)
        self.release()

    def failed(self, derivative: Derivative, error: BaseException) -> None:
        if not (self.eager and self.call.scope.watch.settings.is_check):
            return
        with self.working():
            if not isinstance(error, Exception):
                self.call.interrupted()
            elif not self.eager.originals.overwritten():
                with contextlib.suppress(NoReference):  # then the error is the program's own
                    self.eager.reference_for(derivative)
                    self._crashed(error)
        self.release()
        self.call.publish()

    def _crashed(self, error: Exception) -> None:
        if isinstance(crash := failures.describe(error, "fails at run time once compiled"), Crash):
            crash.phase = self.phase
            self._add(verdict.on_crash(crash))

    def crossed(self, derivative: Derivative, found: Gradients) -> None:
        with self.working():
            if self.eager:
                self._overwritten = derivatives.overwritten_and_needed(self.eager)
        super().crossed(derivative, found)

    def asked_for(self, output: str, through: Collection[str]) -> None:
        with self.working():
            if self.eager and (finding := derivatives.lost_way(self.eager, output, through)):
                names = [node and self._graph.name(node) for node in self._graph.outputs]
                position = names.index(output) if output in names else None
                self._add_for_use(finding, functools.partial(uses.AskedAtOutputs, position))
                self.call.publish()

    def judge(self, actual: Results, reference: Reference) -> bool:
        is_backward, audits = self.phase == "backward", self.steps.audits
        if is_backward and self.call.may_overflow() and kinds.kinds_in(reference.results):
            self.steps.excuse(_OVERFLOWED)
            self.call.overflowed(_OVERFLOWED)
            return True
        usual = self._graph.usual if all(audit.is_sound for audit in audits) else None
        comparison = Comparison(
            actual,
            reference.with_declared_precision(audits),
            usual,
            self.judging.largest_step_error(),
        )
        if self._overwritten:
            finding = derivatives.on_overwritten(*self._overwritten, comparison)
            subject = functools.partial(uses.Overwritten, self._overwritten[0].data.clone())
            self._add_for_use(finding, subject)
        elif not comparison.is_empty:  # another graph of the call may have results
            stages = verdict.judged_once(functools.partial(self._stages, comparison))
            self._add(verdict.decide(comparison, audits, stages))
            self._hold_to_plain(comparison)
            self._has_agreed = not comparison.differing
            self.call.is_unstable |= bool(comparison.far)
            self.judging.warnings += shared.warnings(comparison, self._rerun)
            self.judging.warnings += comparison.warnings()
            if comparison.largest_error is not None:
                self.judging.errors.append(comparison.largest_error)
        return True

    def _hold_to_plain(self, observed: Comparison) -> None:
        """Once for each graph, the program's own compile of it runs on copies."""
        graph, eager, plain = self._graph, self.eager, self._graph.plain
        if eager and plain and self.phase not in graph.undisturbed:
            graph.undisturbed[self.phase] = None
            try:
                self._compare_plain(lambda: eager.results(False, (), lambda _: plain), observed)
            except NoReference as reason:
                self.judging.unchecked["the unobserved form of a graph"] = f"it {reason}"
        self.judging.undisturbed.append(graph.undisturbed.get(self.phase))

    def _compare_plain(self, run: Callable[[], Results], observed: Comparison) -> None:
        plain = observed.comparable(run())
        if results.identical(plain, observed.actual):
            self._graph.undisturbed[self.phase] = True
            return
        if all(results.identical(observed.comparable(run()), plain) for _ in range(_REPEATS)):
            self._graph.undisturbed[self.phase] = False
        comparison = Comparison(plain, observed.reference)
        if comparison.far and not (observed.far or comparison.doubt):
            worst = comparison.far[0]
            finding = Finding(None, comparison.mismatch(worst), (), self.phase, result=worst.name)
            self._add(verdict.on_finding(finding, _ONLY_UNOBSERVED))

    def returned(self, returned: Any) -> None:
        super().returned(returned)
        self.steps.rerun = None

    def _add(self, decision: Decision) -> None:
        self.judging.add(decision)
        if decision.finding and self.eager:
            self.judging.first_fault.keep(self.call.as_model(), self._keeping())

    def _add_for_use(self, finding: Finding, subject: Callable[..., Subject]) -> None:
        """The call alone does not show this fault, but a `subject` that uses it so does."""
        self.judging.add(verdict.on_finding(finding))
        self.judging.first_fault.keep(None, self._keeping(functools.partial(subject, finding)))

    def _keeping(self, subject: MakeSubject | None = None) -> Callable[[], KeptCall] | None:
        if not (self.eager and self._graph.is_inductors):
            return None
        return functools.partial(self._graph.keep, self.eager, subject)

    def _rerun(self, observer: Observer) -> None:
        """A backward graph has used up its inputs, so it takes a stand-in to run it again."""
        if self.phase == "forward" and self.steps.rerun:
            self.steps.rerun(observer)
        elif self._graph.is_inductors and self.eager:
            self._graph.run_stand_in(self.eager, observer)

    def _stages(self, comparison: Comparison, wrong: Collection[str]) -> Iterator[Audit]:
        """Beside the stages before the kernels, how the difference builds up in those."""
        assert self.eager is not None
        yield (audit := self._graph.earliest_stage(self.eager, comparison.reference, wrong))
        found = (x for each in (audit, *self.steps.audits) for x in each.findings)
        if any(finding.mismatch.severity is Severity.MAJOR for finding in found):
            return
        self._rerun(auditor := Auditor())
        yield dataclasses.replace(auditor.audit, rows=[])
        if not self.steps.audits:
            yield self._graph.as_one_step(self.eager, comparison, self._has_agreed)
