"""Holding a call to the program's own Python, which shows the faults of Dynamo's capture."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch._dynamo import exc, pgo

from tensortap._compilers.dynamo import redirect
from tensortap._compilers.dynamo.history import EarlierCall, History
from tensortap._core import progress, registry
from tensortap._core.crashes import Crash
from tensortap._core.findings import Finding
from tensortap._core.results import NoReference, Reference, Results
from tensortap._core.subject import Call, Subject
from tensortap._diagnose import verdict
from tensortap._diagnose.check import CallCheck
from tensortap._effects import places
from tensortap._models.pytorch import failures, gradients
from tensortap._models.pytorch.eager_call import Derivative, EagerRun, FailsInEager
from tensortap._models.pytorch.model import TorchModel
from tensortap._numerics.comparison import Comparison
from tensortap._numerics.usual import Usual
from tensortap._watch.first_fault import OpenSubject
from tensortap._watch.judging import Judging
from tensortap._watch.torch_compile.boundary import Gradients
from tensortap._watch.torch_compile.eager_check import EagerCheck
from tensortap._watch.torch_compile.python_call import PythonCall

if TYPE_CHECKING:
    from tensortap._watch.torch_compile.compiled_call import CompiledCall

_UNSTEADY = "does not always change the same objects"
_UNSTABLE = "turns rounding into large differences, behind which a wrong capture would not show"


class CompiledFunction:
    """What is known of the functions that share their compiled code, like the layers of a class."""

    def __init__(self, is_inductor: bool, keywords: Mapping[str, Any]) -> None:
        self.is_inductor, self.keywords = is_inductor, keywords
        self.shapes = copy.deepcopy(pgo._CODE_STATE)
        self.earlier: list[EarlierCall] = []
        self.graphs: set[object] = set()  # that its calls have run
        self.differentiated: set[object] = set()  # the forms of call whose gradients were right
        self.usual = Usual()
        self.is_unstable = False
        self.only_draws = False  # as its last run in eager did, so that the next needs no rehearsal
        # Why the last call had no reference, and how many have had none in a row.
        self.obstacle, self.obstructed = "", 0


class CaptureCheck(EagerCheck):
    """The check of one call against its Python in eager, if a second run of that is harmless."""

    eager: PythonCall | None

    def __init__(
        self,
        call: CompiledCall,
        judging: Judging,
        compiled: CompiledFunction,
        function: Callable[..., Any],
        arguments: Call,
    ) -> None:
        super().__init__(call, judging)
        self._compiled, self._function = compiled, function
        self._arguments: Call | None = arguments
        self._form: object = None  # of the call, while its gradients are to be compared
        self._is_rehearsed = self._has_failed = False
        with self.working():
            # Most obstacles stay, so each is met again ever more seldom.
            if compiled.obstructed.bit_count() > 1:
                raise NoReference(compiled.obstacle)
            if torch._C._len_torch_dispatch_stack():
                raise NoReference("runs under a dispatch mode, which would see it twice")
            self.eager = PythonCall(function, arguments)
            if not compiled.only_draws:
                self._rehearse(self.eager)
            self.eager.originals.is_past, compiled.obstructed = True, 0

    def _rehearse(self, eager: PythonCall) -> None:
        try:
            self._compiled.only_draws, self._is_rehearsed = eager.rehearse().only_draws, True
        except FailsInEager:
            self._has_failed = True
            raise

    def hooks_hold(self) -> Any:
        """This holds the arguments, and through them perhaps those very nodes."""
        return _Weakly(self)

    def leave_out(self, reason: str) -> None:
        name, self._compiled.only_draws = self.call.watched.moment.function, False
        if not self.has_returned:
            self.reason = reason
            if not self._has_failed:
                self._compiled.obstacle = reason
                self._compiled.obstructed += 1
        elif self._has_failed:
            self.judging.leave_out(f"{name} {reason}")
        else:
            what = "the capture" if self.phase == "forward" else "the captured gradients"
            self.judging.unchecked[f"{what} of {name}"] = f"it {reason}"

    def release(self) -> None:
        if not self.judging.first_fault.is_taken:  # or it may yet be narrowed
            super().release()
            self._arguments = None

    def raised(self, error: Exception, expects_errors: bool) -> None:
        with self.working():
            crash = failures.describe(error, "fails once compiled")
            is_certain = isinstance(error, exc.BackendCompilerFailed | exc.InternalTorchDynamoError)
            is_known = self.judging.decision().finding is not None
            if not isinstance(crash, Crash) or self._has_failed or is_known:
                return
            if self.eager and not (self._is_rehearsed or is_certain):
                self._rehearse(self.eager)
            if is_certain or (self.eager and not expects_errors and self._recheck() == "crash"):
                self.judging.add(verdict.on_crash(crash))
                self.judging.first_fault.keep(self.as_model(), self.call.failed_graph)
        self.release()

    def judge(self, actual: Results, reference: Reference) -> bool:
        assert self.eager is not None and self.eager.run is not None
        run, compiled = self.eager.run, self._compiled
        if self.judging.decision().finding:
            return True
        if not (self._is_rehearsed or run.only_draws):
            raise NoReference(_UNSTEADY)
        if self.phase == "forward" and (hidden := self.eager.temporaries(run)):
            is_hidden = lambda name, _: any(each in name for each in hidden)  # noqa: E731
            reference = dataclasses.replace(reference, is_hidden=is_hidden)
        comparison = Comparison(
            actual, reference, compiled.usual, self.judging.largest_step_error()
        )
        if comparison.far:
            self._suspect(comparison)
        else:
            if self.call.is_captured_whole and self.judging.is_empty:
                self.judging.add(verdict.decide(comparison, (), lambda _: ()))
            self.judging.warnings += comparison.warnings()
            self.judging.has_compared_python = True
            compiled.differentiated.add(self._form)
        if self.phase == "forward" and not self.judging.first_fault.is_taken:
            self._note_history(run)
            self._form = self._form_to_differentiate(run)
            if self._form is None:
                run.drop_graph()
        return True

    def _suspect(self, comparison: Comparison) -> None:
        """The graphs were right: the capture is wrong, or rounding has grown between them."""
        if comparison.doubt:
            raise NoReference(f"cannot be compared: {comparison.doubt}")
        if self.call.is_unstable or self._compiled.is_unstable:
            raise NoReference(_UNSTABLE)
        found = self._recheck()
        # Code that is new may have changed what the reference then started from.
        is_known = self._is_rehearsed or self._compiled.graphs.issuperset(self.call.graphs)
        if found != "fault" and not is_known:
            raise NoReference(_UNSTEADY)
        if found == "benign" or (found == "match" and not comparison.is_gross):
            self._compiled.is_unstable = True
            raise NoReference(_UNSTABLE)
        worst = comparison.far[0]
        finding = Finding("dynamo", comparison.mismatch(worst), (), self.phase, result=worst.name)
        self.judging.add(verdict.on_finding(finding))
        self.judging.has_compared_python = True
        self.judging.first_fault.keep(self.as_model(), None)

    def _recheck(self) -> str | None:
        """The verdict on the call when it is compiled afresh, after those that came before it."""
        try:
            with self._opened() as subject, progress.hidden():
                return CallCheck(subject).report().verdict
        except Crash:  # of eager, without the guard that drops its warnings
            return None

    def _note_history(self, run: EagerRun) -> None:
        """A call that compiled something decides what code the later ones run."""
        compiled = self._compiled
        if self.eager and not compiled.graphs.issuperset(self.call.graphs):
            compiled.graphs.update(self.call.graphs)
            with places.revisited(self.eager.before), self.eager.modes.entered():
                names, variables = self.eager.names(run), self.eager.variables(run)
                History.add(compiled.earlier, EarlierCall(self._model(), names, variables))

    def _form_to_differentiate(self, run: EagerRun) -> object:
        """None if the checks of its graphs cover the gradients, as seen in a call like it."""
        nodes = list(gradients.nodes_behind((x.grad_fn, x.output_nr) for x in run.roots.values()))
        is_python = (isinstance(x, torch.autograd.function.BackwardCFunction) for x in nodes)
        own = (not isinstance(x, gradients.WithHistory._backward_cls) for x in nodes)
        form = (*self.call.graphs, hash(tuple(map(type, nodes))))
        if run.aliases.has_hooks or any(map(min, is_python, own)):
            return object
        return None if form in self._compiled.differentiated else form

    def crossed(self, derivative: Derivative, found: Gradients) -> None:
        is_due = self._form is not None and not self.judging.first_fault.is_taken
        if not (is_due and self.eager and self.eager.run) or self.call.has_overflowed:
            if not derivative.keeps_graph:
                self.release()
            return
        with self.working():
            if overwritten := self.eager.originals.overwritten():
                raise NoReference(f"needs {overwritten[0].name}, which has since changed")
            if bypassed := self.eager.run.bypassed():
                self.leave_out(f"gives {bypassed[0].name} to an autograd function")
                found = {x: gradient for x, gradient in found.items() if x not in bypassed}
        super().crossed(dataclasses.replace(derivative, wanted=list(found)), found)

    def as_model(self) -> OpenSubject | None:
        return self._opened if self.eager else None

    def _model(self) -> TorchModel:
        assert self.eager is not None and self._arguments is not None
        return TorchModel(
            self._function, self._arguments, self.eager.modes.records_gradients, True, "script"
        )

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Subject]:
        """The call as a model to experiment on, with the program's state as it was before it."""
        assert self.eager is not None
        eager, compiled = self.eager, self._compiled
        with contextlib.ExitStack() as stack:
            for context in (redirect.suspended(), gradients.apart_from_checkpoints()):
                stack.enter_context(context)
            stack.enter_context(places.revisited(eager.before))
            stack.enter_context(eager.originals.revisited())
            stack.enter_context(eager.modes.entered())
            history = History(model := self._model())
            history.earlier, history.shapes = list(compiled.earlier), compiled.shapes
            name = "inductor" if compiled.is_inductor else "fx"
            factory = registry.load(registry.COMPILERS[name].factory)
            subject = factory(history, model.call, compiled.keywords, model.backward)
            yield stack.enter_context(contextlib.closing(subject))


class _Weakly:
    """A listener that passes on to a check for as long as something else holds that."""

    def __init__(self, check: CaptureCheck) -> None:
        self._check = weakref.ref(check)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._check(), name, lambda *_: None)
