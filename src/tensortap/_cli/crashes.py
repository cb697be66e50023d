"""Reporting a crash of native code, which takes its process with it, from a second process."""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import mmap
import os
import signal
import sys
import time
import warnings
from collections.abc import Callable

from tensortap._cli import terminal
from tensortap._cli.status import FAILED, killed_by
from tensortap._core import progress

_PR_SET_PDEATHSIG = 1
_ECHO_SECONDS = 0.5


class _Whiteboard(ctypes.Structure):
    """What the worker leaves behind, in memory that both processes share."""

    _fields_ = (
        ("finished", ctypes.c_bool),
        ("status", ctypes.c_int),
        ("activity", ctypes.c_char * 512),
    )

    def note(self, activity: str) -> None:
        self.activity = activity.encode(errors="replace")[:500]


def supervise(command: Callable[[], int], with_traceback: bool) -> int:
    """Run `command` in a child process. Both processes return, each with its exit status."""
    if sys.platform != "linux":  # elsewhere, forking is unsafe or impossible
        faulthandler.enable()
        return _work(command)
    board = _Whiteboard.from_buffer(mmap.mmap(-1, ctypes.sizeof(_Whiteboard)))
    board.note("starting")
    with warnings.catch_warnings():
        # The only other threads are those of NumPy's BLAS, which stops them before a fork.
        warnings.simplefilter("ignore", DeprecationWarning)
        worker = os.fork()
    if worker:
        return _wait_for(worker, board)
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    _interrupt_once()
    progress.listeners.append(board.note)
    if with_traceback:
        faulthandler.enable()
    status = _work(command)
    board.status, board.finished = status, True
    return status


def _work(command: Callable[[], int]) -> int:
    status = command()
    terminal.seal_stdout()
    return status


def _interrupt_once() -> None:
    """Ctrl-C comes from the terminal and again from the supervisor. The echo would cut cleanup."""
    last = -_ECHO_SECONDS

    def interrupt(*_: object) -> None:
        nonlocal last
        if time.monotonic() - last >= _ECHO_SECONDS:
            last = time.monotonic()
            raise KeyboardInterrupt

    signal.signal(signal.SIGINT, interrupt)


def _wait_for(worker: int, board: _Whiteboard) -> int:
    def pass_on(number: int, _: object) -> None:
        with contextlib.suppress(ProcessLookupError):  # it has just ended
            os.kill(worker, number)

    passed_on = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
    for number in passed_on:
        if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
            signal.signal(number, pass_on)
    code = os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])
    if board.finished:
        if code < 0:
            terminal.remark(f"The results are complete, but then {_ending(code)} while exiting.")
        return int(board.status)
    if -code in passed_on:
        return killed_by(-code)
    activity = board.activity.decode(errors="replace")
    terminal.complain(f"While {activity}, {_ending(code)}. {_advice(code)}")
    return FAILED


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
