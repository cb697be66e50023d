"""`tensortap compare`."""

from __future__ import annotations

import argparse
import dataclasses
from pathlib import Path
from typing import Any

from tensortap import _api
from tensortap._cli import check, crashes, model, terminal
from tensortap._cli.outputs import require_writable
from tensortap._compare import tokenizers
from tensortap._core import progress
from tensortap._core.errors import Error
from tensortap._report.report import CompileError, Report

_EPILOG = """\
examples:
  tensortap compare model.py:build export.onnx
  tensortap compare model.py:build package.pt2
  tensortap compare original.py:build port.py:build --html report.html
  tensortap compare float.onnx int8.onnx --inputs samples/ --max-error 0.05 --repaired mixed.onnx

exit status: 0 match or benign, 1 diverged or fault, 2 bad input or a model did not run,
3 inconclusive"""


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "compare",
        help="find where an export, a port or a quantized copy differs from its original",
        description="Pair the values of two models, judge each part alone, and name those that "
        "differ or that lose precision. The compiler's flags say how OTHER runs: by default eager "
        "for PyTorch, and ONNX Runtime for ONNX.",
        epilog=_EPILOG,
    )
    parser.set_defaults(handler=compare)
    model.add_arguments(parser, "REFERENCE")
    add = parser.add_argument
    add("other", metavar="OTHER", help="the model to compare with it, given in the same way")
    add(
        "--max-error",
        type=float,
        metavar="REL",
        help="the largest relative error to accept; finds the nodes to keep in float for that",
    )
    add(
        "--repaired",
        type=Path,
        metavar="FILE.onnx",
        help="write the model with those nodes kept in float",
    )
    check.add_report_arguments(parser, "ranking nodes and finding those to keep in float")


def compare(arguments: argparse.Namespace) -> int:
    if arguments.repaired and arguments.max_error is None:
        raise Error("--repaired needs --max-error, as in --max-error 0.05.")
    inputs = model.files_of(arguments, arguments.other)
    require_writable(arguments.html, arguments.repaired, inputs=inputs)
    crashes.allow_second_attempt()
    with terminal.stdout_diverted(), progress.shown():
        # Two builders of one model then draw the same weights.
        arguments.seed = arguments.seed or 0
        progress.announce(f"loading {arguments.other}")
        other, example = model.find(arguments.other, arguments.seed)
        loaded = model.load(arguments, takes_calls=True, example=example)

        notes = loaded.notes

        def run(reference: Any, inputs: Any, **keywords: Any) -> Report:
            first = arguments.text and tokenizers.report_on(reference, other, arguments.text, notes)
            return first or _api.compare(reference, other, inputs, **keywords)

        try:
            report = loaded.apply(run, max_error=arguments.max_error, budget=arguments.budget)
        except CompileError as error:
            if arguments.traceback:
                terminal.show_traceback()
            report = error.report
        report = dataclasses.replace(report, warnings=(*loaded.notes_on(report), *report.warnings))
        if arguments.repaired:
            _save_repaired(report, arguments.repaired)
    return check.conclude(report, arguments)


def _save_repaired(report: Report, path: Path) -> None:
    try:
        report.save_repaired(path)
        terminal.remark(f"Wrote {path}.")
    except Error as error:
        terminal.remark(str(error))
