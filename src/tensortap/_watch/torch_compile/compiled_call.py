"""One call of a compiled function, as a watch follows it."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from tensortap._models.pytorch import objects
from tensortap._models.pytorch.draws import recording
from tensortap._watch.torch_compile.memory import local_parts, memory_of

if TYPE_CHECKING:
    from tensortap._report.report import Report
    from tensortap._watch.call import WatchedCall
    from tensortap._watch.execution import Execution
    from tensortap._watch.first_fault import OpenSubject
    from tensortap._watch.judging import JudgedKernels
    from tensortap._watch.torch_compile.capture import CaptureCheck
    from tensortap._watch.torch_compile.captured_graph import CapturedGraph
    from tensortap._watch.torch_compile.graph_check import GraphCheck
    from tensortap._watch.torch_compile.scope import Scope

_NOT_IN_FULL = "is not observed in full"

running_call: ContextVar[CompiledCall | None] = ContextVar("running_call", default=None)


class CompiledCall:
    """The outermost call of a compiled function, whatever graphs and graph breaks it has."""

    def __init__(self, scope: Scope, watched: WatchedCall, owner: Any) -> None:
        self.scope = scope
        self.watched = watched
        self.owner = weakref.ref(owner)
        self.is_running = True
        self.is_judged = watched.judging is not None
        self.is_captured_whole = False  # so Dynamo's code runs, even where it makes no graph
        self.awaits_backward = False
        self.has_overflowed = False
        self.is_unstable = False  # a graph has turned rounding into a large difference
        # Why some steps were not seen, each with whether the results are judged all the same.
        self.blind_spots: dict[str, bool] = {}
        self.graphs: list[CapturedGraph] = []  # that were judged
        self.graph_check: GraphCheck | None = None  # of the one that is running
        self.failed_graph: Callable[[], OpenSubject] | None = None  # that did not compile
        self.capture: weakref.ref[CaptureCheck] | None = None
        self._running = contextlib.ExitStack()
        self._thread = threading.get_ident()
        self._task = torch._C._current_graph_task_id()
        self._finite: dict[int, tuple[weakref.ref[Any], int]] = {}

    def follow(self, check: CaptureCheck) -> None:
        """Hold the check for as long as the call runs, and record the call's draws for it."""
        self._running.callback(lambda _: None, check)
        if check.eager:
            self._running.callback(recording.set, recording.get())
            recording.set(check.eager.record)

    def as_model(self) -> OpenSubject | None:
        capture = self.capture and self.capture()
        return capture.as_model() if capture else None

    def is_recomputable(self) -> bool:
        return bool(self._task < 0)

    def may_overflow(self) -> bool:
        return self.scope.watch.may_overflow(self._thread)

    def overflowed(self, reason: str) -> None:
        """The program drops these gradients, so they do not keep a whole check from clearing."""
        self.has_overflowed = True
        if (judging := self.watched.judging) and not self.scope.watch.settings.is_check:
            judging.leave_out(reason)
        elif judging:
            judging.unchecked[f"the gradients of {self.watched.moment.function}"] = reason

    def run(
        self, execution: Execution, steps: JudgedKernels | None, is_differentiated: bool
    ) -> bool:
        """What autograd records is a forward pass, also between two accumulated backward passes."""
        may_overflow = self.may_overflow() and not is_differentiated
        self.scope.watch.count(execution.outline)
        return self.watched.run(execution, steps, may_overflow)

    def note_finite(self, results: Mapping[str, Any]) -> None:
        """Remember what a graph's results were found to be, to spare them a second look."""
        if self.watched.search and not self.watched.is_suspect:
            tensors = (x for x in results.values() if isinstance(x, torch.Tensor))
            self._finite = {id(x): (weakref.ref(x), _version(x)) for x in tensors}

    def _is_known_finite(self, value: Any) -> bool:
        known = self._finite.get(id(value))
        return known is not None and known[0]() is value and known[1] == _version(value)

    def interrupted(self) -> None:
        if (judging := self.watched.judging) and not judging.was_interrupted:
            judging.leave_out(f"{self.watched.moment.function} was interrupted, and may hang")

    def raised(self, error: BaseException) -> None:
        """A call that raises, as it does in eager, has no results to be left unchecked."""
        self.is_running, capture = False, self.capture and self.capture()
        self._running.close()
        settings, judging = self.scope.watch.settings, self.watched.judging
        if settings.is_check and not isinstance(error, Exception):
            self.interrupted()
        elif capture and isinstance(error, Exception):
            capture.raised(error, settings.expects_errors)
        self.failed_graph = None
        if judging and not judging.is_empty:
            self.publish()

    def finish(self, result: Any, arguments: Any) -> None:
        """The function has returned `result`."""
        self.is_running = False
        watch, watched = self.scope.watch, self.watched
        capture = self.capture and self.capture()
        self._running.close()
        if capture:
            capture.returned(result)
        for spot, is_judged in self.blind_spots.items():
            unseen = "has its results judged, but not its steps" if is_judged else _NOT_IN_FULL
            watch.warn(f"{watched.moment.function} {unseen}, since {spot}.")
            if watched.judging and not is_judged:
                watched.judging.leave_out(spot)
        if not (watched.steps or self.blind_spots):
            watch.count_call_without_steps()
        self.publish()
        if watched.search is None or (self.may_overflow() and not self.awaits_backward):
            return
        results = _leaves(result, "output")
        doubted = {name: x for name, x in results.items() if not self._is_known_finite(x)}
        if (doubted or watched.is_suspect) and watched.alarm_for(doubted, "forward"):
            # An argument that is only handed back, like a half-filled cache, is not a result.
            given = {id(memory_of(x)) for x in _leaves(arguments, "").values()} - {id(None)}
            made = {name: x for name, x in doubted.items() if id(memory_of(x)) not in given}
            if report := watched.alarm_for(made, "forward"):
                self.stop(report)

    def publish(self) -> None:
        self.scope.watch.publish(self.watched, is_final=not self.awaits_backward)

    def stop(self, report: Report) -> NoReturn:
        warnings = [f"Not everything was observed, since {spot}." for spot in self.blind_spots]
        self.scope.watch.stop(self.watched.moment, report, warnings, self._thread)


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else int(tensor._version)


def _leaves(value: Any, path: str) -> dict[str, Any]:
    leaves = objects.named_leaves(value, path)
    return {name: part for name, leaf in leaves for part in local_parts(leaf)}
