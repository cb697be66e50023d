"""`tensortap check`."""

from __future__ import annotations

import argparse
import dataclasses
from pathlib import Path
from typing import Any

from tensortap import _api
from tensortap._cli import model, status, terminal
from tensortap._cli.outputs import require_writable, save_page
from tensortap._core import progress
from tensortap._core.errors import Error
from tensortap._report import html
from tensortap._report.report import Report

_EPILOG = """\
examples:
  tensortap check model.py:build
  tensortap check model.py:build --backward --repro bug.py --html report.html
  tensortap check model.py:build --backend onnxruntime --json
  tensortap check model.onnx --inputs batch.npz

exit status: 0 match or benign, 1 fault, 2 bad input or the model did not run, 3 inconclusive"""


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "check",
        help="find the step where a compiled model goes wrong",
        description="Compile a model, judge each step, and name the source line at fault.",
        epilog=_EPILOG,
    )
    parser.set_defaults(handler=check)
    model.add_arguments(parser)
    parser.add_argument("--backward", action="store_true", help="check the gradients too")
    parser.add_argument(
        "--budget",
        type=float,
        default=120,
        metavar="SECONDS",
        help="time for narrowing a fault and finding a workaround (default 120; 0 skips it)",
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write the report as HTML")
    parser.add_argument(
        "--repro", type=Path, metavar="FILE", help="write a script that reproduces the fault"
    )


def check(arguments: argparse.Namespace) -> int:
    require_writable(arguments.html, arguments.repro)
    with terminal.stdout_diverted(), progress.shown():
        loaded = model.load(arguments)
        report = loaded.apply(_api.check, backward=arguments.backward, budget=arguments.budget)
        trouble = _save_repro(report, arguments.repro) if arguments.repro else ()
    report = dataclasses.replace(report, warnings=(*loaded.notes, *trouble, *report.warnings))
    terminal.show_report(report, arguments.json)
    if arguments.html:
        save_page(html.of_report(report), arguments.html)
    return status.OF_VERDICT[report.verdict]


def _save_repro(report: Report, path: Path) -> tuple[str, ...]:
    """Write the reproducer, or return the warning that says why there is none."""
    try:
        report.save_repro(path)
    except Error as error:
        terminal.remark(str(error))
        return (str(error),) if report.verdict == "fault" else ()
    terminal.remark(f"Wrote the reproducer {path}.")
    return ()
