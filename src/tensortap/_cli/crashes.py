"""Reporting a crash of native code, which takes its process with it, from a second process."""

from __future__ import annotations

import ctypes
import faulthandler
import mmap
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path

from tensortap._cli import signals, terminal
from tensortap._cli.status import FAILED, killed_by
from tensortap._core import devices, progress, streams, temporary
from tensortap._core.crashes import native

_FORKS = sys.platform == "linux"  # elsewhere, that is unsafe or impossible
_BOARD_VARIABLE = "TENSORTAP_WHITEBOARD"
_WINDOWS_FAULTS = 0xC0000000  # its exit statuses for them start here
_SIGKILL = 9  # Windows has no name for it
_MOST_OUTPUT = 1 << 20
_FAULTS = [x for x in signal.Signals if x.name[3:] in ("SEGV", "ABRT", "BUS", "FPE", "ILL", "TRAP")]
# A pool of threads does not survive a fork.
_THREAD_COUNTS = ("OMP_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS", "TVM_NUM_THREADS")


class _Whiteboard(ctypes.Structure):
    """What the worker leaves behind, in memory that both processes share."""

    _fields_ = (
        ("finished", ctypes.c_bool),
        ("may_start_again", ctypes.c_bool),
        ("can_be_rehearsed", ctypes.c_bool),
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
    if not _FORKS:
        return _supervise_a_new_process(command, with_traceback)
    board = _Whiteboard.from_buffer(mmap.mmap(-1, ctypes.sizeof(_Whiteboard)))
    board.note("starting")
    with signals.held():
        if worker := signals.fork():
            code = signals.relay_until_exit(worker)
            temporary.remove_those_of(worker)
    if not worker:
        return _work(command, board, with_traceback)
    may_recur = board.may_start_again and board.can_be_rehearsed and not board.has_verdict
    if not (may_recur and -code in _FAULTS):
        return _status_after(code, board)
    terminal.remark(f"While {_activity(board)}, {_ending(code)}. Starting again, to see where.")
    os.environ.update(dict.fromkeys(_THREAD_COUNTS, "1"))
    native.rehearses = True
    return supervise(command, with_traceback)


def _supervise_a_new_process(command: Callable[[], int], with_traceback: bool) -> int:
    """It has the same command line, and finds the whiteboard in a file."""
    if given := os.environ.pop(_BOARD_VARIABLE, None):
        return _work(command, _board_in(Path(given)), with_traceback)
    with temporary.Folder() as folder:
        (path := folder / "board").write_bytes(bytes(ctypes.sizeof(_Whiteboard)))
        (board := _board_in(path)).note("starting")
        code = signals.run_and_relay(
            [sys.executable, *sys.orig_argv[1:]], {_BOARD_VARIABLE: str(path)}
        )
        return _status_after(-signal.SIGSEGV if code >= _WINDOWS_FAULTS else code, board)


def _board_in(path: Path) -> _Whiteboard:
    with path.open("r+b") as file:
        return _Whiteboard.from_buffer(mmap.mmap(file.fileno(), 0))


def _work(command: Callable[[], int], board: _Whiteboard, with_traceback: bool) -> int:
    global _board
    _board = board

    def on_running(is_in_compiler: bool) -> None:
        board.can_be_rehearsed = is_in_compiler and not devices.in_use()

    progress.listeners.append(board.note)
    native.on_running = on_running
    if with_traceback:
        faulthandler.enable()
    terminal.seal_stdout()
    finish(status := command())
    return status


def _status_after(code: int, board: _Whiteboard) -> int:
    if board.finished:
        if code < 0:
            terminal.remark(f"The results are complete, but then {_ending(code)} while exiting.")
        return int(board.status)
    if code < 0 and -code not in (*_FAULTS, _SIGKILL):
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
    if -code == _SIGKILL:
        return "the process was killed"
    return f"native code crashed ({signal.strsignal(-code)})"


def _advice(code: int) -> str:
    if code >= 0:
        return "Look for a call of exit in the model or in a library that it uses."
    if -code == _SIGKILL:
        return "It may have run out of memory: try smaller inputs."
    return "Run again with --traceback to see the Python stack at that moment."
