"""Temporary folders, which may hold a user's weights and data, and so never outlive the process."""

from __future__ import annotations

import atexit
import functools
import os
import shutil
import subprocess
import sys
import tempfile
import weakref
from pathlib import Path
from typing import IO

# Its input ends when we do, also by a signal, a crash or `os._exit`.
_SWEEPER = """\
import os, shutil, signal, sys
signal.signal(signal.SIGTERM, signal.SIG_IGN)
for folder in filter(None, sys.stdin.buffer.read().split(b"\\0")):
    shutil.rmtree(os.fsdecode(folder), ignore_errors=True)
"""


class Folder:
    """A new folder. It is removed by `close`, at the end of a `with`, or with this object."""

    def __init__(self) -> None:
        sweeper = _sweeper(os.getpid())
        self.path = Path(tempfile.mkdtemp(prefix=_prefix(os.getpid()))).absolute()
        sweeper.write(os.fsencode(self.path) + b"\0")
        self.close = weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)

    def __enter__(self) -> Path:
        return self.path

    def __exit__(self, *_: object) -> None:
        self.close()


def remove_those_of(process: int) -> None:
    """At once, for a process that has ended. Its sweeper may take a moment longer."""
    for folder in Path(tempfile.gettempdir()).glob(f"{_prefix(process)}*"):
        shutil.rmtree(folder, ignore_errors=True)


def _prefix(process: int) -> str:
    return f"tensortap-{process}-"


@functools.cache
def _sweeper(process: int) -> IO[bytes]:
    """The input of a process that removes the folders named there. A fork gets its own."""
    sweeper = subprocess.Popen(
        [sys.executable, "-I", "-S", "-c", _SWEEPER],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        start_new_session=True,  # out of reach of what is sent to our group
    )
    assert sweeper.stdin is not None
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=sweeper.stdin.close)
    atexit.register(lambda: os.getpid() == process and sweeper.communicate())
    return sweeper.stdin
