"""Results to stdout, and everything else to stderr."""

from __future__ import annotations

import contextlib
import io
import json
import os
import shutil
import sys
import traceback
from collections.abc import Iterable, Iterator
from typing import TextIO

from rich.console import Console
from rich.text import Text

from tensortap._core import streams
from tensortap._core.text import printable
from tensortap._report import text
from tensortap._report.report import Report

_STDOUT, _STDERR = 1, 2


def show(lines: Iterable[Text]) -> None:
    _print(lines, streams.stdout())


def width() -> int | None:
    """None for a file or a pipe, which takes lines of any length."""
    return shutil.get_terminal_size().columns if streams.stdout().isatty() else None


def report_as_text(report: Report, as_json: bool) -> str:
    return json.dumps(report.to_dict(), indent=2, allow_nan=False) if as_json else str(report)


def show_report(report: Report, as_json: bool) -> None:
    if as_json:
        streams.write(report_as_text(report, as_json), streams.stdout())
    else:
        show([text.render(report)])


def remark(message: str) -> None:
    tell(Text(f"tensortap: {printable(message)}"))


def complain(message: str) -> None:
    body = "\n".join(map(printable, message.split("\n")))
    tell(Text.assemble(("tensortap: error: ", "bold red"), body))


def tell(content: Text) -> None:
    _print([content], streams.stderr())


def show_traceback() -> None:
    streams.write(traceback.format_exc().rstrip())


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
        is_plain = sys.stdout is sys.__stdout__  # which a script may wrap or close
        with contextlib.nullcontext() if is_plain else contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        _flush()
        os.dup2(saved, _STDOUT)
        os.close(saved)


def seal_stdout() -> None:
    """Send all but our results to stderr from now on, also what threads or exit handlers print."""
    _flush()
    os.dup2(_STDERR, _STDOUT)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # in order with stderr


def _flush() -> None:
    with contextlib.suppress(ValueError):  # the script has closed it
        if sys.__stdout__:
            sys.__stdout__.flush()
    streams.flush_native()
