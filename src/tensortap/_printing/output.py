"""Trace `print`, `pprint`, writes to a stream and `warnings.warn`."""

import functools
import io
import pprint
import sys
import warnings
from collections.abc import Callable
from typing import Any

import numpy
import torch

from tensortap._printing import frames, structure
from tensortap._printing.callers import call_from
from tensortap._printing.capture import Capture, Uncapturable
from tensortap._printing.deferred import deferred_in
from tensortap._printing.emit import emit
from tensortap._printing.formatting import defer_text, defer_value
from tensortap._printing.leaves import ObjectLeaf
from tensortap._printing.recipe import Application, Literal, Recipe
from tensortap._printing.session import session_of
from tensortap._torch import compat

STREAM_METHODS = ("write", "writelines", "flush")


def none() -> Any:
    return compat.ConstantVariable.create(None)


def is_stream(value: Any) -> bool:
    return issubclass(type(value), io.IOBase) or value is sys.stdout or value is sys.stderr


def emit_call(
    capture: Capture, function: Recipe, args: list[Any], kwargs: dict[str, Any], **ready: Recipe
) -> None:
    """Call `function` at run time, from the user's line. `ready` are keywords already captured."""
    tx = capture.tx
    try:
        positional = capture.call(lambda *values: values, args)
        keywords = Application(dict, (), {**capture.call(dict, (), kwargs).kwargs, **ready})
    except Uncapturable as what:
        session_of(tx).decline(f"{what} cannot be rebuilt at run time", "Print its parts instead.")
    emit(
        capture,
        Application(call_from, (Literal(frames.callers(tx)), function, positional, keywords)),
    )


