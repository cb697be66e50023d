"""A trace function that sees each instruction of a model's code, and outlives its own errors."""

from __future__ import annotations

import contextlib
import contextvars
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from tensortap._core import lines

_paused = threading.local()


@contextlib.contextmanager
def paused(is_on: bool = True) -> Iterator[None]:
    """Follow nothing that the block calls."""
    before, _paused.is_on = getattr(_paused, "is_on", False), is_on
    try:
        yield
    finally:
        _paused.is_on = before


def _call(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return function(*args, **kwargs)


def model_frames() -> Iterator[tuple[FrameType, int]]:
    """Those of the run that is being followed, innermost first, each with its line number."""
    for frame, number in traceback.walk_stack(sys._getframe()):
        if frame.f_code is _call.__code__:
            return
        yield frame, number


class InstructionTracer:
    """The tracer of one thread. This base class does nothing at what it sees."""

    # The modules that are not followed, since they keep nothing but caches of their own.
    trusted: tuple[str, ...] = ("tensortap.", "copyreg", "logging", "typing")

    def __init__(self) -> None:
        self._follow = self._on_event  # one object, by which to know the frames that have it

    def entering(self, frame: FrameType, is_followed: bool) -> None:
        """A function starts."""

    def executing(self, frame: FrameType) -> None:
        """The instruction at `frame.f_lasti` is about to run."""

    def follows(self, frame: FrameType | None) -> bool:
        return frame is not None and frame.f_trace is self._follow

    def run(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Context variables that the function sets are as before once it has ended."""
        before = sys.gettrace()
        # Python 3.12 reports no instruction until some frame has asked for them. It crashes if one
        # runs without a trace function while another thread has one, so this frame never runs.
        (_ for _ in ()).gi_frame.f_trace_opcodes = True  # type: ignore[attr-defined]
        with paused(False):
            sys.settrace(self._on_call)
            try:
                return contextvars.copy_context().run(_call, function, args, kwargs)
            finally:
                sys.settrace(before)

    def _on_call(self, frame: FrameType, event: str, _: object) -> Any:
        if getattr(_paused, "is_on", False):
            return None
        code, module = frame.f_code, str(frame.f_globals.get("__name__"))
        if code.co_name in ("_find_and_load", "find_spec") and "importlib" in module:
            return self._through_import()
        is_followed = code is _call.__code__ or self._is_the_models(frame, module)
        try:
            self.entering(frame, is_followed)
        except BaseException:
            frame.f_trace = _Dropped(self, frame)  # type: ignore[assignment]
            raise
        return self._start(frame) if is_followed else None

    def _is_the_models(self, frame: FrameType, module: str) -> bool:
        """Python's and the frameworks' own functions are, unless they run for us."""
        if module.startswith(self.trusted):
            return False
        caller = frame.f_back
        if self.follows(caller) or not lines.is_plumbing(frame.f_code.co_filename):
            return True
        if module.partition(".")[0] in sys.stdlib_module_names:
            return False
        while caller and not (self.follows(caller) or _is_ours(caller)):
            caller = caller.f_back
        return self.follows(caller)

    def _start(self, frame: FrameType) -> Any:
        frame.f_trace, frame.f_trace_lines, frame.f_trace_opcodes = self._follow, False, True
        return self._follow

    def _on_event(self, frame: FrameType, event: str, _: object) -> Any:
        try:
            if event == "opcode":
                self.executing(frame)
            elif event == "return":  # a generator may go on after the run
                frame.f_trace_opcodes = False
        except BaseException:
            frame.f_trace = _Dropped(self, frame)  # type: ignore[assignment]
            raise
        return self._follow

    def _through_import(self) -> Any:
        """A module is imported once, whichever run asks first. To look for one changes nothing."""
        _paused.is_on = True

        def until_return(frame: FrameType, event: str, _: object) -> Any:
            _paused.is_on = event != "return"
            return until_return

        return until_return


def _is_ours(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("tensortap.")


class _Dropped:
    """Python drops a trace function that raises, while the model's `finally` is yet to run.

    This takes the function's place just before, and brings it back when it is dropped instead.
    """

    def __init__(self, tracer: InstructionTracer, frame: FrameType) -> None:
        self._tracer, self._frame = tracer, frame

    def __del__(self) -> None:
        sys.settrace(self._tracer._on_call)
        self._tracer._start(self._frame)
