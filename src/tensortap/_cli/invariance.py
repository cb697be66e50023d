"""`tensortap invariance`."""

from __future__ import annotations

import argparse
import dataclasses
from typing import Any

from tensortap import _api
from tensortap._cli import check, crashes, model, terminal
from tensortap._cli.outputs import require_writable
from tensortap._compare.invariance.judging import VARIATIONS
from tensortap._core import progress
from tensortap._report.report import CompileError

_EPILOG = """\
examples:
  tensortap invariance hf:distilbert/distilgpt2 --text "The ferry is late." --text "Is it?"
  tensortap invariance model.py:build --to batch --exact
  tensortap invariance decoder.onnx --inputs tokens.npz --to cache

exit status: 0 match or benign, 1 diverged or fault, 2 bad input or the model did not run,
3 inconclusive"""


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "invariance",
        help="find where a sample comes to depend on its batch, its padding or the cache",
        description="Call a model on each sample alone, in the batch, padded, and token by token "
        "with its cache, and name the line at which the results first part. The model runs in "
        "eager if it is PyTorch, and on ONNX Runtime if it is ONNX, unless --backend says "
        "otherwise.",
        epilog=_EPILOG,
    )
    parser.set_defaults(handler=invariance)
    model.add_arguments(parser)
    add = parser.add_argument
    add(
        "--to",
        action="append",
        choices=list(VARIATIONS),
        help="what to vary; may be repeated (default: all that apply)",
    )
    add("--exact", action="store_true", help="ask for equal bits, and list what changes them")
    check.add_report_arguments(parser, None)


def invariance(arguments: argparse.Namespace) -> int:
    require_writable(arguments.html, inputs=model.files_of(arguments))
    crashes.allow_second_attempt()
    with terminal.stdout_diverted(), progress.shown():
        loaded = model.load(arguments)
        try:
            report = loaded.apply(_api.invariance, to=arguments.to, exact=arguments.exact)
        except CompileError as error:
            report = error.report
        report = dataclasses.replace(report, warnings=(*loaded.notes_on(report), *report.warnings))
    return check.conclude(report, arguments)