def trace_print(tx: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    kwargs = dict(kwargs)
    stream = _chosen_stream(tx, kwargs.pop("file", None))
    if stream is not None and not is_stream(structure.known_object(stream)):
        return _print_to_object(tx, stream, args, kwargs)
    return _write(tx, print, args, kwargs, file=stream)


def trace_pprint(function: Any, tx: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    kwargs = dict(kwargs)
    stream = _chosen_stream(tx, args[1] if len(args) == 2 else kwargs.pop("stream", None))
    if len(args) > 2 or not (stream is None or is_stream(structure.known_object(stream))):
        return None
    return _write(tx, function, args[:1], kwargs, stream=stream)


def _write(tx: Any, function: Any, args: list[Any], kwargs: Any, **streams: Any) -> Any:
    capture = Capture(tx)
    ready = {name: _stream(capture, each) for name, each in streams.items() if each is not None}
    emit_call(capture, Literal(function), args, kwargs, **ready)
    if capture.runs_user_code and frames.can_catch(tx):
        _decline_in_try(tx, "an object's own __repr__ or __str__")
    return none()


def trace_stream_method(tx: Any, stream: Any, name: str, args: list[Any], kwargs: Any) -> Any:
    capture = Capture(tx)
    if name == "writelines" and args:
        args = [as_list(tx, args[0]), *args[1:]]
    emit_call(
        capture, Application(getattr, (_stream(capture, stream), Literal(name))), args, kwargs
    )
    if name != "write" or result_is_dropped(tx):
        return none()
    return defer_value(tx, len, args) or session_of(tx).decline(
        "the result of write() is used", "Discard it."
    )


def _print_to_object(tx: Any, target: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """`file` is an object of the user's, which may keep state: trace its `write` like any code."""
    if kwargs.keys() - {"sep", "end", "flush"}:
        return None
    constant = compat.ConstantVariable.create
    separator, end = (
        constant(default) if name not in kwargs or kwargs[name].is_constant_none() else kwargs[name]
        for name, default in (("sep", " "), ("end", "\n"))
    )
    pieces = [each for value in args for each in (separator, defer_text(tx, str, [value]))][1:]
    if any(piece is None for piece in pieces):
        return None
    for piece in (*pieces, end):
        target.call_method(tx, "write", [piece], {})
    if "flush" in kwargs and kwargs["flush"].guard_as_python_constant():
        target.call_method(tx, "flush", [], {})
    return none()


def trace_warning(tx: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    session = session_of(tx)
    if frames.catches_warnings(tx):
        session.decline(
            "the filters of this catch_warnings block do not apply while the graph runs",
            "Move the block outside the compiled function.",
        )
    if frames.can_catch(tx) and session.ask_every_call(_warnings_can_raise).as_python_constant():
        _decline_in_try(tx, "a warning")
    check_not_redirected(tx)
    emit_call(Capture(tx), Literal(warnings.warn), args, kwargs)
    return none()


def trace_print_options(function: Any, tx: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Change how tensors are printed, in order with the prints."""
    effects = tx.output.side_effects
    held = [(frame.stack, frame.symbolic_locals) for frame in frames.innermost_first(tx)]
    if deferred_in((held, list(effects.id_to_variable.values()), effects.store_attr_mutations)):
        session_of(tx).decline(
            "text that was made before this change of options would follow the new ones",
            "Set the options first.",
        )
    emit_call(Capture(tx), Literal(function), args, kwargs)
    return none()


def _warnings_can_raise() -> bool:
    return any(action == "error" for action, *_ in warnings.filters)


def _decline_in_try(tx: Any, what: str) -> None:
    session_of(tx).decline(
        f"{what} may raise while the graph runs, where this `try` could not catch it",
        "Move the line out of the `try` block.",
    )


def _standard_name(tx: Any, stream: Any) -> str | None:
    """The name of the standard stream, if the variable was read from `sys`."""
    source = stream.source
    if isinstance(source, compat.AttrSource) and source.member in ("stdout", "stderr"):
        return source.member if compat.value_at(source.base, tx) is sys else None
    return None


def _redirection(tx: Any, name: str) -> Any:
    """What the traced code has assigned to `sys.<name>`, which only happens after the graph."""
    effects = tx.output.side_effects
    assigned = structure.assigned_fields(tx, effects[sys]).get(name) if sys in effects else None
    return None if assigned is None or _standard_name(tx, assigned) == name else assigned


def check_not_redirected(tx: Any) -> None:
    if any(_redirection(tx, name) is not None for name in ("stdout", "stderr")):
        session_of(tx).decline(
            "a standard stream is redirected inside the compiled function",
            "Redirect it around the call instead.",
        )


def _chosen_stream(tx: Any, given: Any) -> Any:
    """The variable for where a print goes, or None for whatever `sys.stdout` is at run time."""
    if given is None or (structure.known_object(given) is None and given.is_constant_none()):
        return _redirection(tx, "stdout")
    return given


def _stream(capture: Capture, stream: Any) -> Recipe:
    tx = capture.tx
    if name := _standard_name(tx, stream):
        return Application(getattr, (Literal(sys), Literal(name)))
    if stream.source is None:
        session_of(tx).decline(
            "this stream was made inside the compiled function", "Make it outside, and pass it in."
        )
    if frames.can_catch(tx):
        _decline_in_try(tx, "writing to a file")
    compat.install_guard(stream.source.make_guard(compat.Guard.TYPE_MATCH))
    return capture.leaf(ObjectLeaf(stream.source, structure.known_object(stream)))


def result_is_dropped(tx: Any) -> bool:
    return bool(tx.next_instruction.opname == "POP_TOP")


def as_list(tx: Any, iterable: Any) -> Any:
    return compat.Variable.build(tx, list).call_function(tx, [iterable], {})


HANDLERS: dict[Any, Callable[..., Any]] = {
    print: trace_print,
    warnings.warn: trace_warning,
    pprint.pprint: functools.partial(trace_pprint, pprint.pprint),
    pprint.pp: functools.partial(trace_pprint, pprint.pp),
    torch.set_printoptions: functools.partial(trace_print_options, torch.set_printoptions),
    numpy.set_printoptions: functools.partial(trace_print_options, numpy.set_printoptions),
}
