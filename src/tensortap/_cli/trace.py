"""`tensortap trace`."""

from __future__ import annotations

import argparse
import dataclasses
from pathlib import Path
from typing import Any

from tensortap._cli import model, status, terminal
from tensortap._cli.outputs import require_writable, save_page
from tensortap._core import progress
from tensortap._core.errors import Error
from tensortap._core.records import Event
from tensortap._core.subject import Subject
from tensortap._numerics.picture import picture
from tensortap._observe.select import Patterns
from tensortap._observe.statistics import statistics
from tensortap._observe.stream import Stream
from tensortap._observe.timing import Timing
from tensortap._program import Program, caveat_on, internals_of
from tensortap._recording.writer import Writer, require_unused
from tensortap._report import about, html
from tensortap._report.trace import TraceRow, TraceTable, render

_TIMED_RUNS = 5
_NOTHING_COMPILED = (
    "NO COMPILED STEP RAN. The model computes nothing, or all of it ran in eager, as it does "
    "after a graph break inside a loop. --option fullgraph=True shows the break."
)
_EPILOG = """\
examples:
  tensortap trace model.py:build --time
  tensortap trace model.py:build --select model.py:42     the values of one line, even if fused
  tensortap trace model.py:build --select '*.h.3.mlp*'
  tensortap trace model.onnx --record before              keep every value, for diff and view"""


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "trace",
        help="list each step with the statistics of its values",
        description="Run a compiled model once, and list each step and its values.",
        epilog=_EPILOG,
    )
    parser.set_defaults(handler=trace)
    model.add_arguments(parser)
    parser.add_argument(
        "--select",
        action="append",
        metavar="PATTERN",
        help="only values whose name or module matches a glob, or that come from a file.py:LINE",
    )
    parser.add_argument(
        "--include-fused", action="store_true", help="also recompute values that were fused away"
    )
    parser.add_argument("--time", action="store_true", help="add each step's own time")
    parser.add_argument("--record", type=Path, metavar="DIR", help="keep every value in DIR")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write the trace as HTML")


def trace(arguments: argparse.Namespace) -> int:
    selection = Patterns(arguments.select) if arguments.select else None
    if arguments.record:
        require_unused(arguments.record)
    require_writable(arguments.html, inputs=model.files_of(arguments), recording=arguments.record)
    with terminal.stdout_diverted(), progress.shown():
        loaded = model.load(arguments)
        program = loaded.program()
        subject, catalog = internals_of(program)
        if selection:
            selection.require_match(catalog.candidates)
        ran = {"Model": Path(arguments.model).name, **about.compiler_of(subject, loaded.options)}
        title = f"{ran['Model']} on {subject.name}"
        title += "" if ran["Options"] == about.NO_OPTIONS else f" with {ran['Options']}"
        seconds = _time_steps(subject) if arguments.time else []
        notes = (*loaded.notes, *filter(None, [caveat_on(program)]))
        tracer = _Tracer(program, title, notes, arguments.html is not None)
        tracer.run(selection, arguments.include_fused, arguments.record)
    result = TraceTable(title, _timed(tracer.rows, seconds), tuple(tracer.notes))
    if arguments.html:
        save_page(html.of_trace(result, ran), arguments.html)
    terminal.show(render(result, terminal.width()))
    if arguments.record:
        terminal.remark(f"Wrote the recording {arguments.record}.")
    return status.SUCCESS


class _Tracer:
    def __init__(
        self, program: Program, title: str, notes: tuple[str, ...], with_pictures: bool
    ) -> None:
        self.rows: list[TraceRow] = []
        self.notes = [*notes, *([] if program.steps else [_NOTHING_COMPILED])]
        self._program = program
        self._title = title
        self._with_pictures = with_pictures
        self._writer: Writer | None = None

    def run(self, selection: Patterns | None, include_fused: bool, folder: Path | None) -> None:
        stream = Stream(
            self._take,
            lambda gap: self.notes.append(str(gap)),
            wanted=selection.matches if selection else None,
            include_fused=include_fused,
            copy=False,
        )
        subject, _ = internals_of(self._program)
        progress.announce(f"tracing with {subject.name}")
        if folder:
            with self._open(folder) as self._writer:
                self._writer.add_results(subject.observed(stream))
        else:
            subject.trial(None, stream)
        self._require_recorded()
        if selection is None:
            self._add_steps_without_values()

    def _open(self, folder: Path) -> Writer:
        writer = Writer(folder, title=self._title, warn=self.notes.append)
        for note in tuple(self.notes):
            writer.note(note)
        for step in self._program.steps:
            writer.add_step(step)
        return writer

    def _take(self, event: Event) -> None:
        found = statistics(event.value)
        drawn = picture(event.value) if self._with_pictures else None
        place = (event.step, event.name, event.lines, event.module)
        self.rows.append(TraceRow(*place, found, event.recomputed, picture=drawn))
        if self._writer:
            self._writer.add(event, keep_value=True, known=found)
            self._require_recorded()

    def _require_recorded(self) -> None:
        if self._writer and self._writer.failure:
            raise Error(f"{self._writer.failure} What was written before that still opens.")

    def _add_steps_without_values(self) -> None:
        seen = {row.step.index for row in self.rows}
        silent = (step for step in self._program.steps if step.index not in seen)
        self.rows.extend(TraceRow(step, step.name, step.lines, step.module) for step in silent)
        self.rows.sort(key=lambda row: row.step.index)


def _time_steps(subject: Subject) -> list[float]:
    """The best of a few runs in which nothing else observes."""
    progress.announce(f"timing each step with {subject.name}")
    timings = [Timing() for _ in range(_TIMED_RUNS)]
    for timing in timings:
        subject.trial(None, timing)
    by_step = zip(*(timing.seconds for timing in timings), strict=False)
    return [min(seconds) for seconds in by_step]


def _timed(rows: list[TraceRow], seconds: list[float]) -> tuple[TraceRow, ...]:
    last_rows = {row.step.index: row for row in rows}
    return tuple(
        dataclasses.replace(row, seconds=seconds[row.step.index])
        if last_rows[row.step.index] is row and row.step.index < len(seconds)
        else row
        for row in rows
    )
