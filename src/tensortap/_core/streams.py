"""Where our own output goes. A script may replace, wrap or close `sys.stdout` and `sys.stderr`."""

from __future__ import annotations

import contextlib
import ctypes
import io
import os
import sys
from collections.abc import Iterator
from typing import TextIO

_kept: dict[str, TextIO] = {}


def stdout() -> TextIO:
    return _kept.get("stdout", sys.stdout)


def stderr() -> TextIO:
    return _kept.get("stderr", sys.stderr)


def write(line: str, stream: TextIO | None = None) -> None:
    """A line, by default to stderr. Not with `print`, which a script may replace too."""
    stream = stream or stderr()
    stream.write(f"{line}\n")
    stream.flush()


def flush_native() -> None:
    """C keeps buffers of its own."""
    if os.name == "posix":
        ctypes.CDLL(None).fflush(None)


@contextlib.contextmanager
def kept() -> Iterator[None]:
    """Keep the streams as they are now, on descriptors that nobody else knows."""
    with contextlib.ExitStack() as stack:
        stack.callback(_kept.clear)
        for name in ("stdout", "stderr"):
            _kept[name] = stream = getattr(sys, name)
            with contextlib.suppress(io.UnsupportedOperation):  # it is no file
                own = os.dup(stream.fileno())
                _kept[name] = stack.enter_context(
                    open(own, "w", encoding=stream.encoding, errors="backslashreplace")
                )
        yield
