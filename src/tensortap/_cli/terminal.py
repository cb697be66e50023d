"""Results to stdout, and everything else to stderr."""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import shutil
import sys
from collections.abc import Iterable, Iterator
from typing import TextIO

from rich.console import Console
from rich.text import Text

from tensortap._core.text import printable
from tensortap._report import text
from tensortap._report.report import Report

_STDOUT, _STDERR = 1, 2


def show(lines: Iterable[Text]) -> None:
    _print(lines, sys.stdout)


def width() -> int | None:
    """None for a file or a pipe, which takes lines of any length."""
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else None


def report_as_text(report: Report, as_json: bool) -> str:
    return json.dumps(report.to_dict(), indent=2, allow_nan=False) if as_json else str(report)


def show_report(report: Report, as_json: bool) -> None:
    if as_json:
        print(report_as_text(report, as_json), flush=True)
    else:
        show([text.render(report)])


def remark(message: str) -> None:
    _print([Text(f"tensortap: {printable(message)}")], sys.stderr)


def complain(message: str) -> None:
    body = "\n".join(map(printable, message.split("\n")))
    _print([Text.assemble(("tensortap: error: ", "bold red"), body)], sys.stderr)


def _print(lines: Iterable[Text], stream: TextIO) -> None:
    # Rich alone would keep bold and dim under NO_COLOR.
    console = Console(file=stream, color_system=None if os.environ.get("NO_COLOR") else "auto")
    encoding = console.encoding
    for line in lines:
        shown = f"{line.plain}\n"
        if console.color_system:
            with console.capture() as capture:
                console.print(line, soft_wrap=True)
            shown = capture.get()
        stream.write(shown.encode(encoding, "backslashreplace").decode(encoding))
    stream.flush()


@contextlib.contextmanager
def stdout_diverted() -> Iterator[None]:
    """Send what a model, its native code or its child processes print to stderr."""
    _flush()
    saved = os.dup(_STDOUT)
    os.dup2(_STDERR, _STDOUT)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        _flush()
        os.dup2(saved, _STDOUT)
        os.close(saved)


def seal_stdout() -> None:
    """The results are out. What is printed from now on, as by exit handlers, goes to stderr."""
    _flush()
    os.dup2(_STDERR, _STDOUT)


def _flush() -> None:
    sys.stdout.flush()
    if os.name == "posix":
        ctypes.CDLL(None).fflush(None)  # C keeps buffers of its own
