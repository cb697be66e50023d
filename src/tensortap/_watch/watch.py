"""A watch: what it was asked for, and the calls that it has seen."""

from __future__ import annotations

import dataclasses
import functools
import logging
import os
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NoReturn

from tensortap._core.errors import Error
from tensortap._core.observer import Observer
from tensortap._core.outline import Moment, Outline
from tensortap._core.records import Event, Value
from tensortap._core.text import counted
from tensortap._observe.log import logged, logger
from tensortap._observe.select import Catalog, Selection
from tensortap._observe.stream import Subscription
from tensortap._report.content import CLEARED, with_about, with_evidence
from tensortap._report.report import Report
from tensortap._watch.alarm import NonFiniteError
from tensortap._watch.call import WatchedCall
from tensortap._watch.first_fault import FirstFault
from tensortap._watch.judging import Judging
from tensortap._watch.recorder import Recorder
from tensortap._watch.search import Ledger, MemoryOf, Search

_NOTHING_SEEN = (
    "NO COMPILED STEP WAS SEEN, so nothing was checked. Only what torch.compile runs with Inductor "
    "in this process can be observed. Make sure that the compiled model is called, that compiling "
    "is not switched off, and that ranks are started by torchrun and not spawned by the script."
)


@dataclass(frozen=True)
class Settings:
    """What a watch was asked to do."""

    callback: Callable[[str, Value], object] | None = None
    on_event: Callable[[Event], object] | None = None
    select: str | Sequence[str] | None = None
    copy: bool = True
    nan: bool = False
    check_every: int | None = None
    record: str | os.PathLike[str] | None = None
    max_size: int | None = None
    title: str = ""
    # It is `check`: calls are held to their Python too, whatever their back end, and may crash.
    is_check: bool = False
    expects_errors: bool = False  # as a test does, so only a failure of the compiler is a crash

    def __post_init__(self) -> None:
        every = self.check_every
        if every is not None and (type(every) is not int or every < 1):
            raise Error(f"check_every must be a whole number from 1 up, not {every!r}.")
        if not isinstance(self.record, str | os.PathLike | None) or self.record == "":
            raise Error(f"record must be the path of a new folder, not {self.record!r}.")


class Listener(ABC):
    """Whoever started the watch."""

    def begun(self, moment: Moment) -> None:  # noqa: B027
        """A call starts."""

    def between_calls(self, is_over: bool) -> None:  # noqa: B027
        """This thread is in no call or backward pass. Unless `is_over`, such a pass may follow."""

    @abstractmethod
    def judged(self, moment: Moment, report: Report, earlier: Report | None) -> None:
        """After a backward pass the call is reported again, in place of `earlier`."""

    def stop(self, moment: Moment, report: Report) -> NoReturn:
        """A NaN or an infinity has reached a result."""
        raise NonFiniteError(report)

    @abstractmethod
    def warn(self, text: str) -> None: ...


