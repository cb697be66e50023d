"""Reading one rank's part of a recording, as far as it is sound."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from tensortap._core.arrays import Array
from tensortap._core.errors import Error
from tensortap._core.lines import Listing
from tensortap._core.records import Anatomy, Event, Line, Step, anatomy_of, step_with
from tensortap._observe.statistics import Statistics
from tensortap._recording import decoding, layout, operations, tensors
from tensortap._recording.decoding import Malformed, Sample
from tensortap._report.content import Evidence, with_evidence
from tensortap._report.report import Report
from tensortap._report.summary import RecordedFinding

_LONGEST_LINE = 1 << 26


class NewerFormat(Error):
    """Unlike damage, this leaves no part of the recording to be read."""


class RecordedEvent(Event):
    """An event whose `value` is read when it is asked for, and is None where it was not kept."""

    statistics: Statistics
    kept: bool
    _file: int | None
    _part: RankFolder

    def __init__(self, part: RankFolder, sample: Sample) -> None:
        record = part.values[sample.value]
        vars(self).update(
            name=record.name,
            step=part.steps[record.step],
            call=sample.call,
            rank=part.rank,
            recomputed=record.recomputed,
            lines=record.lines,
            module=record.module,
            statistics=sample.statistics,
            kept=sample.file is not None,
            _file=sample.file,
            _part=part,
        )

    @property
    def value(self) -> Array | None:
        return None if self._file is None else self._part.load(self._file, self.statistics)

    def require_value(self) -> None:
        if self._file is not None:
            self._part.require_value(self._file)

    def __repr__(self) -> str:
        return f"Event(name={self.name!r}, call={self.call}, rank={self.rank}, {self.statistics})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RecordedEvent) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((self.name, self.call, self.rank))


class RankFolder:
    """One rank's folder. Only an unreadable manifest raises; other damage is listed."""

    def __init__(self, root: Path, rank: int) -> None:
        self.rank = rank
        self.damage: list[str] = []
        self.notes: list[str] = []
        self.sources: dict[Line, layout.SourceRecord] = {}
        self.source = Listing()
        self.steps: list[Step] = []
        self.values: list[layout.ValueRecord] = []
        self.findings: list[RecordedFinding] = []
        self.events_kept = self.events_in_all = 0
        # Where each call's events lie in their file. They stay on disk.
        self.spans: dict[int, list[list[int]]] = {}
        self._root = root
        self._folder = root / layout.part_name(rank)
        self.manifest = self._read_manifest()
        ending = self._read_ending()
        self._results = ending.results if ending else None
        self._ended_early = ending is None or not ending.complete
        sizes = ending.sizes if ending else {}
        self.operations = operations.Index()
        is_eager = layout.OPERATIONS in sizes or (self._folder / layout.OPERATIONS).exists()
        for name in (layout.STEPS, layout.EVENTS, layout.FINDINGS, *[layout.OPERATIONS] * is_eager):
            self._read_log(name, sizes.get(name))

    @property
    def is_whole(self) -> bool:
        return not (self._ended_early or self.damage)

    @functools.cached_property
    def holders(self) -> dict[str, Step]:
        """The step that computes each value, recorded or not."""
        return {x: step for step in self.steps for x in (*anatomy_of(step).hidden, *step.values)}

    def events(self, call: int | None = None) -> Iterator[RecordedEvent]:
        """Those of one call, or all in the order in which they were written."""
        spans = self.spans.get(call, []) if call is not None else self._whole_span()
        if not spans:
            return
        with self._open(layout.EVENTS) as file:
            for start, end in spans:
                file.seek(start)
                while start < end:
                    text = file.readline(_LONGEST_LINE)
                    start += len(text)
                    yield RecordedEvent(self, self._sample(text))

    def logged(self, stretch: operations.Stretch) -> list[operations.Logged]:
        with self._open(layout.OPERATIONS) as file:
            return list(self.operations.read(file, stretch))

    def digest_of(self, stretch: operations.Stretch) -> tuple[int, int]:
        with self._open(layout.OPERATIONS) as file:
            return self.operations.digest_of(file, stretch)

    def load(self, number: int, statistics: Statistics) -> Array:
        with self._open(layout.value_file(number)) as file:
            return tensors.unpack(file.read(), statistics.dtype, statistics.shape)

    def results(self) -> dict[str, Array] | None:
        """None unless they were recorded, as `trace` does."""
        if self._results is None:
            return None
        return {x.name: self.load(x.file, Statistics(x.dtype, x.shape)) for x in self._results}

    def require_value(self, number: int) -> None:
        """Raise if the file of a value is missing or cut short. Only its header is read."""
        name = layout.value_file(number)
        with self._open(name):
            tensors.require_whole(self._folder / name)

    def _whole_span(self) -> list[list[int]]:
        return [[0, max(spans[-1][1] for spans in self.spans.values())]] if self.spans else []

    @contextlib.contextmanager
    def _open(self, name: str) -> Iterator[BinaryIO]:
        path = self._folder / name
        try:
            if not path.resolve().is_relative_to(self._root.resolve()):
                raise Error(f"{path} is a link that leads out of the recording, and is not read.")
            if not path.is_file():
                raise Error(f"{path} is {'not a plain file' if path.exists() else 'missing'}.")
            with path.open("rb") as file:
                yield file
        except Malformed as error:
            raise Error(f"{path} is damaged: {error}.") from error
        except (OSError, RuntimeError) as error:  # the second is a loop of links
            raise Error(f"Cannot read {path}: {getattr(error, 'strerror', error)}.") from error

    def _read_manifest(self) -> layout.Manifest:
        with self._open(layout.MANIFEST) as file:
            data = decoding.parse(file.read(_LONGEST_LINE))
            version = data.get("version")
            if data.get("format") != layout.FORMAT or type(version) is not int or version < 1:
                raise Malformed("it is not the manifest of a tensortap recording")
            if version > layout.VERSION:
                raise NewerFormat(
                    f"{self._root} has format version {version}, which is newer than the version "
                    f"{layout.VERSION} that this tensortap reads. Upgrade tensortap."
                )
            manifest: layout.Manifest = decoding.decode(layout.Manifest, data)
        return manifest

    def _read_ending(self) -> layout.Ending | None:
        try:
            with self._open(layout.ENDING) as file:
                data = decoding.parse(file.read(_LONGEST_LINE))
                ending: layout.Ending = decoding.decode(layout.Ending, data)
        except Error as error:
            self.damage.append(f"{error} The run was killed, or is still going.")
            return None
        if not ending.complete:
            self.notes.append("The recording stops before the end of the run.")
        return ending

    def _read_log(self, name: str, size: int | None) -> None:
        """Take in the lines of a file, up to the first bad one."""
        path, offset = self._folder / name, 0
        try:
            with self._open(name) as file:
                lines = iter(functools.partial(file.readline, _LONGEST_LINE), b"")
                for number, text in enumerate(lines, 1):
                    try:
                        self._take_line(name, text, offset)
                    except Malformed as error:
                        why = error if text.endswith(b"\n") else "it is cut short"
                        raise Error(
                            f"{path} is damaged at line {number:,}: {why}. "
                            "Only the lines before it are read."
                        ) from error
                    offset += len(text)
        except Error as error:
            self.damage.append(str(error))
            return
        if size is not None and offset < size:
            self.damage.append(f"{path} is cut short: it has {offset:,} of {size:,} bytes.")

    def _take_line(self, name: str, text: bytes, offset: int) -> None:
        if name == layout.OPERATIONS:
            self.operations.take(text, offset)
            return
        if name == layout.EVENTS:
            self._index(self._sample(text), offset, offset + len(text))
            return
        for kind, data in decoding.parse(text).items():
            if kind not in layout.KINDS[name]:
                raise Malformed("its kind is unknown")
            self._take_record(decoding.decode(layout.KINDS[name][kind], data))

    def _sample(self, text: bytes) -> Sample:
        sample = decoding.sample(text)
        if sample.value >= len(self.values):
            raise Malformed(f"its value is not in {layout.STEPS}")
        return sample

    def _index(self, sample: Sample, start: int, end: int) -> None:
        self.events_in_all += 1
        self.events_kept += sample.file is not None
        spans = self.spans.setdefault(sample.call, [])
        if spans and spans[-1][1] == start:
            spans[-1][1] = end
        else:
            spans.append([start, end])

    def _take_record(self, record: Any) -> None:
        match record:
            case layout.SourceRecord():
                self.sources[record.line] = record
                self.source.lines.setdefault(record.line, record.text)
            case layout.DefinitionRecord():
                for number, text in enumerate(record.texts, record.start.line):
                    self.source.lines[Line(record.start.file, number)] = text
            case layout.StepRecord():
                self.steps.append(_step(record))
            case layout.ValueRecord():
                if record.step >= len(self.steps):
                    raise Malformed("its step does not come before it")
                self.values.append(record)
            case layout.NoteRecord():
                self.notes.append(record.text)
            case layout.FindingRecord():
                self.findings.append(RecordedFinding(record.call, self.rank, self._report(record)))

    def _report(self, record: layout.FindingRecord) -> Report:
        evidence = Evidence(
            findings=record.findings,
            scope=record.scope,
            lines=record.lines,
            module=record.module,
            code=record.code,
            step=record.step,
            headline=record.headline,
            source=self.source,
        )
        report = Report(
            record.verdict,
            record.cause,
            record.undisturbed,
            record.coverage,
            record.unchecked,
            record.warnings,
            record.culprit,
            record.workaround,
        )
        return with_evidence(report, evidence)


def _step(record: layout.StepRecord) -> Step:
    codes = tuple((op.code, op.line) for op in record.operations)
    return step_with(
        index=record.index,
        name=record.name,
        values=record.values,
        ops=record.ops,
        lines=record.lines,
        module=record.module,
        phase=record.phase,
        code=record.code,
        anatomy=functools.partial(Anatomy, record.reads, record.hidden, codes),
    )
