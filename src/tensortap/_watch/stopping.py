"""Ending a script from inside it, on any thread, so that nothing of it goes on or is lost."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import functools
import itertools
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import NoReturn

from tensortap._core import lines, streams
from tensortap._watch import open_files
from tensortap._watch.unwinding import Escort

# A launcher ends all ranks when one exits, and another may be about to report the same thing.
_SECONDS_FOR_OTHER_RANKS = 2.0
# How long cleanup may stand still: while it waits for a thread, and anywhere else.
_SECONDS_FOR_THREADS, _SECONDS_FOR_CLEANUP = 2.0, 60.0
_POLL_SECONDS = 0.2

_runner: FrameType | None = None  # the frame that runs the script
_status: int | None = None  # once the main thread unwinds
_cleanup = contextlib.ExitStack()
_ending = threading.Lock()


class Stopped(BaseException):
    """What unwinds the script. Its `with` and `finally` blocks run, and its `except` blocks not."""


class _Unwound(Stopped):
    """What unwinds another thread. It is made in that thread, as it arrives."""

    def __init__(self) -> None:
        stack = _stack(sys._getframe(1))
        Escort(Stopped, [x for x in stack if x.f_globals is not vars(threading)], _stand_still)


class _Halted(BaseException):
    """What keeps another thread where it is: making this one never returns."""

    def __init__(self) -> None:
        _stand_still()


def stop(status: int, ranks: int) -> NoReturn:
    """End the script from inside it. Everything must have been said before."""
    global _status
    is_main = threading.current_thread() is threading.main_thread()
    if _status is not None and not is_main:
        raise _Unwound
    if ranks > 1 or not is_main or _runner is None:
        # The script's cleanup could wait for ever, for this thread or in a collective.
        _end(status, _SECONDS_FOR_OTHER_RANKS if ranks > 1 else 0)
    if _status is None:
        _status, report = status, threading.excepthook
        threading.excepthook = lambda x: issubclass(x.exc_type, Stopped) or report(x)
        if _raise_in_other_threads(_Unwound):
            _cleanup.enter_context(_unless_stuck(status))
    inside = itertools.takewhile(lambda frame: frame is not _runner, _stack(sys._getframe(1)))
    Escort(Stopped, list(inside), functools.partial(_end, status))
    raise Stopped


@contextlib.contextmanager
def stoppable(runner: FrameType) -> Iterator[None]:
    """A block of the frame `runner`, which raises `Stopped` if the script in it was stopped."""
    global _runner
    _runner = runner
    try:
        yield
    finally:
        _runner = None
        if _status is not None:
            sys.settrace(None)
            _cleanup.close()
    if _status is not None:  # its cleanup has raised something else
        raise Stopped


def wind_up(status: int) -> None:
    """After a stop, the last thing to do: the interpreter would wait for the script's threads."""
    if _status is None:
        return
    with _unless_stuck(status):
        atexit._run_exitfuncs()
    if any(not x.daemon and x is not threading.current_thread() for x in threading.enumerate()):
        _end(status)
    open_files.write_out()


def _end(status: int, delay: float = 0) -> NoReturn:
    """End the process here, without any of the script's own cleanup."""
    _ending.acquire()  # one thread does it
    try:
        sys.settrace(None)
        _raise_in_other_threads(_Halted)
        threading.Timer(_SECONDS_FOR_CLEANUP, _abandon_files, [status]).start()
        open_files.write_out()
        time.sleep(delay)
        if multiprocessing := sys.modules.get("multiprocessing"):
            for child in multiprocessing.active_children():
                child.terminate()
    except Exception:
        streams.write(traceback.format_exc())
    finally:
        os._exit(status)


def _abandon_files(status: int) -> None:
    streams.write("tensortap: A file of the script takes no more data, so some are not flushed.")
    os._exit(status)


@contextlib.contextmanager
def _unless_stuck(status: int) -> Iterator[None]:
    """End the process if the main thread waits in this block for a thread that will never come."""
    main, is_over = threading.get_ident(), threading.Event()

    def watch() -> None:
        place, since = None, 0.0
        while not is_over.wait(_POLL_SECONDS):
            frame = sys._current_frames()[main]
            if place != (frame, frame.f_lasti):
                place, since = (frame, frame.f_lasti), time.monotonic()
            is_waiting = frame.f_globals is vars(threading)
            patience = _SECONDS_FOR_THREADS if is_waiting else _SECONDS_FOR_CLEANUP
            if time.monotonic() - since > patience:
                streams.write("tensortap: The script's cleanup is stuck, so it ends here.")
                _end(status)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        is_over.set()


def _raise_in_other_threads(kind: type[BaseException]) -> bool:
    """In those that run the script. A library's daemon, like the writer of a log, is left alone."""
    frames, is_any = sys._current_frames(), False
    for thread in threading.enumerate():
        if thread is threading.current_thread() or thread.ident not in frames:
            continue
        files = [x.f_code.co_filename for x in _stack(frames[thread.ident])]
        if any(lines.is_users(x) if thread.daemon else not lines.is_plumbing(x) for x in files):
            ident, is_any = ctypes.c_ulong(thread.ident), True
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, ctypes.py_object(kind))
    return is_any


def _stack(frame: FrameType) -> list[FrameType]:
    return [each for each, _ in traceback.walk_stack(frame)]


def _stand_still() -> NoReturn:
    while True:
        time.sleep(_SECONDS_FOR_CLEANUP)
