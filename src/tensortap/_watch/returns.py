"""Learning what a running frame returns, where none of its variables holds that."""

from __future__ import annotations

import contextlib
import itertools
import sys
import threading
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from tensortap._core.errors import Error
from tensortap._torch import compat

_awaited: dict[FrameType, Callable[[Any], None]] = {}

# From 3.12, setting a trace function rewrites the code of all threads, and can crash them.
if sys.version_info >= (3, 12):
    _TOOLS = (3, 4)  # those that Python has not set aside for debuggers and profilers
    _monitored: dict[CodeType, int] = {}
    _lock = threading.Lock()

    def pass_on(frame: FrameType, receive: Callable[[Any], None]) -> None:
        with _lock:
            if frame.f_code not in _monitored:
                _monitored[frame.f_code] = _monitor(frame.f_code)
        _awaited[frame] = receive

    def _monitor(code: CodeType) -> int:
        free = (each for each in _TOOLS if sys.monitoring.get_tool(each) is None)
        tool = next(itertools.chain(_monitored.values(), free), None)
        if tool is None:
            raise Error(
                "This watch needs one of the sys.monitoring tool IDs 3 and 4, and both are in "
                "use. Turn one of those tools off."
            )
        if not _monitored:
            sys.monitoring.use_tool_id(tool, "tensortap")
        sys.monitoring.register_callback(tool, sys.monitoring.events.PY_RETURN, _returning)
        sys.monitoring.set_local_events(tool, code, sys.monitoring.events.PY_RETURN)
        return tool

    def _returning(_code: CodeType, _offset: int, value: Any) -> None:
        if receive := _awaited.pop(sys._getframe(1), None):
            receive(value)

    def _close() -> None:
        _awaited.clear()
        while _monitored:
            code, tool = _monitored.popitem()
            sys.monitoring.set_local_events(tool, code, 0)
            if not _monitored:
                sys.monitoring.register_callback(tool, sys.monitoring.events.PY_RETURN, None)
                sys.monitoring.free_tool_id(tool)

else:

    def pass_on(frame: FrameType, receive: Callable[[Any], None]) -> None:
        tracer, own = sys.gettrace(), frame.f_trace

        def restore(value: Any) -> None:
            sys.settrace(tracer)
            frame.f_trace = own
            receive(value)
            if own:
                own(frame, "return", value)

        _awaited[frame] = restore
        frame.f_trace = _trace
        sys.settrace(lambda *_: None)

    def _trace(frame: FrameType, event: str, value: Any) -> Any:
        return _awaited.pop(frame)(value) if event == "return" else _trace

    def _close() -> None:
        """Each trace function has removed itself."""


def is_awaited(frame: FrameType) -> bool:
    return frame in _awaited


def _patch(stack: contextlib.ExitStack) -> None:
    stack.callback(_close)


in_use = compat.Shared(_patch)