class Watch:
    """The state of one `tt.watch` block or one `tensortap run`."""

    def __init__(
        self, settings: Settings, listener: Listener, memory_of: MemoryOf, first_fault: FirstFault
    ) -> None:
        self.settings = settings
        self.calls = self.steps = 0
        self.is_open = True
        self.has_met_scaler = False
        self.first_fault = first_fault
        self.between_calls = listener.between_calls
        self._listener = listener
        self._subscription = Subscription(
            settings.callback, settings.on_event, settings.select, copy=settings.copy
        )
        selection = self._subscription.selection
        self._ledger = Ledger(memory_of) if settings.nan else None
        self._recorder = None
        if settings.record is not None:
            wanted = functools.cache(selection.matches) if selection else None
            self._recorder = Recorder(
                settings.record, settings.max_size, settings.title, wanted, self.warn
            )
        self._lock = threading.Lock()
        self._said: dict[str, None] = {}
        self._outlines: dict[Outline, None] = {}
        self._calls_without_steps = 0

    def require_room(self, rank: int, ranks: int) -> None:
        """Refuse a folder that is taken, before any long work."""
        if self._recorder:
            self._recorder.require_unused(rank, ranks)

    def begin(self, function: str, iteration: int, rank: int, ranks: int) -> WatchedCall:
        with self._lock:
            moment = Moment(self.calls, iteration, function, rank, ranks)
            self.calls += 1
        self._listener.begun(moment)
        settings = self.settings
        observers = [logged(Observer())] if logger.isEnabledFor(logging.DEBUG) else []
        if self._recorder:
            observers.append(self._recorder.observer(moment))
        if settings.callback or settings.on_event:
            observers.append(self._subscription.observer(moment.call, rank))
        is_judged = settings.check_every is not None and iteration % settings.check_every == 0
        search = Search(self._ledger, moment) if self._ledger else None
        judging = Judging(moment, self.first_fault, not settings.is_check) if is_judged else None
        return WatchedCall(moment, observers, search, judging)

    def count(self, outline: Outline, may_overflow: bool) -> None:
        with self._lock:
            self.has_met_scaler |= may_overflow
            self.steps += len(outline.graph.kernels)
            if self._subscription.selection:
                self._outlines[outline] = None

    def count_call_without_steps(self) -> None:
        with self._lock:
            self._calls_without_steps += 1

    def publish(self, call: WatchedCall, is_final: bool) -> None:
        """Report on a judged call. It is not final while a backward pass may follow."""
        if call.judging is None:
            return
        report = call.judging.report()
        # Reports pile up over a long run, and the table of a healthy call is never looked at.
        if report.verdict in CLEARED and not self.settings.is_check:
            report = with_evidence(report, rows=())
        earlier, call.report = call.report, report
        is_news = earlier is None or earlier.verdict != "fault"
        if self._recorder and is_news and (is_final or report.verdict == "fault"):
            self._recorder.add_finding(report, call.moment)
        with self._lock:
            self._listener.judged(call.moment, report, earlier)

    def stop(self, call: WatchedCall, report: Report, warnings: Sequence[str]) -> NoReturn:
        report = _of_call(dataclasses.replace(report, warnings=tuple(warnings)), call)
        if self._recorder:
            self._recorder.add_finding(report, call.moment)
        self._listener.stop(call.moment, report)

    def warn(self, text: str) -> None:
        """Say something once."""
        if text not in self._said:
            self._said[text] = None
            self._listener.warn(text)

    def close(self, rank: int, ranks: int, ran_through: bool) -> None:
        """End the watch. What it did not get to see is news only if the program `ran_through`."""
        if not self.is_open:
            return
        self.is_open = False
        remarks = self._gaps() if ran_through else []
        if self._recorder:
            with self._recorder.writer(rank, ranks) as writer:
                for text in (*self._said, *remarks):
                    writer.note(text)
        for text in remarks:
            self.warn(text)

    def _gaps(self) -> list[str]:
        if self.steps == 0:
            return [_NOTHING_SEEN]
        gaps = []
        if self._calls_without_steps:
            gaps.append(
                f"{self._calls_without_steps:,} of {counted(self.calls, 'call')} ran no compiled "
                "step, and went unchecked. Past its recompile limit, torch.compile runs a "
                "function in eager."
            )
        if selection := self._subscription.selection:
            gaps.extend(_unmatched(selection, list(self._outlines)))
        return gaps


def _of_call(report: Report, call: WatchedCall) -> Report:
    about = {"Model": call.moment.function, "Compiler": "inductor", "Options": "not recorded"}
    return with_about(report, about)


def _unmatched(selection: Selection, outlines: Sequence[Outline]) -> list[str]:
    catalog = Catalog()
    for outline in outlines:
        catalog.enter(outline.graph, {})
    try:
        selection.require_match(catalog.candidates)
    except Error as error:
        return [str(error)]
    return []


def rank_and_ranks() -> tuple[int, int]:
    """The rank, and the number of ranks. A launcher knows them before torch does."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    rank, ranks = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    if rank.isdecimal() and ranks.isdecimal() and int(rank) < int(ranks):
        return int(rank), int(ranks)
    return 0, 1
