"""`tensortap view`."""

from __future__ import annotations

import argparse
import dataclasses
from pathlib import Path
from typing import Any

from tensortap._cli import status, terminal
from tensortap._cli.outputs import require_writable, save_page
from tensortap._core import progress
from tensortap._diff.eager import ranks
from tensortap._recording.layout import files_in
from tensortap._recording.reader import Recording
from tensortap._recording.summarize import summarize
from tensortap._report import html
from tensortap._report.summary import render

_EPILOG = """\
examples:
  tensortap view recording
  tensortap view recording --html recording.html     with each value's statistics over the calls"""


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "view",
        help="summarize a recording",
        description="Summarize a recording: its earliest finding across ranks, and its values.",
        epilog=_EPILOG,
    )
    parser.set_defaults(handler=view)
    parser.add_argument("folder", type=Path, metavar="DIR", help="the folder of a recording")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write the summary as HTML")


def view(arguments: argparse.Namespace) -> int:
    require_writable(arguments.html, inputs=files_in(arguments.folder))
    with progress.shown():
        progress.announce(f"reading {arguments.folder}")
        recording = Recording(arguments.folder)
        summary = summarize(recording, with_pictures=arguments.html is not None)
        findings = (*summary.findings, *ranks.findings_in(recording))
        summary = dataclasses.replace(summary, findings=findings)
    if arguments.html:
        save_page(html.of_summary(summary), arguments.html)
    terminal.show(render(summary, terminal.width()))
    return status.SUCCESS
