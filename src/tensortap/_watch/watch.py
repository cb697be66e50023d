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
from tensortap._core.graph import Graph
from tensortap._core.observer import Observer, Together
from tensortap._core.outline import Moment, Outline
from tensortap._core.records import Event, Value
from tensortap._core.text import counted
from tensortap._observe.log import logged, logger
from tensortap._observe.select import Catalog, Patterns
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
    "is not switched off, and that ranks are started by torchrun and not spawned by the script. "
    "To watch code that is not compiled, add --eager."
)
_ONLY_NANS = (
    "No compiled step was seen, so only NaNs were looked for. Add --eager for the other options."
)
# A gradient scaler halves its scale at each overflow. This far down, the scale is not the cause.
_SMALLEST_USEFUL_SCALE = 2.0**-8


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
    eager: bool = False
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
        self.calls = self.steps = self.operations = 0  # the last are eager
        self.optimizer_steps = 0  # which only the following of eager code sees
        self.observers: list[Observer] = []  # of every call
        self.before_closing: list[Callable[[], None]] = []
        self.is_own_code: Callable[[], bool] = bool  # whether ours runs in this thread
        # For each thread that is between a gradient scaler's `scale` and `update`, the scale.
        self.scales: dict[int, float] = {}
        self.is_open = True
        self.has_met_scaler = False
        self.first_fault = first_fault
        self.between_calls = listener.between_calls
        self._listener = listener
        self._subscription = Subscription(
            settings.callback, settings.on_event, settings.select, copy=settings.copy
        )
        selection = self._subscription.selection
        self.ledger = Ledger(memory_of) if settings.nan else None
        self.recorder = None
        if settings.record is not None:
            wanted = functools.cache(selection.matches) if selection else None
            self.recorder = Recorder(
                settings.record, settings.max_size, settings.title, wanted, self.warn
            )
        self._lock = threading.Lock()
        self._said: dict[str, None] = {}
        self._graphs: dict[Graph, None] = {}
        self._has_failed = False
        self._calls_without_steps = 0

    def require_room(self, rank: int, ranks: int) -> None:
        """Refuse a folder that is taken, before any long work."""
        if self.recorder:
            self.recorder.require_unused(rank, ranks)

    def begin(self, function: str, iteration: int, rank: int, ranks: int) -> WatchedCall:
        with self._lock:
            moment = Moment(self.calls, iteration, function, rank, ranks)
            self.calls += 1
        self._listener.begun(moment)
        settings = self.settings
        observers = [logged(Observer())] if logger.isEnabledFor(logging.DEBUG) else []
        observers += self.observers
        if self.recorder:
            observers.append(self.recorder.observer(moment))
        if settings.callback or settings.on_event:
            observers.append(self._subscription.observer(moment.call, rank))
        is_judged = settings.check_every is not None and iteration % settings.check_every == 0
        search = Search(self.ledger, moment) if self.ledger else None
        judging = Judging(moment, self.first_fault, not settings.is_check) if is_judged else None
        return WatchedCall(moment, observers, search, judging)

    def count(self, outline: Outline) -> None:
        with self._lock:
            self.steps += len(outline.graph.kernels)
        self.note_graph(outline.graph)

    def note_graph(self, graph: Graph) -> None:
        if self._subscription.selection:
            self._graphs[graph] = None

    def eager_observer(self, moment: Moment) -> Observer:
        """For the operators of one stretch of eager code."""
        observers = [self._subscription.observer(moment.call, moment.rank)]
        if self.recorder and self._subscription.selection:
            observers.append(self.recorder.observer(moment, only_wanted=True))
        return Together(*observers)

    def may_overflow(self, thread: int | None = None) -> bool:
        """Whether a thread's gradients are scaled ones, which the program checks itself."""
        is_scaled = self.scales.get(thread or threading.get_ident(), 0.0) >= _SMALLEST_USEFUL_SCALE
        self.has_met_scaler |= is_scaled
        return is_scaled

    def count_call_without_steps(self) -> None:
        with self._lock:
            self._calls_without_steps += 1

    def publish(self, call: WatchedCall, is_final: bool) -> None:
        """Report on a judged call. It is not final while a backward pass may follow."""
        if call.judging is None:
            return
        earlier, call.report = call.report, self._kept(call.judging.report())
        self._tell(call.moment, call.report, earlier, is_final)

    def publish_eager(self, moment: Moment, report: Report) -> None:
        self._tell(moment, self._kept(report), None, is_final=True)

    def _kept(self, report: Report) -> Report:
        # Reports pile up over a long run, and the table of a healthy call is never looked at.
        if report.verdict in CLEARED and not self.settings.is_check:
            return with_evidence(report, rows=())
        return report

    def _tell(self, moment: Moment, report: Report, earlier: Report | None, is_final: bool) -> None:
        is_news = earlier is None or earlier.verdict != "fault"
        if self.recorder and is_news and (is_final or report.verdict == "fault"):
            self.recorder.add_finding(report, moment)
        with self._lock:
            self._listener.judged(moment, report, earlier)

    def stop(
        self, moment: Moment, report: Report, warnings: Sequence[str] = (), thread: int = 0
    ) -> NoReturn:
        """A NaN or an infinity has reached a result, by default in this thread."""
        scale = self.scales.get(thread or threading.get_ident())
        if scale is not None and scale < _SMALLEST_USEFUL_SCALE:
            futile = f"The gradient scaler has backed off to {scale:.3g}, to no effect."
            warnings = [*warnings, futile]
        compiler = {"Compiler": "inductor", "Options": "not recorded"} if self.steps else {}
        culprit = report.culprit and dataclasses.replace(
            report.culprit, iteration=self.optimizer_steps, rank=moment.rank
        )
        report = dataclasses.replace(report, warnings=tuple(warnings), culprit=culprit)
        report = with_about(report, {"Model": moment.function, **compiler})
        if self.recorder:
            self.recorder.add_finding(report, moment)
        self._listener.stop(moment, report)

    def fail(self, text: str) -> None:
        """A part of the watch has ended before the program."""
        self._has_failed = True
        self.warn(text)

    def warn(self, text: str) -> None:
        """Say something once."""
        if text not in self._said:
            self._said[text] = None
            self._listener.warn(text)

    def close(self, rank: int, ranks: int, ran_through: bool) -> None:
        """End the watch. What it did not get to see is news only if the program `ran_through`."""
        if not self.is_open:
            return
        while self.before_closing:
            self.before_closing.pop()()
        self.is_open = False
        remarks = self._gaps() if ran_through else []
        if self.recorder:
            with self.recorder.writer(rank, ranks) as writer:
                for text in (*self._said, *remarks):
                    writer.note(text)
                writer.close(is_cut_short=self._has_failed)
        for text in remarks:
            self.warn(text)

    def _gaps(self) -> list[str]:
        settings = self.settings
        needs_steps = (
            settings.check_every or settings.record or settings.on_event or settings.callback
        )
        if not (self.steps or self.operations):
            return [_NOTHING_SEEN]
        if not (self.steps or settings.eager) and needs_steps:
            return [_ONLY_NANS]
        gaps = []
        if self._calls_without_steps:
            gaps.append(
                f"{self._calls_without_steps:,} of {counted(self.calls, 'call')} ran no compiled "
                "step, and went unchecked. Past its recompile limit, torch.compile runs a "
                "function in eager."
            )
        if selection := self._subscription.selection:
            gaps.extend(_unmatched(selection, list(self._graphs)))
        return gaps


def _unmatched(selection: Patterns, graphs: Sequence[Graph]) -> list[str]:
    catalog = Catalog()
    for graph in graphs:
        catalog.enter(graph, {})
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
