"""Call a function as if from the user's line, so that log records and warnings point there."""

import dataclasses
import functools
import sys
import types
from collections.abc import Callable
from typing import Any

# On one line, so that the line being run is the first line of the code object.
_RELAY = (lambda function, args, kwargs: function(*args, **kwargs)).__code__


@dataclasses.dataclass(frozen=True, eq=False)
class Caller:
    file: str
    line: int
    name: str
    namespace: dict[str, Any]
    first_line: int = 1

    @functools.cached_property
    def relay(self) -> Callable[..., Any]:
        code = _RELAY.replace(co_filename=self.file, co_firstlineno=self.line, co_name=self.name)
        return types.FunctionType(code, self.namespace)


def call_from(
    callers: tuple[Caller, ...], function: Callable[..., Any], args: Any, kwargs: dict[str, Any]
) -> Any:
    """Call `function` beneath one stand-in frame for each caller, innermost first."""
    stacklevel = kwargs.get("stacklevel", 1)
    if callers and (len(args) > 2 or stacklevel != 1):
        callers += _callers_of(callers[-1])
    else:
        callers = callers[:1]
    for caller in callers:
        function, args, kwargs = caller.relay, (function, args, kwargs), {}
    return function(*args, **kwargs)


def _callers_of(root: Caller) -> tuple[Caller, ...]:
    """The real frames around the compiled function, without the compiler's own."""
    frame: types.FrameType | None = sys._getframe()
    while frame and (frame.f_code.co_filename, frame.f_code.co_name) != (root.file, root.name):
        frame = frame.f_back
    found = []
    while frame and (frame := frame.f_back):
        if not frame.f_globals.get("__name__", "").startswith("torch._dynamo."):
            code = frame.f_code
            line = frame.f_lineno or code.co_firstlineno
            found.append(Caller(code.co_filename, line, code.co_name, frame.f_globals))
    return tuple(found)
