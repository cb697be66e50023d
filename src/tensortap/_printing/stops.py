"""Stop in a debugger while the graph runs, in frames that stand in for the user's."""

import ast
import bdb
import dataclasses
import functools
import sys
import types
from collections.abc import Callable
from typing import Any

from tensortap._printing.callers import Caller

# "own" becomes a constant of the code, so that the frame has no variable but the user's.
_CALL = '"own".call(*"own".args, **"own".kwargs)'
# Before Python 3.13 pdb stops at the next line, and a jump back counts as one.
_STOP = _CALL if sys.version_info >= (3, 13) else f"for {{}}[0] in (0,): {_CALL}"
# A step from here would lead into the compiler. This ends it, and runs no Python to step into.
_END_STEP = """
if "own".isinstance("own".getattr("own".sys.gettrace(), "__self__", None), "own".debugger):
    "own".traces.append("own".sys.gettrace())
    "own".sys.settrace(None)
"""


@dataclasses.dataclass(frozen=True, repr=False)
class Unavailable:
    """Stands for a variable that has no value to show."""

    reason: str

    def __repr__(self) -> str:
        return f"<not available in compiled code: {self.reason}>"


@dataclasses.dataclass(eq=False)
class _Own:
    """All that a stand-in frame uses. The user's names may hide any builtin."""

    call: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    traces: list[Any]

    isinstance, getattr, sys, debugger = isinstance, getattr, sys, bdb.Bdb


def stop(
    callers: tuple[Caller, ...],
    variables: tuple[dict[str, Any], ...],
    call: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> None:
    """Make the call beneath a frame for each caller and its variables, innermost first."""
    before, traces = sys.gettrace(), list[Any]()
    for caller, values in zip(callers, variables, strict=True):
        code = _code(caller.file, caller.first_line, caller.line, tuple(values))
        own = _Own(call, args, kwargs, traces)
        constants = tuple(own if each == "own" else each for each in code.co_consts)
        code = code.replace(co_consts=constants, co_name=caller.name, co_qualname=caller.name)
        call, args, kwargs = types.FunctionType(code, caller.namespace), (*values.values(),), {}
    call(*args, **kwargs)
    for trace in traces:
        debugger = trace.__self__
        if trace is not before and debugger.stoplineno != -1:
            print("tensortap: compiled code cannot be stepped, so it continues.", file=sys.stderr)
            debugger.set_continue()
        if trace is before or debugger.breaks:
            sys.settrace(trace)


@functools.cache
def _code(file: str, first_line: int, line: int, names: tuple[str, ...]) -> types.CodeType:
    module = ast.parse(f"def frame({', '.join(names)}): pass")
    function: Any = module.body[0]
    function.body = ast.parse(_STOP + _END_STEP).body
    for node in ast.walk(function):
        at = first_line if node is function else line
        vars(node).update(lineno=at, end_lineno=at, col_offset=-1, end_col_offset=-1)
    constants = compile(module, file, "exec").co_consts
    return next(each for each in constants if isinstance(each, types.CodeType))
