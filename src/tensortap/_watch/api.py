"""Joins a watch to the framework that it follows."""

from __future__ import annotations

import contextlib
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from tensortap._core import lines, registry
from tensortap._core.outline import Moment
from tensortap._core.records import Event, Value
from tensortap._diagnose.checker import Checker
from tensortap._report.report import Report
from tensortap._watch.alarm import NonFiniteError
from tensortap._watch.first_fault import FirstFault
from tensortap._watch.imports import once_imported
from tensortap._watch.live_check import LiveCheck
from tensortap._watch.torch_compile.memory import memory_of
from tensortap._watch.watch import Listener, Settings, Watch, rank_and_ranks

__all__ = ["NonFiniteError", "Watcher", "watch"]


@dataclass(frozen=True)
class Watcher:
    """What `watch` yields. `reports` has one report for each judged call, in order."""

    reports: list[Report] = field(default_factory=list)


def watch(
    *,
    callback: Callable[[str, Value], object] | None = None,
    on_event: Callable[[Event], object] | None = None,
    select: str | Sequence[str] | None = None,
    nan: bool = False,
    check_every: int | None = None,
    record: str | os.PathLike[str] | None = None,
    eager: bool = False,
) -> contextlib.AbstractContextManager[Watcher]:
    """Observe all that `torch.compile` runs in a `with` block, forward and backward.

    Args:
        callback: Gets the name and the value of each step.
        on_event: Gets the same as an `Event`, which also has the line and the call.
        select: Globs of names or module paths, or lines such as "model.py:42". Only those
            values are passed on, or are kept whole in a recording.
        nan: Whether to stop when a NaN or an infinity reaches a result, in eager code too.
        check_every: Judge every Nth call of each compiled function, as `check` would.
        record: A new folder, for `diff` and `open_recording`.
        eager: Whether all of the above covers the operations outside compiled code too.

    Returns:
        A context manager. Its value has the `reports` of the calls that were judged.

    Raises:
        NonFiniteError: Under `nan`. Its `report` has the line where the NaN was born.
        Error: An argument is wrong, or the folder is in use.

    >>> weight = torch.zeros(2, requires_grad=True)
    >>> try:
    ...     with tt.watch(nan=True):
    ...         weight.sqrt().sum().backward()
    ... except tt.NonFiniteError as error:
    ...     print(error.report.culprit.phase)
    backward
    """
    settings = Settings(
        callback, on_event, select, True, nan, check_every, record, eager=eager, title="watch"
    )
    caller = _Caller()
    return _watching_block(open_watch(settings, caller), caller.watcher)


def open_watch(settings: Settings, listener: Listener) -> Watch:
    opened = Watch(settings, listener, memory_of, FirstFault())
    opened.require_room(*rank_and_ranks())
    return opened


def close_watch(opened: Watch, ran_through: bool) -> None:
    opened.close(*rank_and_ranks(), ran_through)


@contextlib.contextmanager
def _watching_block(opened: Watch, watcher: Watcher) -> Iterator[Watcher]:
    registry.require("torch")
    from tensortap._watch.torch_compile.attach import attached

    ran_through = False
    try:
        with attached(opened), _following_eager(opened):
            yield watcher
        ran_through = True
    finally:
        close_watch(opened, ran_through)


def _following_eager(opened: Watch) -> contextlib.AbstractContextManager[None]:
    if not (opened.settings.eager or opened.settings.nan):
        return contextlib.nullcontext()
    from tensortap._watch.eager.attach import attached

    return attached(opened)


@contextlib.contextmanager
def watching_process(opened: Watch) -> Iterator[None]:
    """Watch all threads. Torch is left for the program to import, after it has set its options."""
    with contextlib.ExitStack() as stack:

        def attach() -> None:
            from tensortap._watch.torch_compile.attach import attached

            stack.enter_context(attached(opened, everywhere=True))

        def follow() -> None:
            stack.enter_context(_following_eager(opened))

        with once_imported("torch", follow), once_imported("torch._dynamo", attach):
            yield


@contextlib.contextmanager
def checking_process(
    checker: Checker,
    between_calls: Callable[[bool], None] = lambda is_over: None,
    expects_errors: bool = False,
) -> Iterator[LiveCheck]:
    """Give `checker` the report on each compiled call, of all threads and forked processes."""
    settings = Settings(check_every=1, is_check=True, expects_errors=expects_errors)
    with contextlib.closing(LiveCheck(checker, between_calls)) as live:
        opened = Watch(settings, live, memory_of, live.first_fault)
        try:
            with watching_process(opened):
                yield live
            live.catch_up()
        finally:
            close_watch(opened, ran_through=False)


class _Caller(Listener):
    """Tells the code around a `with` block, in Python's own ways."""

    def __init__(self) -> None:
        self.watcher = Watcher()
        self._positions: dict[Moment, int] = {}

    def judged(self, moment: Moment, report: Report, earlier: Report | None) -> None:
        reports, position = self.watcher.reports, self._positions.get(moment, -1)
        if 0 <= position < len(reports) and reports[position] is earlier:
            reports[position] = report
        else:
            self._positions[moment] = len(reports)
            reports.append(report)

    def warn(self, text: str) -> None:
        warnings.warn(f"tensortap.watch: {text}", RuntimeWarning, stacklevel=_levels_to_user())


def _levels_to_user() -> int:
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    own = (at for at, x in enumerate(frames, 1) if not lines.is_plumbing(x.f_code.co_filename))
    return next(own, 1)
