"""`tensortap check`."""

from __future__ import annotations

import argparse
import contextlib
import copy
import dataclasses
import math
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tensortap import _api
from tensortap._cli import crashes, model, status, terminal
from tensortap._cli.outputs import of_rank, require_writable, save_page
from tensortap._core import progress
from tensortap._core.errors import Error
from tensortap._core.progress import DEFAULT_BUDGET
from tensortap._core.text import counted
from tensortap._diagnose import checker
from tensortap._report import html
from tensortap._report.content import evidence_of, with_about
from tensortap._report.report import CompileError, Report
from tensortap._watch import api
from tensortap._watch.script import INTERRUPTED, Script, Stopped, stop
from tensortap._watch.watch import rank_and_ranks

_USAGE = """\
tensortap check [OPTIONS] (SCRIPT.py | -m MODULE) [-- ARGS...]
       tensortap check [OPTIONS] MODEL"""
_EPILOG = """\
examples:
  tensortap check train.py --stop-after 10 -- --lr 0.1
  tensortap check model.py:build --backward --repro bug.py --html report.html
  tensortap check model.py:build --backend onnxruntime --json
  tensortap check model.onnx --inputs samples/

exit status: 0 match or benign, 1 fault, 2 crash, bad input or the model did not run,
3 inconclusive"""
_SPAWNED = (
    "Compiled calls in the processes that the script spawned were not seen. Start them by fork, or "
    "give a data loader num_workers=0."
)
_NOT_FOR_SCRIPTS = ("text", "backend", "option", "inputs", "input_shapes", "seed", "backward")


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "check",
        help="find the step where a script or a compiled model goes wrong",
        description="Compare each call of torch.compile in a script, or one compiled model, with "
        "its reference. Judge each step, and name the source line at fault.",
        usage=_USAGE,
        epilog=_EPILOG,
    )
    parser.set_defaults(handler=check)
    model.add_arguments(parser)
    add = parser.add_argument
    add("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    add("--stop-after", type=int, metavar="N", help="end a script after N compiled calls")
    add("--backward", action="store_true", help="check the gradients of a MODEL too")
    add_report_arguments(parser, "narrowing a fault and finding a workaround")
    add("--repro", type=Path, metavar="FILE", help="write a script that reproduces the fault")


def add_report_arguments(parser: argparse.ArgumentParser, search: str | None) -> None:
    add = parser.add_argument
    if search:
        add(
            "--budget",
            type=float,
            default=DEFAULT_BUDGET,
            metavar="SECONDS",
            help=f"time for {search} (default {DEFAULT_BUDGET:g}; 0 skips it)",
        )
    add("--json", action="store_true", help="print the report as JSON")
    add("--html", type=Path, metavar="FILE", help="also write the report as HTML")


def is_script(arguments: argparse.Namespace) -> bool:
    return bool(arguments.is_module or arguments.model.lower().endswith(".py"))


def check(arguments: argparse.Namespace) -> int:
    script = Script(arguments.model, arguments.script_arguments, arguments.is_module)
    inputs = script.files() if is_script(arguments) else model.files_of(arguments)
    require_writable(arguments.html, arguments.repro, inputs=inputs)

    def leave_behind(report: Report) -> None:
        output = terminal.report_as_text(report, arguments.json)
        crashes.leave_behind(output, status.OF_VERDICT[report.verdict])

    checker.listeners.append(leave_behind)
    try:
        return _ScriptCheck(arguments).run() if is_script(arguments) else _check_model(arguments)
    finally:
        checker.listeners.remove(leave_behind)


def _check_model(arguments: argparse.Namespace) -> int:
    if arguments.stop_after is not None or arguments.script_arguments:
        raise Error("--stop-after and arguments after -- are for a script, such as train.py.")
    crashes.allow_second_attempt()
    with terminal.stdout_diverted(), progress.shown():
        loaded = model.load(arguments, takes_calls=True)
        try:
            report = loaded.apply(_api.check, backward=arguments.backward, budget=arguments.budget)
        except CompileError as error:
            if arguments.traceback:
                terminal.show_traceback()
            report = error.report
        report = _with_repro(report, arguments, loaded.notes_on(report))
    return conclude(report, arguments)


class _ScriptCheck:
    def __init__(self, arguments: argparse.Namespace) -> None:
        if given := [x for x in _NOT_FOR_SCRIPTS if _is_given(getattr(arguments, x))]:
            raise Error(
                f"--{given[0].replace('_', '-')} does not apply to a script. "
                f"Put the script's own arguments after --, or give {arguments.model}:FUNCTION."
            )
        if arguments.stop_after is not None and arguments.stop_after < 1:
            raise Error(f"--stop-after must be 1 or more, not {arguments.stop_after}.")
        self._script = Script(arguments.model, arguments.script_arguments, arguments.is_module)
        self._script.require_present()
        for key in ("html", "repro"):  # the script may change its folder
            setattr(arguments, key, (path := getattr(arguments, key)) and path.absolute())
        self._arguments, self._checker = arguments, checker.Checker(arguments.budget)
        self._status: int | None = None

    def run(self) -> int:
        process, ending = os.getpid(), 0
        with terminal.stdout_diverted(), progress.shown():
            with (
                api.checking_process(self._checker, self._between_calls),
                contextlib.suppress(Stopped),
            ):
                ending = self._script.run()
            if os.getpid() != process:  # a child that the script forked
                os._exit(ending)
            if self._status is not None:
                return self._status
            if ending not in (0, INTERRUPTED) and not self._checker.has_culprit:
                so_far = self._checker.report()
                raise Error(
                    f"The script failed with exit status {ending}. Until then: "
                    f"{counted(so_far.calls, 'call')} judged, {so_far.verdict}."
                )
            if ending == INTERRUPTED:
                return self._conclude(["The script was interrupted."])
            hint = f"To check a model that a function returns, give {self._script.target}:FUNCTION."
            spawning = {"multiprocessing.popen_forkserver", "multiprocessing.popen_spawn_posix"}
            notes = [_SPAWNED] * bool(spawning & sys.modules.keys())
            return self._conclude([*notes, *[hint] * (not self._checker.calls)])

    def _between_calls(self, is_over: bool) -> None:
        is_enough = is_over and self._checker.calls >= (self._arguments.stop_after or math.inf)
        if self._status is None and (self._checker.has_culprit or is_enough):
            self._status = self._conclude(())
        if self._status is not None:
            crashes.finish(self._status)
            stop(self._status, rank_and_ranks()[1])

    def _conclude(self, notes: Sequence[str]) -> int:
        rank, ranks = rank_and_ranks()
        arguments, report = copy.copy(self._arguments), self._checker.report()
        if ranks > 1:
            notes = [f"This report is on rank {rank} of {ranks}.", *notes]
            if report.culprit:
                culprit = dataclasses.replace(report.culprit, rank=rank)
                report = dataclasses.replace(report, culprit=culprit)
            for key in ("html", "repro"):
                setattr(arguments, key, (path := getattr(arguments, key)) and of_rank(path, rank))
        return conclude(_with_repro(report, arguments, notes), arguments)


def _is_given(value: object) -> bool:
    return value is not None and value is not False and value != []


def _with_repro(report: Report, arguments: argparse.Namespace, notes: Sequence[str]) -> Report:
    """Write the reproducer if one is asked for, or add the warning that says why there is none."""
    if arguments.repro:
        try:
            report.save_repro(arguments.repro)
            terminal.remark(f"Wrote the reproducer {arguments.repro}.")
        except Error as error:
            terminal.remark(str(error))
            notes = [*notes, str(error)] if report.culprit else notes
    return dataclasses.replace(report, warnings=(*notes, *report.warnings))


def conclude(report: Report, arguments: argparse.Namespace) -> int:
    terminal.show_report(report, arguments.json)
    crashes.leave_behind("", status.OF_VERDICT[report.verdict])
    if arguments.html:
        given = (Path(x).name for x in (arguments.model, getattr(arguments, "other", "")) if x)
        untold = (name for name in given if name not in evidence_of(report).about.values())
        named = with_about(report, {"From": " and ".join(untold)})
        try:
            save_page(html.of_report(named), arguments.html)
        except Error as error:  # raised, it might land in the script
            terminal.complain(str(error))
            return status.FAILED
    return status.OF_VERDICT[report.verdict]
