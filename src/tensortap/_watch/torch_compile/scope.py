"""The calls that one watch covers."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Mapping
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch.utils.weak import WeakIdKeyDictionary

from tensortap._models.pytorch import objects
from tensortap._watch.torch_compile.memory import local_parts, memory_of
from tensortap._watch.watch import rank_and_ranks

if TYPE_CHECKING:
    from tensortap._report.report import Report
    from tensortap._watch.call import WatchedCall
    from tensortap._watch.execution import Execution
    from tensortap._watch.watch import Watch

# A gradient scaler halves its scale at each overflow. This far down, the scale is not the cause.
_SMALLEST_USEFUL_SCALE = 2.0**-8

running_call: ContextVar[CompiledCall | None] = ContextVar("running_call", default=None)


class Scope:
    """The calls of the threads that one watch covers."""

    def __init__(self, watch: Watch) -> None:
        self.watch = watch
        self.process = os.getpid()
        # For each thread that is between a gradient scaler's `scale` and `update`, the scale.
        self.scales: dict[int, float] = {}
        self._lock = threading.Lock()
        self._latest = WeakIdKeyDictionary()  # by module or code, then by name: the last call

    def begin(self, function: Any) -> tuple[CompiledCall, bool]:
        """A call of a compiled function, and whether it is a new one."""
        owner, name = _identify(function)
        with self._lock:
            latest: dict[str, CompiledCall] = self._latest.setdefault(owner, {})
            earlier = latest.get(name)
            # A checkpoint runs a function again during the backward pass of the same iteration.
            if earlier and earlier.is_recomputable() and torch._C._current_autograd_node():
                return earlier, False
            iteration = earlier.watched.moment.iteration + 1 if earlier else 0
            watched = self.watch.begin(name, iteration, *rank_and_ranks())
            call = latest[name] = CompiledCall(self, watched, owner)
        return call, True


class CompiledCall:
    """The outermost call of a compiled function, whatever graphs and graph breaks it has."""

    def __init__(self, scope: Scope, watched: WatchedCall, owner: Any) -> None:
        self.scope = scope
        self.watched = watched
        self.owner = weakref.ref(owner)
        self.is_running = True
        self.awaits_backward = False
        self.blind_spots: dict[str, None] = {}
        self._thread = threading.get_ident()
        self._task = torch._C._current_graph_task_id()
        self._finite: dict[int, tuple[weakref.ref[Any], int]] = {}

    def is_recomputable(self) -> bool:
        return bool(self._task < 0)

    def _may_overflow(self) -> bool:
        return self.scope.scales.get(self._thread, 0.0) >= _SMALLEST_USEFUL_SCALE

    def run(self, execution: Execution, is_differentiated: bool = False) -> bool:
        """What autograd records is a forward pass, also between two accumulated backward passes."""
        may_overflow = self._may_overflow() and not is_differentiated
        self.scope.watch.count(execution.outline, may_overflow)
        return self.watched.run(execution, may_overflow)

    def note_finite(self, results: Mapping[str, Any]) -> None:
        """Remember what a graph's results were found to be, to spare them a second look."""
        if self.watched.search and not self.watched.is_suspect:
            tensors = (x for x in results.values() if isinstance(x, torch.Tensor))
            self._finite = {id(x): (weakref.ref(x), _version(x)) for x in tensors}

    def _is_known_finite(self, value: Any) -> bool:
        known = self._finite.get(id(value))
        return known is not None and known[0]() is value and known[1] == _version(value)

    def finish(self, result: Any, arguments: Any) -> None:
        """The function has returned `result`."""
        self.is_running = False
        watch, watched = self.scope.watch, self.watched
        for spot in self.blind_spots:
            watch.warn(f"{watched.moment.function} is not observed in full, since {spot}.")
            if watched.judging:
                watched.judging.leave_out(spot)
        if not (watched.steps or self.blind_spots):
            watch.count_call_without_steps()
        self.publish()
        if watched.search is None or (self._may_overflow() and not self.awaits_backward):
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
        if (scale := self.scope.scales.get(self._thread)) is not None and not self._may_overflow():
            warnings.append(f"The gradient scaler has backed off to {scale:.3g}, to no effect.")
        self.scope.watch.stop(self.watched, report, warnings)


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else int(tensor._version)


def _leaves(value: Any, path: str) -> dict[str, Any]:
    leaves = objects.named_leaves(value, path)
    return {name: part for name, leaf in leaves for part in local_parts(leaf)}


def _identify(function: Any) -> tuple[Any, str]:
    """The module or the code that was compiled, which outlives any one `torch.compile` of it."""
    while not (isinstance(function, torch.nn.Module) or hasattr(function, "__self__")):
        if not hasattr(function, "__wrapped__"):
            name = getattr(function, "__name__", type(function).__name__)
            return getattr(function, "__code__", type(function)), name
        function = function.__wrapped__
    owner = getattr(function, "__self__", function)
    if not isinstance(owner, torch.nn.Module):
        return getattr(function, "__code__", function), function.__name__
    method = "" if owner is function else function.__name__
    is_whole = method in ("", "forward", "__call__", "_call_impl", "_wrapped_call_impl")
    return owner, type(owner).__name__ if is_whole else f"{type(owner).__name__}.{method}"
