"""`tensortap diff`."""

from __future__ import annotations

import argparse
import itertools
from pathlib import Path
from typing import Any

from tensortap._cli import status, terminal
from tensortap._cli.outputs import require_writable, save_page
from tensortap._core import progress
from tensortap._diff import diff as recordings
from tensortap._recording.layout import files_in
from tensortap._report import html

_EPILOG = """\
examples:
  tensortap run --eager --record a train.py
  tensortap run --eager --record b train.py --resume
  tensortap diff a b
  tensortap trace old.py:build --record before
  tensortap trace new.py:build --record after
  tensortap diff before after --html diff.html

exit status: 0 match or benign, 1 diverged, 2 bad input, 3 inconclusive"""


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "diff",
        help="find the first step where two recordings differ",
        description="Align two recordings, and name the first step where they differ.",
        epilog=_EPILOG,
    )
    parser.set_defaults(handler=diff)
    parser.add_argument("a", type=Path, metavar="DIR_A", help="the recording to compare with")
    parser.add_argument(
        "b", type=Path, metavar="DIR_B", help="the recording whose lines the report names"
    )
    parser.add_argument("--exact", action="store_true", help="find the first bit that differs")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write the report as HTML")


def diff(arguments: argparse.Namespace) -> int:
    read = itertools.chain(files_in(arguments.a), files_in(arguments.b))
    require_writable(arguments.html, inputs=read)
    with progress.shown():
        report = recordings.diff(arguments.a, arguments.b, exact=arguments.exact)
    terminal.show_report(report, arguments.json)
    if arguments.html:
        save_page(html.of_report(report), arguments.html)
    return status.OF_VERDICT[report.verdict]
