"""`tensortap run`."""

from __future__ import annotations

import argparse
import collections
import contextlib
import os
from pathlib import Path
from typing import Any, NoReturn

from rich.text import Text

from tensortap._cli import terminal
from tensortap._cli.outputs import of_rank, require_writable
from tensortap._cli.sizes import parse_size
from tensortap._core.errors import Error
from tensortap._core.outline import Moment
from tensortap._core.records import Event
from tensortap._core.text import counted, printable
from tensortap._observe.statistics import statistics
from tensortap._recording.writer import SMALLEST_LIMIT
from tensortap._report import text, trace
from tensortap._report.content import CLEARED, with_evidence
from tensortap._report.report import Report
from tensortap._watch import api
from tensortap._watch.script import Script, Stopped, stop
from tensortap._watch.watch import Listener, Settings, rank_and_ranks

FOUND = 4  # the exit status for a NaN or a fault

_USAGE = "tensortap run [OPTIONS] (SCRIPT | -m MODULE) [ARGS...]"
_EPILOG = """\
examples:
  tensortap run --nan train.py --lr 0.1           stop at the first NaN, and name its line
  tensortap run --check-every 100 train.py        judge the kernels of every 100th call
  tensortap run --eager --record a train.py       record every operation, for tensortap diff
  tensortap run --record before --select '*.attn' --max-size 2GB train.py
  torchrun --nproc-per-node 2 -m tensortap run --nan train.py

exit status: 4 after a NaN or a fault, 2 for bad usage, and otherwise the script's own"""


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "run",
        help="watch an unmodified script for NaNs and faults",
        description="Run a script, and observe what torch.compile runs in it, or all of it.",
        usage=_USAGE,
        epilog=_EPILOG,
    )
    parser.set_defaults(handler=run)
    add = parser.add_argument
    add("--nan", action="store_true", help="stop when a NaN or an infinity reaches a result")
    add("--eager", action="store_true", help="watch the operations outside compiled code too")
    add("--trace", action="store_true", help="print the statistics of each value")
    add(
        "--select",
        action="append",
        metavar="PATTERN",
        help="the values to trace, or to keep in the recording: a glob or a file.py:LINE",
    )
    add("--check-every", type=int, metavar="N", help="judge every Nth call, from the first")
    add("--repro", type=Path, metavar="FILE", help="write a script that reproduces the first fault")
    add("--record", type=Path, metavar="DIR", help="write the statistics of each value to DIR")
    add("--max-size", metavar="SIZE", help="the size limit of the recording, such as 500MB")
    add("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    add("command", nargs=argparse.REMAINDER, metavar="SCRIPT", help="the script, and its arguments")


def run(arguments: argparse.Namespace) -> int:
    words = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not words:
        raise Error(f"Name a script to run: {_USAGE}")
    script = Script(words[0], words[1:], arguments.is_module)
    script.require_present()
    return _Run(arguments, script).run()


class _Run(Listener):
    def __init__(self, arguments: argparse.Namespace, script: Script) -> None:
        self._script = script
        self._process = os.getpid()
        self._verdicts: collections.Counter[str] = collections.Counter()
        self._shown: set[object] = set()
        self._cleared: dict[str, Report] = {}  # the first with a warning, for each function
        self._has_stopped = False
        is_tracing = arguments.trace or (arguments.select and not arguments.record)
        self._settings = Settings(
            on_event=self._trace if is_tracing else None,
            select=arguments.select,
            copy=False,
            nan=arguments.nan,
            check_every=_check_every(arguments),
            record=arguments.record,
            max_size=_max_size(arguments),
            eager=arguments.eager,
            title=str(script),
        )
        self._watch = api.open_watch(self._settings, self)
        if arguments.repro and not arguments.check_every:
            raise Error("--repro reproduces a fault that a check finds. Add --check-every N.")
        require_writable(arguments.repro, inputs=script.files(), recording=arguments.record)
        self._repro = arguments.repro and arguments.repro.absolute()  # the script may move on

    def run(self) -> int:
        status = FOUND
        with api.watching_process(self._watch), contextlib.suppress(Stopped):
            status = self._script.run(on_interrupt=self._cut_short)
        if os.getpid() != self._process:  # a child that the script forked
            return status
        api.close_watch(self._watch, ran_through=not self._has_stopped)
        for report in self._cleared.values():
            terminal.tell(text.render(report))
        if (self._watch.steps or self._watch.operations) and not self._has_stopped:
            self._say(self._summary())
        if self._watch.first_fault.is_taken:
            self._narrow()
        elif self._repro:
            self._say("No reproducer was written, since no fault was found.")
        return FOUND if self._has_stopped or self._verdicts["fault"] else status

    def _cut_short(self) -> None:
        if os.getpid() == self._process:
            api.close_watch(self._watch, ran_through=False)

    def _narrow(self) -> None:
        self._say("Narrowing the first fault down. Ctrl-C skips that.")
        try:
            with terminal.stdout_diverted():
                report = self._watch.first_fault.report
                terminal.tell(text.render(with_evidence(report, headline="NARROWED")))
                if self._repro:
                    report.save_repro(path := of_rank(self._repro, rank_and_ranks()[0]))
                    self._say(f"Wrote the reproducer {path}.")
        except (Error, KeyboardInterrupt) as error:
            self.warn(str(error) or "Interrupted.")

    def judged(self, moment: Moment, report: Report, earlier: Report | None) -> None:
        self._verdicts[report.verdict] += 1
        if earlier:
            self._verdicts[earlier.verdict] -= 1
        # Its backward pass may yet make a fault of a call, so one that is cleared waits.
        if earlier is not None and self._cleared.get(moment.function) is earlier:
            del self._cleared[moment.function]
        if report.verdict in CLEARED:
            if report.warnings:
                self._cleared.setdefault(moment.function, report)
            return
        # The same kernel is wrong in every call, and is shown once.
        finding = report.culprit or (report.verdict, moment.function)
        if finding not in self._shown:
            self._shown.add(finding)
            terminal.tell(text.render(report))

    def stop(self, moment: Moment, report: Report) -> NoReturn:
        self._has_stopped = True
        terminal.tell(text.render(report))
        api.close_watch(self._watch, ran_through=False)
        stop(FOUND, moment.ranks)

    def warn(self, text: str) -> None:
        for line in text.splitlines():
            self._say(line, "bold yellow")

    def _trace(self, event: Event) -> None:
        found = statistics(event.value)
        numbers = {"min": found.low, "max": found.high, "mean": found.mean}
        cells = [
            f"call {event.call} {event.step.phase} {'~' * event.recomputed}{event.step.index}",
            f"{event.name} {found.dtype}{list(found.shape)}",
            " ".join(f"{word} {trace.number(number)}" for word, number in numbers.items()),
            *([f"{found.nans:,} NaN"] if found.nans else []),
            *([f"{found.infinities:,} inf"] if found.infinities else []),
            *map(str, event.lines[:1]),
        ]
        self._say("  ".join(cells))

    def _summary(self) -> str:
        watch, settings = self._watch, self._settings
        compiled = [f"{counted(watch.calls, 'call')}, {counted(watch.steps, 'step')}"]
        eager = [counted(watch.operations, "eager operation")] * bool(watch.operations)
        sentences = [f"Watched {' and '.join(compiled * bool(watch.steps) + eager)}."]
        if settings.nan:
            but = ", apart from scaled gradients" if watch.has_met_scaler else ""
            sentences.append(f"No NaN or infinity reached a result{but}.")
        if verdicts := +self._verdicts:
            tally = ", ".join(f"{count:,} {verdict}" for verdict, count in verdicts.most_common())
            sentences.append(f"Judged {counted(verdicts.total(), 'call')}: {tally}.")
        if settings.record:
            sentences.append(f"The recording is in {settings.record}.")
        if not (settings.nan or settings.check_every or settings.record or settings.on_event):
            sentences.append("Nothing was checked: add --nan, --check-every N or --record DIR.")
        return " ".join(sentences)

    def _say(self, message: str, style: str = "") -> None:
        rank, ranks = rank_and_ranks()
        prefix = f"tensortap [rank {rank}]" if ranks > 1 else "tensortap"
        terminal.tell(Text(f"{prefix}: {printable(message)}", style))


def _check_every(arguments: argparse.Namespace) -> int | None:
    every: int | None = arguments.check_every
    if every is not None and every < 1:
        raise Error(f"--check-every must be 1 or more, not {every}.")
    return every


def _max_size(arguments: argparse.Namespace) -> int | None:
    if arguments.max_size is None:
        return None
    if not arguments.record:
        raise Error("--max-size limits a recording. Add --record DIR.")
    size, smallest = parse_size(arguments.max_size), SMALLEST_LIMIT * rank_and_ranks()[1]
    if size < smallest:
        raise Error(f"--max-size must be at least {smallest:,} bytes.")
    return size
