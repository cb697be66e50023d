"""Telling the user what long work is doing, and bounding the time that goes to probing."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar

from tensortap._core import streams
from tensortap._core.text import printable

DEFAULT_BUDGET = 120  # seconds
_QUIET_SECONDS = 2.0  # work that is over by then needs no commentary

# Each is told of every activity at once, however short.
listeners: list[Callable[[str], None]] = []


class _Display:
    def __init__(self) -> None:
        self._start = time.monotonic()
        self._waiting: str | None = None
        self.is_hidden = False
        self._awake = False
        self._stream = streams.stderr()
        self.timer = threading.Timer(_QUIET_SECONDS, self._wake)
        self.timer.daemon = True  # or the end of a script would wait for it

    def show(self, activity: str) -> None:
        if self._awake:
            seconds = time.monotonic() - self._start
            for line in activity.splitlines():
                streams.write(f"tensortap [{seconds:3.0f} s] {printable(line)}", self._stream)
        self._waiting = activity

    def _wake(self) -> None:
        self._awake = True
        if self._waiting:
            self.show(self._waiting)


_display: ContextVar[_Display | None] = ContextVar("display", default=None)


@contextlib.contextmanager
def shown() -> Iterator[None]:
    """Print the activities announced in this block on stderr, once it has taken a while."""
    if _display.get() is not None:
        yield
        return
    display = _Display()
    token = _display.set(display)
    display.timer.start()
    try:
        yield
    finally:
        display.timer.cancel()
        _display.reset(token)


def shown_on_terminal() -> contextlib.AbstractContextManager[None]:
    """Like `shown`, where a person is watching: a library keeps quiet in logs and test output."""
    is_watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    return shown() if is_watched else contextlib.nullcontext()


def announce(activity: str) -> None:
    """Say what starts now, as in "compiling with Inductor"."""
    for listener in listeners:
        listener(activity)
    if (display := _display.get()) and not display.is_hidden:
        display.show(activity)


def tell(news: str) -> None:
    """Show a result of work that goes on."""
    if display := _display.get():
        display.is_hidden = False
        display.show(news)


@contextlib.contextmanager
def hidden(is_routine: bool = True) -> Iterator[None]:
    """Show nothing of routine work. What `tell` says ends that."""
    display = _display.get() or _Display()
    display.is_hidden = is_routine
    try:
        yield
    finally:
        display.is_hidden = False


class OutOfBudget(BaseException):
    """The time for probing is spent. Not an Exception, so that it passes for no failed probe."""


class Budget:
    """Seconds for probing, counted from now. A probe that has started runs to its end."""

    def __init__(self, seconds: float) -> None:
        self._deadline = time.monotonic() + seconds

    @property
    def left(self) -> float:
        return self._deadline - time.monotonic()

    def spend_on(self, activity: str) -> None:
        """Call before each probe."""
        if self.left <= 0:
            raise OutOfBudget
        announce(activity)
