"""What a subject behind `torch.compile` does whatever its back end."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import torch

from tensortap._compilers.dynamo import workarounds
from tensortap._compilers.dynamo.compiled import Compiled, MakeBackend, run_once
from tensortap._compilers.dynamo.fragments import graphs, statements
from tensortap._compilers.dynamo.fragments.runner import FragmentRunner
from tensortap._compilers.dynamo.observing import GuardedObserver
from tensortap._compilers.dynamo.redirect import Backend, keywords_of
from tensortap._compilers.dynamo.stages.search import DYNAMO, StageBackend, StageSearch
from tensortap._core.errors import Error
from tensortap._core.experiments import Fragments, UntriedWorkaround
from tensortap._core.findings import Audit, Finding
from tensortap._core.observer import Observer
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
        self.model = TorchModel(model, call, backward, with_facts=True)
        # Whom the graphs report to, in each thread that runs the model.
        self.observer: ContextVar[Observer | None] = ContextVar("observer", default=None)
        self._notes = compat.caveats()
        self.instrumented: Callable[..., Any]
        self.stage_search: StageSearch  # once the earlier stages have been asked for

    @property
    def notes(self) -> Sequence[str]:
        return self._notes

    def run(self, call: Call | None, observer: Observer) -> object:
        with self._followed_by(observer):
            return self.model.invoke(self.instrumented, call)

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
        return Compiled(self.model, self.keywords, self.plain_backend)

    def plain(self) -> Results:
        return self.plainly_compiled.results()

    def reference_for(self, compiled: Results, own: Results) -> Reference:
        assert isinstance(compiled, Drawn) and isinstance(own, Drawn)
        return self.model.reference_for(compiled.draws, own)

    def earlier_stages(self, reference: Reference, wrong: Collection[str]) -> Iterable[Audit]:
        assert isinstance(reference, EagerReference)
        run_with = functools.partial(run_once, self.model, self.keywords)
        self.stage_search = StageSearch(
            reference, run_with, ModulePaths(self.model.function), wrong
        )
        yield self.stage_search.earliest(self.stages)

    def fragments(self, finding: Finding) -> Iterable[Fragments]:
        backward = self.model.backward
        runner = FragmentRunner(self.plain_backend, self.plain_name, self.keywords, backward)
        kinds: list[Callable[..., Iterable[Fragments]]] = [graphs.of_finding, statements.of_finding]
        # What Dynamo gets wrong is mostly Python, of which its graph shows nothing.
        for fragments in reversed(kinds) if finding.stage == "dynamo" else kinds:
            yield from fragments(self.model, finding, runner)

    def workarounds(self, finding: Finding) -> Iterable[UntriedWorkaround]:
        yield from workarounds.leaving_to_eager(self.model, finding, self.afresh)
        for name in self.lower_backends:
            yield workarounds.lower_backend(self.model, name, self.keywords)
        yield UntriedWorkaround("backend", "disable=True", self.reference)

    def afresh(self) -> Results:
        return run_once(self.model, self.keywords, self.recording_backend)

    def recording_backend(self, settings: Mapping[str, Any]) -> Backend:
        """Like `plain_backend`, but its runs record the random numbers that they draw."""
        return self.plain_backend(settings)

    def close(self) -> None:
        for compiled in (vars(self).get("plainly_compiled"), self.instrumented):
            if isinstance(compiled, Compiled):
                compiled.close()

    def observed(self, observer: Observer) -> Results:
        with self._followed_by(observer) as guarded:
            found = self.model.results(self.instrumented, "fails at run time once compiled")
        if guarded.graphs == 0:
            self.why_uncompiled = "nothing was compiled"
            self._notes.append(_NOTHING_COMPILED)
        return found


def _is_switched_off() -> bool:
    stance = torch._dynamo.eval_frame._stance.stance
    disabled = torch._dynamo.config.disable or os.environ.get("TORCHDYNAMO_DISABLE") == "1"
    return bool(disabled or stance != "default")
