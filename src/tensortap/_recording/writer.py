"""Writing one rank's part of a recording, as the run goes."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import json
import linecache
import math
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Self

from tensortap._core import arrays, streams
from tensortap._core.errors import Error
from tensortap._core.lines import source_text
from tensortap._core.records import Event, Line, Step, Value, anatomy_of
from tensortap._core.results import Results
from tensortap._observe.statistics import Statistics, statistics
from tensortap._recording import decoding, layout, tensors
from tensortap._recording.definitions import Definitions
from tensortap._report.about import libraries
from tensortap._report.content import CLEARED, evidence_of
from tensortap._report.report import Report

SMALLEST_LIMIT = 4096  # bytes for each rank
# Under a size limit values stop first, then statistics, so that a finding always has room.
_SHARE_FOR_VALUES = 0.75
_MOST_ROOM_FOR_FINDINGS = 1 << 16
_ROOM_FOR_ENDING = 128

_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


def require_unused(folder: str | os.PathLike[str], rank: int = 0, ranks: int = 1) -> None:
    """Raise unless `folder` is new, empty, or holds only the parts of this job's other ranks."""
    path = Path(folder)
    try:
        entries = list(path.iterdir()) if path.exists() else []
    except OSError as error:
        raise _cannot_record(path, error) from error
    for entry in entries:
        other = layout.rank_of(entry.name)
        if other is None or other == rank or other >= ranks or _ranks_in(entry, ranks) != ranks:
            raise Error(f"{path} is not empty, and nothing is overwritten. Choose a new folder.")


def _ranks_in(part: Path, default: int) -> object:
    try:
        return decoding.parse((part / layout.MANIFEST).read_bytes()).get("ranks")
    except (OSError, decoding.Malformed):  # its rank is creating it at this moment
        return default


def _cannot_record(folder: Path, error: OSError) -> Error:
    return Error(f"Cannot record to {folder}: {error.strerror}. Choose a new folder.")


def _to_stderr(message: str) -> None:
    streams.write(f"tensortap: {message}")


