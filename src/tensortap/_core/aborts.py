"""Surviving a failed assertion of a native library that calls a handler before it aborts."""

from __future__ import annotations

import queue
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from tensortap._core.errors import Error

_T = TypeVar("_T")
_NAME = "tensortap-native"
_waiting: list[queue.SimpleQueue[tuple[Any, BaseException | None]]] = []
# The threads at the time of an abort. One may fail the same assertion when the next run has begun.
_left_behind: set[int] = set()


class Aborted(Error):
    """The library would have ended the process. What it was working on must not be freed."""


def handler(message: bytes = b"a C++ exception was not caught") -> None:
    """To return is to abort, so a thread of `survived`, or of the library, stays here for good."""
    thread, text = threading.current_thread(), message.decode(errors="replace")
    if not thread.name.startswith((_NAME, "Dummy")):
        print(text, file=sys.stderr)
        return
    if threading.get_native_id() not in _left_behind:
        for outcome in _waiting:
            outcome.put((None, Aborted(text.rpartition("/src/")[2].strip())))
    threading.Event().wait()


def _threads() -> set[int]:
    """The native ids of this process's threads, on Linux."""
    return {int(task.name) for task in Path("/proc/self/task").glob("*")}


def survived(run: Callable[[], _T], failure: str) -> _T:
    """Run it in a thread that can be left behind. `failure` begins the message of `Aborted`."""

    def work() -> None:
        try:
            outcome.put((run(), None))
        except BaseException as error:
            outcome.put((None, error))

    outcome = queue.SimpleQueue[tuple[Any, BaseException | None]]()
    if _left_behind:  # the number of one that has ended may be given out again
        _left_behind.intersection_update(_threads())
    _waiting.append(outcome)
    try:
        threading.Thread(target=work, name=_NAME, daemon=True).start()
        result, error = outcome.get()
    except KeyboardInterrupt:  # nothing may be freed while the library works on it
        outcome.get()
        raise
    finally:
        _waiting.remove(outcome)
    if isinstance(error, Aborted):
        _left_behind.update(_threads())
        raise Aborted(f"{failure}, since it fails an assertion: {error}")
    if error:
        raise error
    return result  # type: ignore[no-any-return]
