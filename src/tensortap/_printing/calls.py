"""Recognise the calls that make text or output. Every other call is Dynamo's."""

import functools
import json
import math
import operator
import pprint
import textwrap
import types
from collections.abc import Callable
from typing import Any

import numpy
import torch

from tensortap._printing import breakpoints, history, loggers, output, structure
from tensortap._printing.deferred import is_deferred, promise_of, retract_bets_in
from tensortap._printing.emit import flush_after_control_flow
from tensortap._printing.formatting import defer_text, defer_value, to_list
from tensortap._printing.session import session_of
from tensortap._torch import compat

_TEXT_METHODS = ("format", "format_map", "join")
_TENSOR_TEXT_METHODS = ("__repr__", "__str__", "__format__")
_READS_A_TENSOR = (bool, int, float, math.isnan, math.isinf, math.isfinite)
_TENSOR_METHODS: dict[str, Any] = {"item": operator.methodcaller("item"), "tolist": to_list}


class Method(compat.Variable):  # type: ignore[misc]
    """A bound method that we may trace ourselves; each torch release represents them anew."""

    def __init__(self, obj: Any, name: str) -> None:
        super().__init__()
        self.obj, self.name = obj, name

    def python_type(self) -> type:
        return types.MethodType

    def call_function(self, tx: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if structure.known_object(self.obj) is str and args:  # as in `str.join(", ", parts)`
            return Method(args[0], self.name).call_function(tx, args[1:], kwargs)
        if self.name == "join" and len(args) == 1 and not is_deferred(args[0]):
            args = [output.as_list(tx, args[0])]  # a generator can only be read once
        result = _trace_method(tx, self.obj, self.name, args, kwargs)
        if result is not None:
            return result
        if is_deferred(self.obj):
            self.obj.refuse()
        name = compat.ConstantVariable.create(self.name)
        method = compat.Variable.build(tx, getattr).call_function(tx, [self.obj, name], {})
        return checked_text(tx, method.call_function(tx, args, kwargs))

    def reconstruct(self, codegen: Any) -> None:
        codegen(self.obj)
        codegen.extend_output(codegen.create_load_attrs(self.name))


class _Passed(compat.Variable):  # type: ignore[misc]
    """A function such as `str` that is handed to `map` or a hook, which would call it unseen."""

    def __init__(self, function: Any) -> None:
        super().__init__()
        self.function = function

    def python_type(self) -> Any:
        return self.function.python_type()

    def call_function(self, tx: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        tx.call_function(self.function, list(args), kwargs)
        return tx.pop()

    def reconstruct(self, codegen: Any) -> None:
        codegen(self.function)


def checked_text(tx: Any, result: Any) -> Any:
    """Dynamo's own deferred text is formatted after the graph, when a value may have changed."""
    if issubclass(type(result), compat.FormatVariable):
        session_of(tx).decline(
            "this text cannot be built while the graph runs", "Format the value's parts instead."
        )
    return result


def is_text(variable: Any) -> bool:
    promise = promise_of(variable)
    return promise.kind is str if promise else type(structure.known_object(variable)) is str


def load_method(owner: Any, name: str) -> Method | None:
    """Our variable for `owner.name`, if we may want to trace calls to it."""
    if promise := promise_of(owner):
        wanted = callable(getattr(promise.kind, name, None)) and name != "__class__"
    elif name in _TENSOR_METHODS or name in _TENSOR_TEXT_METHODS:
        wanted = _is_plain_tensor(owner)
    else:
        value = structure.known_object(owner)
        wanted = (
            ((type(value) is str or value is str) and name in _TEXT_METHODS)
            or (name in output.STREAM_METHODS and output.is_stream(value))
            or loggers.is_logging_method(value, name)
        )
    return Method(owner, name) if wanted else None


def _is_plain_tensor(variable: Any) -> bool:
    return (
        variable.is_tensor() or isinstance(variable, compat.ArrayVariable)
    ) and structure.tensor_type(variable) in (torch.Tensor, torch.nn.Parameter, numpy.ndarray)


def _trace_method(tx: Any, owner: Any, name: str, args: list[Any], kwargs: Any) -> Any:
    if is_text(owner) and name in _TEXT_METHODS:
        return defer_text(tx, getattr(str, name), [owner, *args], kwargs)
    if is_deferred(owner):
        # The methods of a list change it, which a recipe cannot express.
        kind = owner.python_type()
        return (
            None if kind is list else defer_value(tx, getattr(kind, name), [owner, *args], kwargs)
        )
    if name in _TENSOR_TEXT_METHODS and _is_plain_tensor(owner):
        return defer_text(tx, getattr(structure.tensor_type(owner), name), [owner, *args], kwargs)
    if name in _TENSOR_METHODS:
        return None if args or kwargs else defer_value(tx, _TENSOR_METHODS[name], [owner], bet=True)
    value = structure.known_object(owner)
    if loggers.is_logging_method(value, name):
        return loggers.trace_method(tx, owner, name, args, kwargs)
    if output.is_stream(value):
        return output.trace_stream_method(tx, owner, name, args, kwargs)
    return None


def trace_call(tx: Any, callee: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """The result of a call that we trace ourselves, or None."""
    function = structure.known_object(callee)
    if handler := _handler_of(function):
        if loggers.is_ignored(function):
            return output.none()
        callee.realize()  # guards which function this is
        return handler(tx, args, kwargs)
    if breakpoints.is_breakpoint(function):
        return breakpoints.trace_breakpoint(tx, callee, args, kwargs)
    if method := _bound_earlier(tx, callee):
        return method.call_function(tx, args, kwargs)
    if isinstance(callee, compat.PartialVariable):
        return trace_call(tx, callee.func, [*callee.args, *args], {**callee.keywords, **kwargs})
    if _is_tensor_method(callee) and args and structure.known_object(args[0]) is print:
        return callee.call_function(tx, [_Passed(args[0]), *args[1:]], kwargs)
    if session_of(tx).has_deferred and isinstance(callee, compat.TorchFunctionVariable):
        retract_bets_in(tx, (args, kwargs))
    return None


def _is_tensor_method(callee: Any) -> bool:
    return issubclass(type(vars(callee.unwrap()).get("obj")), compat.TensorVariable)


def after_call(tx: Any, callee: Any, result: Any) -> None:
    """Finish a call that Dynamo has traced."""
    checked_text(tx, result)
    if isinstance(callee, compat.SubgraphOperatorVariable):
        flush_after_control_flow(tx, result)
    function = vars(vars(callee.unwrap()).get("obj", callee.unwrap())).get("fn_cls")
    if isinstance(function, type) and issubclass(function, torch.autograd.Function):
        items = result.items if isinstance(result, compat.SequenceVariable) else [result]
        tensors = [structure.fake_value(each) for each in items if each.is_tensor()]
        history.name_outputs(function, tensors)


def _handler_of(function: Any) -> Callable[..., Any] | None:
    return _HANDLERS_BY_ID.get(id(function))


def _bound_earlier(tx: Any, callee: Any) -> Method | None:
    """A method that was bound outside the compiled code, as by `say = logger.info`."""
    method = structure.known_object(callee)
    if callee.source is None or type(method) not in (types.MethodType, types.BuiltinMethodType):
        return None
    owner, name = method.__self__, getattr(method, "__name__", "")
    if name in _TENSOR_METHODS or name in _TENSOR_TEXT_METHODS:
        return None
    source = compat.AttrSource(callee.source, "__self__")
    found = load_method(compat.Variable.build(tx, owner, source), name)
    if found is None or getattr(owner, name) != method:
        return None
    name_source = compat.AttrSource(callee.source, "__name__")
    compat.Variable.build(tx, name, name_source).realize()  # guards which method this is
    return found


def _trace_text(function: Any, tx: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    return defer_text(tx, function, args, kwargs)


def _trace_on_deferred(function: Any, tx: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """A pure function on numbers or text, when one of them is deferred."""
    if function in _READS_A_TENSOR and len(args) == 1 and _is_plain_tensor(args[0]):
        return defer_value(tx, function, args, kwargs, bet=True)
    if not session_of(tx).has_deferred:
        return None
    if function in (min, max, sum) and args and isinstance(args[0], compat.SequenceVariable):
        operands = args[0].items
    else:
        operands = args
    if any(map(is_deferred, operands)) and all(map(is_plain_operand, operands)):
        return defer_value(tx, function, args, kwargs)
    return None


def is_plain_operand(variable: Any) -> bool:
    """Whether computing with this value at run time, and not in the graph, changes nothing."""
    return (
        promise_of(variable) is not None
        or type(structure.known_object(variable)) in (bool, int, float, str, type(None))
        or isinstance(variable, compat.SymbolVariable | compat.SliceVariable)
    )


def _trace_getattr(tx: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    if len(args) != 2 or kwargs or not is_text(args[1]) or is_deferred(args[1]):
        return None
    return load_method(args[0], args[1].as_python_constant())


def _trace_map(tx: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    if not args or not _handler_of(structure.known_object(args[0])):
        return None
    passed = [_Passed(args[0]), *args[1:]]
    return compat.Variable.build(tx, map).call_function(tx, passed, kwargs)


_MAKES_TEXT: tuple[Any, ...] = (
    *(str, repr, ascii, format, pprint.pformat, json.dumps),
    *(textwrap.indent, textwrap.dedent, textwrap.fill, textwrap.shorten),
    *(numpy.array2string, numpy.array_str, numpy.array_repr),
)
_PURE: tuple[Any, ...] = (
    *(bool, int, float, round, abs, len, min, max, sum, any, all, sorted, pow, hex, bin),
    *(each for each in vars(math).values() if isinstance(each, types.BuiltinFunctionType)),
)
_HANDLERS: dict[Any, Callable[..., Any]] = {
    **{each: functools.partial(_trace_text, each) for each in _MAKES_TEXT},
    **{each: functools.partial(_trace_on_deferred, each) for each in _PURE},
    getattr: _trace_getattr,
    map: _trace_map,
    **output.HANDLERS,
    **loggers.HANDLERS,
}
# A callee need not be hashable.
_HANDLERS_BY_ID = {id(function): handler for function, handler in _HANDLERS.items()}
