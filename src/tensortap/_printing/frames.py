"""Questions about the frames that are being traced."""

import dis
import inspect
import itertools
import re
from collections.abc import Iterator
from typing import Any

from tensortap._printing import structure
from tensortap._printing.callers import Caller
from tensortap._torch import compat

_RESUMED = re.compile(r"torch_dynamo_resume_in_(.+)_at_\d+")


def innermost_first(tx: Any) -> Iterator[Any]:
    while tx is not None:
        yield tx
        tx = tx.parent


def callers(tx: Any) -> tuple[Caller, ...]:
    """The call stack that eager Python would have here, innermost first."""
    return tuple(
        caller(frame)
        for frame in innermost_first(tx)
        if not frame.f_globals.get("__name__", "").startswith("torch._dynamo.")
    )


def caller(frame: Any) -> Caller:
    code = frame.f_code
    name = code.co_name
    while resumed := _RESUMED.fullmatch(name):
        name = resumed[1]
    line = getattr(frame.current_instruction.positions, "lineno", None) or frame.lineno
    return Caller(code.co_filename, line, name, frame.f_globals, code.co_firstlineno)


def is_resumed(frame: Any) -> bool:
    """Whether this is the rest of a function, after a graph break."""
    return _RESUMED.fullmatch(frame.f_code.co_name) is not None


def can_catch(tx: Any) -> bool:
    """Whether an `except` clause encloses the current instruction, here or in a caller."""
    return any(_has_except_clause(frame) for frame in innermost_first(tx))


def _has_except_clause(frame: Any) -> bool:
    entry, seen = frame.current_instruction.exn_tab_entry, set()
    while entry is not None and id(entry.target) not in seen:
        seen.add(id(entry.target))
        handler = [inst.opname for inst in frame.instructions[frame.indexof[entry.target] :]]
        if handler[0] == "PUSH_EXC_INFO":
            if handler[1] == "WITH_EXCEPT_START":
                if any(_may_suppress(frame, each) for each in frame.stack[: entry.depth][-2:]):
                    return True
            elif _matches_exceptions(handler):
                return True
        entry = entry.target.exn_tab_entry
    return False


def _matches_exceptions(handler: list[str]) -> bool:
    """Tell `except` from `finally`: it drops the exception, or tests it before any statement."""
    ends = ("CHECK_EXC_MATCH", "CHECK_EG_MATCH", "POP_TOP", "RERAISE")
    return handler[1] == "POP_TOP" or next((op for op in handler if op in ends), "") in ends[:2]


def _may_suppress(frame: Any, exit_function: Any) -> bool:
    """Whether a `with` block's manager can swallow an exception, as `contextlib.suppress` does."""
    manager = vars(exit_function).get("ctx")
    if not isinstance(manager, compat.ObjectVariable):
        return False
    generator = structure.assigned_fields(frame, manager).get("gen")
    if isinstance(generator, compat.GeneratorVariable):  # from @contextmanager
        return _has_except_clause(generator.inline_tracer)
    leave = type(manager.value).__exit__
    return not inspect.isfunction(leave) or _may_return_true(leave)


def _may_return_true(function: Any) -> bool:
    for before, inst in itertools.pairwise(dis.get_instructions(function)):
        if inst.opname == "RETURN_VALUE" and (before.opname != "LOAD_CONST" or before.argval):
            return True
        if inst.opname == "RETURN_CONST" and inst.argval:
            return True
    return False


def catches_warnings(tx: Any) -> bool:
    """Whether a `catch_warnings` block is open. Dynamo enters it only while tracing."""
    return any(
        issubclass(type(variable), compat.WithExitVariable)
        and isinstance(variable.ctx, compat.CatchWarningsVariable)
        for frame in innermost_first(tx)
        for variable in frame.stack
    )
