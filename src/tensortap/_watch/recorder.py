"""Feeding the calls of a watch to a recording."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from pathlib import Path

from tensortap._core.observer import Observer, Together
from tensortap._core.outline import Moment
from tensortap._core.records import Event
from tensortap._observe.select import Candidate
from tensortap._observe.stream import Stream
from tensortap._recording.writer import Writer, require_unused
from tensortap._report.report import Report


class Recorder:
    """The observer that records all statistics, and the values that `wanted` chooses.

    The folder is made at the first call, when the process knows its rank.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        max_size: int | None,
        title: str,
        wanted: Callable[[Candidate], bool] | None,
        warn: Callable[[str], object],
    ) -> None:
        self.folder = Path(folder).absolute()  # the script may change its directory
        self._max_size = max_size
        self._title = title
        self._wanted = wanted
        self._warn = warn
        self._lock = threading.Lock()
        self._writer: Writer | None = None

    def require_unused(self, rank: int, ranks: int) -> None:
        require_unused(self.folder, rank, ranks)

    def writer(self, rank: int, ranks: int) -> Writer:
        with self._lock:
            if self._writer is None:
                self._writer = Writer(
                    self.folder,
                    rank=rank,
                    ranks=ranks,
                    max_size=self._max_size,
                    title=self._title,
                    warn=self._warn,
                )
            return self._writer

    def observer(self, moment: Moment, only_wanted: bool = False) -> Observer:
        writer, wanted = self.writer(moment.rank, moment.ranks), self._wanted

        def add(event: Event) -> None:
            is_wanted = wanted and wanted(Candidate(event.name, event.module, event.lines))
            writer.add(event, keep_value=bool(is_wanted))

        def stream(
            deliver: Callable[[Event], object], only: Callable[[Candidate], bool] | None
        ) -> Stream:
            return Stream(
                deliver,
                lambda gap: self._warn(str(gap)),
                wanted=only,
                copy=False,
                call=moment.call,
                rank=moment.rank,
            )

        if wanted is None or only_wanted:
            return stream(add, wanted)
        fused = stream(lambda event: add(event) if event.recomputed else None, wanted)
        return Together(fused, stream(add, None))

    def add_finding(self, report: Report, moment: Moment) -> None:
        self.writer(moment.rank, moment.ranks).add_finding(report, moment.call)
