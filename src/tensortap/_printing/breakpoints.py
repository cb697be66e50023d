"""Trace `breakpoint()` and `pdb.set_trace()`: output that takes every local variable with it."""

import contextlib
import os
import re
import sys
import types
from collections.abc import Iterator
from typing import Any

from tensortap._core.errors import Error
from tensortap._printing import frames, output, regions, stops, structure
from tensortap._printing.capture import Capture, Uncapturable
from tensortap._printing.emit import emit
from tensortap._printing.recipe import Application, Literal, Recipe
from tensortap._printing.session import session_of
from tensortap._torch import compat

_USERS_NAME = re.compile(r"(?!__|implicit\d)\w+")  # Dynamo adds variables of its own
_LOST = stops.Unavailable("it is not assigned yet, or was dropped at a graph break")


def is_breakpoint(function: Any) -> bool:
    if type(function) is types.MethodType:
        function = function.__func__
    if type(function) is not types.FunctionType:
        return function is breakpoint
    # pytest puts its own in pdb's place.
    return function.__name__ == "set_trace" and function.__module__ in ("pdb", "_pytest.debugging")


def trace_breakpoint(tx: Any, callee: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    source = callee.realize().source  # guards which function this is
    function = compat.value_at(source, tx) if source else structure.known_object(callee)
    if function is breakpoint and session_of(tx).ask_every_call(_is_off).as_python_constant():
        return output.none()
    shown = _shown_frames(tx)
    callers = tuple(map(frames.caller, shown))
    try:
        regions.check_output_allowed(tx)
    except compat.Unsupported as error:
        error.tensortap_refusal = (
            f"The breakpoint at {callers[0].file}:{callers[0].line} cannot stop inside "
            f"{regions.enclosing(tx)}, whose body the compiler does not run as it is written. "
            "Move the breakpoint out of it, or call the model without compiling it."
        )
        raise
    capture = Capture(tx, shows_fields=True)
    variables = Application(
        lambda *each: each, tuple(_variables(capture, frame) for frame in shown)
    )
    given = tuple(_value(capture, each) for each in args)
    named = {name: _value(capture, each) for name, each in kwargs.items()}
    emit(
        capture,
        Application(stops.stop, (Literal(callers), variables, Literal(function), *given), named),
    )
    return output.none()


@contextlib.contextmanager
def refusals() -> Iterator[None]:
    """Where Dynamo cannot break the graph for a breakpoint either, say so in our words."""
    try:
        yield
    except Exception as error:
        cause: BaseException | None = error
        while cause is not None:
            if refusal := getattr(cause, "tensortap_refusal", None):
                raise Error(refusal) from None
            cause = cause.__context__
        raise


def _is_off() -> bool:
    is_default = sys.breakpointhook is sys.__breakpointhook__ and not sys.flags.ignore_environment
    return is_default and os.environ.get("PYTHONBREAKPOINT") == "0"


def _shown_frames(tx: Any) -> list[Any]:
    """The frame that stops, and the user's frames that call it."""
    if regions.enclosing(tx):
        return [tx]  # a hook, say, is traced beneath frames that have ended when it runs
    outer = frames.innermost_first(tx.parent)
    return [tx, *(x for x in outer if not x.f_globals.get("__name__", "").startswith("torch."))]


def _variables(capture: Capture, frame: Any) -> Recipe:
    found: dict[str, Recipe] = {}
    if frames.is_resumed(frame):  # or a global of the same name would pass for the variable
        found = dict.fromkeys(frame.f_code.co_varnames, Literal(_LOST))
    cells, effects = frame.cell_and_freevars(), frame.output.side_effects
    for name, variable in {**_arguments(frame), **frame.symbolic_locals}.items():
        if name in cells and type(variable) is compat.CellVariable:
            if not (variable.pre_existing_contents or effects.has_pending_mutation(variable)):
                continue
            variable = effects.load_cell(variable)
        if not issubclass(type(variable), compat.NullVariable | compat.DeletedVariable):
            found[name] = _value(capture, variable)
    return Application(
        dict, (), {name: found[name] for name in found if _USERS_NAME.fullmatch(name)}
    )


def _arguments(frame: Any) -> dict[str, Any]:
    """From torch 2.14, Dynamo has no variable for an argument that the function never reads."""
    deleted = {inst.argval for inst in frame.instructions if inst.opname == "DELETE_FAST"}
    return {
        name: compat.Variable.build(frame, value, compat.LocalSource(name, is_input=True))
        for name, value in frame.f_locals.items()
        if name not in frame.symbolic_locals and name not in deleted
    }


def _value(capture: Capture, variable: Any) -> Recipe:
    leaves = dict(capture.leaves)
    try:
        return capture.value(variable)
    except Uncapturable as what:
        reason = f"{what} cannot be rebuilt"
    except compat.Unsupported as error:
        reason = f"Dynamo cannot read it ({str(error).splitlines()[0]})"
    capture.leaves = leaves
    return Literal(stops.Unavailable(reason))