class Writer:
    """The writer of one rank's folder. A killed process loses at most the last record.

    Only opening raises. A full disk must not end the run that is being recorded: writing stops,
    `warn` is told, and `failure` says why. `max_size` is in bytes, for all `ranks` together.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        rank: int = 0,
        ranks: int = 1,
        max_size: int | None = None,
        title: str = "",
        warn: Callable[[str], object] = _to_stderr,
    ) -> None:
        ranks = max(ranks, rank + 1)
        limit = math.inf if max_size is None else max_size // ranks
        if limit < SMALLEST_LIMIT:
            raise Error(f"A recording needs at least {SMALLEST_LIMIT:,} bytes for each rank.")
        require_unused(folder, rank, ranks)
        self.failure: str | None = None
        self._folder = Path(folder)
        self._part = self._folder.absolute() / layout.part_name(rank)  # the script may change dir
        self._warn = warn
        self._limit = limit - _ROOM_FOR_ENDING
        self._limit_for_events = self._limit - min(limit / 4, _MOST_ROOM_FOR_FINDINGS)
        self._limit_for_values = self._limit_for_events * _SHARE_FOR_VALUES
        self._lock = threading.RLock()
        self._steps: dict[Step, int] = {}
        self._values: dict[tuple[object, ...], int] = {}
        self._sources: set[tuple[str, Line]] = set()
        self._digests: dict[str, str] = {}
        self._definitions = Definitions()
        self._sizes = dict.fromkeys((layout.STEPS, layout.EVENTS, layout.FINDINGS), 0)
        self._files_kept = self._size = 0
        self._results: tuple[layout.ResultRecord, ...] | None = None
        self._full = self._dropped_values = self._closed = False
        manifest = layout.Manifest(layout.FORMAT, layout.VERSION, rank, ranks, title, libraries())
        try:
            self._part.mkdir(parents=True)
            self._create(layout.MANIFEST, _line(dataclasses.asdict(manifest)))
            self._files = {name: (self._part / name).open("xb", 0) for name in self._sizes}
        except OSError as error:
            raise _cannot_record(self._folder, error) from error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self.close(is_cut_short=kind is not None)

    def add(self, event: Event, keep_value: bool = False, known: Statistics | None = None) -> None:
        """Record an event's statistics, and its value on request. The value may be a lent one."""
        if self._full or self._closed or self.failure:
            return
        found = known or statistics(event.value)
        with self._lock:
            try:
                self._add(event, found, keep_value)
            except (OSError, _Full) as error:
                self._stop(error)

    def add_results(self, results: Results) -> None:
        """Record what the one call returned and changed."""
        with self._guarded():
            kept = (
                item for item in results.items() if arrays.is_array(item[1]) and self._keep(item[1])
            )
            self._results = tuple(
                layout.ResultRecord(
                    name, arrays.dtype_name(x), tuple(x.shape), self._files_kept - 1
                )
                for name, x in kept
            )

    def add_step(self, step: Step) -> None:
        """List a step although none of its values may be recorded."""
        with self._guarded():
            self._number_step(step)

    def add_operations(self, records: str, lines: Iterable[Line]) -> None:
        """Append to the log of operations. `lines` are those of the sites among the records."""
        with self._guarded():
            if not (self._full or self._closed):
                if layout.OPERATIONS not in self._files:
                    self._files[layout.OPERATIONS] = (self._part / layout.OPERATIONS).open("xb", 0)
                    self._sizes[layout.OPERATIONS] = 0
                self._add_sources(layout.STEPS, lines, self._limit_for_events)
                self._write(layout.OPERATIONS, records.encode(), self._limit_for_events)

    def add_finding(self, report: Report, call: int) -> None:
        """Record the report about one call: a judgement, or the birthplace of a NaN."""
        evidence = evidence_of(report)
        record = layout.FindingRecord(
            call=call,
            verdict=report.verdict,
            cause=report.cause,
            undisturbed=report.undisturbed,
            coverage=report.coverage,
            unchecked=report.unchecked,
            warnings=report.warnings,
            culprit=report.culprit,
            workaround=report.workaround,
            headline=evidence.headline,
            findings=evidence.findings,
            scope=evidence.scope,
            lines=evidence.lines,
            module=evidence.module,
            code=evidence.code,
            step=evidence.step,
        )
        limit = self._limit_for_events if report.verdict in CLEARED else self._limit
        with self._guarded():
            self._add_sources(layout.FINDINGS, evidence.lines, limit)
            self._append(layout.FINDINGS, {"finding": dataclasses.asdict(record)}, limit)

    def note(self, text: str) -> None:
        """Record a sentence that whoever opens the recording should read."""
        with self._guarded():
            self._append(layout.FINDINGS, {"note": {"text": text}}, self._limit)

    def close(self, is_cut_short: bool = False) -> None:
        """It is cut short too if it is closed in answer to Ctrl-C."""
        is_cut_short = is_cut_short or isinstance(sys.exception(), KeyboardInterrupt)
        with self._lock:
            if self._closed:
                return
            self._closed = True
            is_complete = not (is_cut_short or self._full or self.failure)
            ending = layout.Ending(self._sizes, is_complete, self._results)
            try:
                for file in self._files.values():
                    file.close()
                self._create(layout.ENDING, _line(dataclasses.asdict(ending)))
            except OSError as error:
                self._stop(error)

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        with self._lock:
            try:
                yield
            except (OSError, _Full) as error:
                self._stop(error)

    def _stop(self, error: OSError | _Full) -> None:
        if isinstance(error, _Full):
            if not self._full:
                self._full = True
                self._announce(
                    "The recording reached its size limit, so it ends before the run does."
                )
        elif not self.failure:
            self.failure = f"Recording to {self._folder} stopped: {error.strerror}."
            self._warn(f"{self.failure} What was written before that still opens.")

    def _announce(self, text: str) -> None:
        self._warn(text)
        self.note(text)

    def _add(self, event: Event, found: Statistics, keep_value: bool) -> None:
        record = {"value": self._number_value(event), "call": event.call, **vars(found)}
        if found.mean is not None and not math.isfinite(found.mean):  # at the edge of float64
            record["mean"] = None
        if keep_value and self._keep(event.value):
            record["file"] = self._files_kept - 1
        self._append(layout.EVENTS, record, self._limit_for_events)

    def _keep(self, value: Value) -> bool:
        room = self._limit_for_values - self._size
        fits = getattr(value, "nbytes", 0) <= room  # known without a copy from the device
        if fits and len(content := tensors.pack(arrays.to_numpy(value))) <= room:
            if not self._files_kept:
                (self._part / layout.VALUES).mkdir()
            self._create(layout.value_file(self._files_kept), content)
            self._files_kept += 1
            return True
        if not self._dropped_values:
            self._dropped_values = True
            self._announce("Values that do not fit the size limit are kept as statistics only.")
        return False

    def _number_value(self, event: Event) -> int:
        key = (event.name, event.step, event.recomputed)
        number = self._values.get(key)
        if number is None:
            step = self._number_step(event.step)
            record = layout.ValueRecord(
                event.name, step, event.lines, event.module, event.recomputed
            )
            self._define("value", record, event.lines)
            number = self._values[key] = len(self._values)
        return number

    def _number_step(self, step: Step) -> int:
        if step not in self._steps:
            anatomy = anatomy_of(step)
            record = layout.StepRecord(
                index=step.index,
                name=step.name,
                values=step.values,
                ops=step.ops,
                lines=step.lines,
                module=step.module,
                phase=step.phase,
                code=str(step),
                reads=anatomy.reads,
                hidden=anatomy.hidden,
                operations=tuple(layout.OperationRecord(*op) for op in anatomy.operations),
            )
            self._define("step", record, step.lines)
            self._steps[step] = len(self._steps)
        return self._steps[step]

    def _define(self, kind: str, record: Any, lines: Iterable[Line]) -> None:
        self._add_sources(layout.STEPS, lines, self._limit_for_events)
        self._append(layout.STEPS, {kind: dataclasses.asdict(record)}, self._limit_for_events)

    def _add_sources(self, name: str, lines: Iterable[Line], limit: float) -> None:
        for line in lines:
            if (name, line) not in self._sources:
                record = layout.SourceRecord(line, source_text(line), self._digest(line.file))
                self._append(name, {"source": dataclasses.asdict(record)}, limit)
                self._sources.add((name, line))
                self._add_definition(line)

    def _add_definition(self, line: Line) -> None:
        if record := self._definitions.take_around(line):
            with contextlib.suppress(_Full):  # statistics have the better claim to the room
                data = {"definition": dataclasses.asdict(record)}
                self._append(layout.STEPS, data, self._limit_for_events / 2)

    def _digest(self, file: str) -> str:
        if file not in self._digests:
            linecache.checkcache(file)
            text = "".join(linecache.getlines(file)).encode(errors="replace")
            self._digests[file] = hashlib.sha256(text).hexdigest()[:16]
        return self._digests[file]

    def _append(self, name: str, record: dict[str, Any], limit: float) -> None:
        self._write(name, _line(record), limit)

    def _write(self, name: str, content: bytes, limit: float) -> None:
        if self._closed or self.failure:
            return
        if self._size + len(content) > limit:
            raise _Full
        while content:  # a write that meets a full disk takes only a part, and the next one fails
            written = self._files[name].write(content)
            self._sizes[name] += written
            self._size += written
            content = content[written:]

    def _create(self, name: str, content: bytes) -> None:
        path = self._part / name
        with path.open("xb", 0) as file:
            rest = memoryview(content)
            try:
                while rest:
                    rest = rest[file.write(rest) :]
            except OSError:
                path.unlink()
                raise
        self._size += len(content)


class _Full(Exception):
    """The size limit leaves no room for a record."""


def _line(record: dict[str, Any]) -> bytes:
    return f"{_encode(record)}\n".encode()
