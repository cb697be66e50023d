"""A failure of a compiler or of its code, as an error. One of native code can be made into one."""

from __future__ import annotations

import contextlib
import os
import re
import select
import signal
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from tensortap._core.errors import Error
from tensortap._core.graph import Operation
from tensortap._core.records import Line, Phase, Stage

_T = TypeVar("_T")
# Names and sizes differ between a model and a part of it that fails for the same cause.
_PARTICULARS = re.compile(r"""'[^']*'|"[^"]*"|\([^()]*\)|\[[^][]*\]|\S*\d\S*""")
_TELLING_WORDS = 8
_MOST_IDLE_SECONDS = 3.0


class Crash(Error):
    """A model or its compiler has raised. `reason` is the error in the compiler's own words."""

    def __init__(
        self,
        message: str,
        reason: str = "",
        *,
        line: Line | None = None,
        operation: Operation | None = None,
        stage: Stage | None = None,
        is_native: bool = False,
    ) -> None:
        super().__init__(message)
        self.reason, self.line, self.operation = reason, line, operation
        self.stage = stage  # if it is known without an experiment
        self.phase: Phase = "forward"
        self.is_native = is_native

    @property
    def _words(self) -> list[str]:
        return _PARTICULARS.sub("", self.reason).split()[:_TELLING_WORDS]

    def is_like(self, other: Crash) -> bool:
        return self._words == other._words

    def shows_in(self, traceback: str) -> bool:
        return all(part in traceback for part in re.findall(r"\w+", " ".join(self._words)))

    def recurs_in(self, run: Callable[[], object]) -> bool:
        """Whether `run` fails in the same way. Any other failure passes through."""
        try:
            run()
        except Crash as other:
            if not self.is_like(other):
                raise
            return True
        return False


class Native:
    """How compilers are run. A crash of native code ends the process, unless it is rehearsed."""

    # For a process without threads, since each run is first made in a fork of it.
    rehearses = False
    # Is told when a compiler, or its code, starts to run and when it ends.
    on_running: Callable[[bool], None] | None = None
    # Undoes what a compiler has done to the process, after each run.
    clean_up: Callable[[], None] | None = None
    _is_running = False

    def run(self, function: Callable[[], _T]) -> _T:
        if self.rehearses:
            self._rehearse(function)
        tell = self.on_running or (lambda _: None)
        was_running, self._is_running = self._is_running, True  # one run may hold another
        tell(True)
        try:
            return function()
        finally:
            if self.clean_up:
                self.clean_up()
            self._is_running = was_running
            tell(was_running)

    def _rehearse(self, function: Callable[[], object]) -> None:
        ended, held = os.pipe()
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            child = os.fork()
        if not child:
            self.rehearses = False
            with contextlib.suppress(BaseException):  # the real run raises it again
                function()
            os._exit(0)
        os.close(held)
        if hangs := _hangs(child, ended):
            os.kill(child, signal.SIGKILL)
        os.close(ended)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if hangs:
            raise Error(
                "The compiler may crash, so it must run in a fork, but it hangs there. It has "
                "threads of its own: try a setting that gives it only one."
            )
        if status < 0:
            reason = signal.strsignal(-status) or f"signal {-status}"
            message = f"Native code crashes ({reason}) while the model is compiled or run."
            raise Crash(message, reason, is_native=True)


def _hangs(child: int, ended: int) -> bool:
    """Waits until the pipe `ended` closes, or the child and its descendants stand still."""
    used = None
    while not select.select([ended], [], [], _MOST_IDLE_SECONDS)[0]:
        before, used = used, _processor_times(str(child))
        if used == before:
            return True
    return False


def _processor_times(root: str) -> dict[str, list[str]]:
    stats = {name: _stat(name) for name in os.listdir("/proc") if name.isdigit()}
    family = [root]
    for parent in family:
        family += [name for name, stat in stats.items() if stat[1:2] == [parent]]
    return {name: stats.get(name, [])[11:13] for name in family}


def _stat(process: str) -> list[str]:
    with contextlib.suppress(OSError):  # it has just ended
        return Path("/proc", process, "stat").read_text(errors="replace").rpartition(")")[2].split()
    return []


native = Native()
