"""Reporting a crash of native code, which takes its process with it, from a second process."""

from __future__ import annotations

import ctypes
import faulthandler
import functools
import mmap
import os
import signal
import sys
from collections.abc import Callable

from tensortap._cli import signals, terminal
from tensortap._cli.status import FAILED, killed_by
from tensortap._core import progress, streams, temporary
from tensortap._core.crashes import native

_MOST_OUTPUT = 1 << 20
_FAULTS = [x for x in signal.Signals if x.name[3:] in ("SEGV", "ABRT", "BUS", "FPE", "ILL", "TRAP")]
# A pool of threads does not survive a fork.
_THREAD_COUNTS = ("OMP_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS", "TVM_NUM_THREADS")


class _Whiteboard(ctypes.Structure):
    """What the worker leaves behind, in memory that both processes share."""

    _fields_ = (
        ("finished", ctypes.c_bool),
        ("may_start_again", ctypes.c_bool),
        ("is_in_compiler", ctypes.c_bool),
        ("has_verdict", ctypes.c_bool),
        ("status", ctypes.c_int),
        ("activity", ctypes.c_char * 512),
        ("output", ctypes.c_char * _MOST_OUTPUT),
    )

    def note(self, activity: str) -> None:
        self.activity = activity.encode(errors="replace")[:500]


_board = _Whiteboard()  # nobody reads this one


def leave_behind(output: str, status: int) -> None:
    """What the command is to print and exit with, should native code crash from here on."""
    if len(encoded := output.encode(errors="backslashreplace")) < _MOST_OUTPUT:
        _board.output, _board.status, _board.has_verdict = encoded, status, True


def allow_second_attempt() -> None:
    """The command may be started again, to diagnose a compiler that crashed in native code."""
    _board.may_start_again = not native.rehearses


def finish(status: int) -> None:
    _board.status, _board.finished = status, True


def supervise(command: Callable[[], int], with_traceback: bool) -> int:
    """Run `command` in a child process. Both processes return, each with its exit status."""
    global _board
    if sys.platform != "linux":  # elsewhere, forking is unsafe or impossible
        faulthandler.enable()
        return _work(command)
    _board = board = _Whiteboard.from_buffer(mmap.mmap(-1, ctypes.sizeof(_Whiteboard)))
    board.note("starting")
    with signals.held():
        if worker := signals.fork():
            code = signals.relay_until_exit(worker)
            temporary.remove_those_of(worker)
    if worker:
        may_recur = board.may_start_again and board.is_in_compiler and not board.has_verdict
        if not (may_recur and -code in _FAULTS):
            return _status_after(code, board)
        terminal.remark(f"While {_activity(board)}, {_ending(code)}. Starting again, to see where.")
        os.environ.update(dict.fromkeys(_THREAD_COUNTS, "1"))
        native.rehearses = True
        return supervise(command, with_traceback)
    progress.listeners.append(board.note)
    native.on_running = functools.partial(setattr, board, "is_in_compiler")
    if with_traceback:
        faulthandler.enable()
    finish(status := _work(command))
    return status


def _work(command: Callable[[], int]) -> int:
    terminal.seal_stdout()
    return command()


def _status_after(code: int, board: _Whiteboard) -> int:
    if board.finished:
        if code < 0:
            terminal.remark(f"The results are complete, but then {_ending(code)} while exiting.")
        return int(board.status)
    if code < 0 and -code not in (*_FAULTS, signal.SIGKILL):
        return killed_by(-code)
    terminal.complain(f"While {_activity(board)}, {_ending(code)}. {_advice(code)}")
    if board.output:
        streams.write(board.output.decode(), streams.stdout())
    return int(board.status) if board.has_verdict else FAILED


def _activity(board: _Whiteboard) -> str:
    return str(board.activity.decode(errors="replace"))


def _ending(code: int) -> str:
    if code >= 0:
        return f"the process was ended with exit status {code}"
    if -code == signal.SIGKILL:
        return "the process was killed"
    return f"native code crashed ({signal.strsignal(-code)})"


def _advice(code: int) -> str:
    if code >= 0:
        return "Look for a call of exit in the model or in a library that it uses."
    if -code == signal.SIGKILL:
        return "It may have run out of memory: try smaller inputs."
    return "Run again with --traceback to see the Python stack at that moment."
