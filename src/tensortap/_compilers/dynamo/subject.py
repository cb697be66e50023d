"""What a subject behind `torch.compile` does whatever its back end."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import torch

from tensortap._compilers.dynamo import workarounds
from tensortap._compilers.dynamo.compiled import FAILS, Compiled, MakeBackend, run_once
from tensortap._compilers.dynamo.fragments import graphs, statements, stretches
from tensortap._compilers.dynamo.fragments.runner import FragmentRunner
from tensortap._compilers.dynamo.history import History
from tensortap._compilers.dynamo.observing import GuardedObserver
from tensortap._compilers.dynamo.redirect import Backend, keywords_of
from tensortap._compilers.dynamo.stages.search import DYNAMO, StageBackend, StageSearch
from tensortap._core.crashes import Crash
from tensortap._core.errors import Error
from tensortap._core.experiments import Fragments, UntriedWorkaround
from tensortap._core.findings import Audit, Finding
from tensortap._core.observer import Observer
from tensortap._core.records import Stage
from tensortap._core.results import Reference, Results
from tensortap._core.subject import Call, Subject
from tensortap._models.pytorch import failures, reference
from tensortap._models.pytorch.draws import Drawn
from tensortap._models.pytorch.model import TorchModel
from tensortap._models.pytorch.origins import ModulePaths
from tensortap._models.pytorch.reference import EagerReference
from tensortap._torch import compat

_NOTHING_COMPILED = (
    "torch.compile captured no graph, so all of the model ran in eager. "
    "TORCH_LOGS=graph_breaks shows why."
)


class DynamoSubject(Subject):
    """A PyTorch model under `torch.compile`, whose graphs are known only once it runs."""

    reference_name = reference.NAME
    kernel_stage = "codegen"  # a kernel is held to the graph that all passes have been through
    stages: Sequence[StageBackend] = (DYNAMO,)
    lower_backends: Sequence[str] = ()
    # The back end that a user would name, and its like that we may call.
    plain_name: str
    plain_backend: MakeBackend

    def __init__(self, model: Any, call: Call, options: Mapping[str, Any], backward: bool) -> None:
        if options.get("backend", "inductor") != "inductor":
            raise Error("Choose the back end with the backend argument, not among the options.")
        self.keywords = {k: v for k, v in (options or keywords_of(model)).items() if k != "backend"}
        if not isinstance(model, TorchModel | History):
            model = TorchModel(model, call, backward, with_facts=True)
        self.history = model if isinstance(model, History) else History(model)
        self._given = call
        self._undo = contextlib.ExitStack()
        self._has_saved_weights = False
        self._known_compiles = 0
        self._stages: dict[MakeBackend, Compiled] = {}
        # Whom the graphs report to, in each thread that runs the model.
        self.observer: ContextVar[Observer | None] = ContextVar("observer", default=None)
        self._notes = compat.caveats()
        self.instrumented: Compiled
        self.stage_search: StageSearch  # once the earlier stages have been asked for

    @property
    def notes(self) -> Sequence[str]:
        return [*self._notes, *[_NOTHING_COMPILED] * bool(self.why_uncompiled)]

    def note(self, text: str) -> None:
        self._notes.append(text)

    @property
    def model(self) -> TorchModel:
        return self.history.model

    def observable(self) -> Callable[..., Any]:
        """The model, with graphs that report to `observer`."""
        return self.instrumented.function_for(self.model)

    def turn_to(self, call: Call) -> None:
        model = self.model
        self.note_compiles()
        model.save(self._given, not self._has_saved_weights, self._undo)
        self._has_saved_weights = True
        with failures.explained(FAILS):
            self.carry_out(self._given)
        function = model.function
        self._given = model.fitted(call)
        self.follow(TorchModel(function, self._given, model.backward, with_facts=True))

    def carry_out(self, call: Call) -> None:
        self.model.invoke(self.plainly_compiled.function_for(self.model), call)

    def follow(self, model: TorchModel) -> None:
        """Judge another call."""
        self.history.model = model
        self.why_uncompiled = None
        vars(self).pop("stage_search", None)  # it holds results

    def note_compiles(self) -> None:
        """Call before the example is carried out. It is history if it compiled anything."""
        if (compiles := self.instrumented.learned.compiles) != self._known_compiles:
            self._known_compiles = compiles
            self.history.keep()

    def without_earlier_calls(self) -> Results | None:
        if not self.history.earlier:
            return None
        return run_once(self.history.without_earlier_calls(), self.keywords, self.recording_backend)

    def forget_earlier_calls(self) -> None:
        self.history.earlier.clear()

    def run(self, call: Call | None, observer: Observer) -> object:
        with self._followed_by(observer):
            return self.model.invoke(self.observable(), call)

    @contextlib.contextmanager
    def _followed_by(self, observer: Observer) -> Iterator[GuardedObserver]:
        token = self.observer.set(guarded := GuardedObserver(observer))
        try:
            yield guarded
        except Exception as error:
            if error is guarded.raised or (isinstance(error, Error) and not guarded.raised):
                raise
            if guarded.raised and isinstance(error, Error):
                raise guarded.raised from None  # it is not a failure of the model's
            raise failures.describe(error, "fails") from error
        finally:
            self.observer.reset(token)
        if guarded.graphs == 0 and _is_switched_off():
            raise Error(
                "torch.compile is switched off, so there is nothing to observe. Unset "
                "TORCHDYNAMO_DISABLE and TORCH_COMPILE_DISABLE, and keep the default stance."
            )

    def trial(self, call: Call | None, observer: Observer) -> None:
        with self.model.preserving(call) as scratch:
            self.run(scratch, observer)

    def reference(self, precise: bool = False) -> Results:
        return self.model.reference(precise)

    @functools.cached_property
    def plainly_compiled(self) -> Compiled:
        return Compiled(self.history, self.keywords, self.plain_backend)

    def plain(self) -> Results:
        return self.plainly_compiled.results()

    def reference_for(self, compiled: Results, own: Results) -> Reference:
        assert isinstance(compiled, Drawn) and isinstance(own, Drawn)
        return self.model.reference_for(compiled.draws, own)

    def earlier_stages(self, reference: Reference, wrong: Collection[str]) -> Iterable[Audit]:
        assert isinstance(reference, EagerReference)
        paths = ModulePaths(self.model.function)
        self.stage_search = StageSearch(reference, self._run_stage, paths, wrong)
        yield self.stage_search.earliest(self.stages)

    def _run_stage(self, make: MakeBackend) -> Results:
        """Every call may need the stages, so their code is kept."""
        if all(make is not stage.make for stage in self.stages):
            return run_once(self.history, self.keywords, make)
        if make not in self._stages:
            self._stages[make] = Compiled(self.history, self.keywords, make)
        return self._stages[make].results()

    def stage_of(self, crash: Crash) -> Stage | None:
        for backend in self.stages:
            # A pass may also leave a graph that runs and cannot be lowered: the pass search tells.
            if backend.stage != "graph-pass":
                try:
                    self._run_stage(backend.make)
                except Crash:
                    return backend.stage
        return None

    def fragments(self, finding: Finding) -> Iterable[Fragments]:
        runner = self.runner_for(finding)
        yield from self.fragments_under(runner, finding)
        if finding.stage != "dynamo":
            yield from stretches.of_finding(self.history, finding, runner)

    def runner_for(self, finding: Finding) -> FragmentRunner:
        backward = self.model.backward
        return FragmentRunner(
            self.plain_backend, self.plain_name, self.keywords, backward, finding.crash
        )

    def fragments_under(self, runner: FragmentRunner, finding: Finding) -> Iterable[Fragments]:
        kinds: list[Callable[..., Iterable[Fragments]]] = [graphs.of_finding, statements.of_finding]
        # What Dynamo gets wrong is mostly Python, of which its graph shows nothing.
        if finding.stage == "dynamo" or finding.needs_earlier_calls:
            kinds.reverse()
        for fragments in kinds[:1] if finding.crash and finding.stage == "dynamo" else kinds:
            yield from fragments(self.history, finding, runner)

    def leaving_to_eager(self, finding: Finding) -> Iterable[UntriedWorkaround]:
        with_breaks = {key: x for key, x in self.keywords.items() if key != "fullgraph"}
        run = functools.partial(run_once, self.history, with_breaks, self.recording_backend)
        note = "# With fullgraph=False.\n" if self.keywords.get("fullgraph") else ""
        for untried in workarounds.leaving_to_eager(self.model, finding, run):
            yield dataclasses.replace(untried, text=note + untried.text)

    def workarounds(self, finding: Finding) -> Iterable[UntriedWorkaround]:
        yield from self.leaving_to_eager(finding)
        for name in self.lower_backends:
            yield workarounds.lower_backend(self.history, name, self.keywords)
        yield UntriedWorkaround("backend", "disable=True", self.reference)

    def recording_backend(self, settings: Mapping[str, Any]) -> Backend:
        """Like `plain_backend`, but its runs record the random numbers that they draw."""
        return self.plain_backend(settings)

    def close(self) -> None:
        self._undo.close()
        plain = vars(self).get("plainly_compiled")
        for compiled in filter(None, [plain, self.instrumented, *self._stages.values()]):
            compiled.close()

    def observed(self, observer: Observer) -> Results:
        self.instrumented.catch_up()
        with self._followed_by(observer) as guarded:
            found = self.model.results(self.observable(), FAILS)
        if guarded.graphs == 0:
            self.why_uncompiled = "nothing was compiled"
        return found


def _is_switched_off() -> bool:
    stance = torch._dynamo.eval_frame._stance.stance
    disabled = torch._dynamo.config.disable or os.environ.get("TORCHDYNAMO_DISABLE") == "1"
    return bool(disabled or stance != "default")
