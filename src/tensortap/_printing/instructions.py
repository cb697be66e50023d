"""Trace the bytecode instructions that build text: f-strings, `%`, `+` and their like.

Each handler returns True if it has traced the instruction, and False to leave it to Dynamo.
"""

import dis
import functools
import operator
from collections.abc import Callable
from typing import Any

from tensortap._printing.calls import is_plain_operand, is_text
from tensortap._printing.deferred import is_deferred
from tensortap._printing.formatting import defer_text, defer_value

_CONVERSIONS = (None, str, repr, ascii)
_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "**": operator.pow,
    "&": operator.and_,
    "|": operator.or_,
    "[]": operator.getitem,
}
_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "<": operator.lt,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
    ">": operator.gt,
    ">=": operator.ge,
}


def _replace_operands(tx: Any, count: int, defer: Callable[..., Any], function: Any) -> bool:
    result = defer(tx, function, tx.stack[-count:])
    if result is not None:
        tx.popn(count)
        tx.push(result)
    return result is not None


def _convert_and_format(conversion: Any, value: Any, spec: str = "") -> str:
    return format(conversion(value) if conversion else value, spec)


def _concatenate(*parts: str) -> str:
    return "".join(parts)


def _format_value(tx: Any, inst: Any) -> bool:
    function = functools.partial(_convert_and_format, _CONVERSIONS[inst.arg & 3])
    return _replace_operands(tx, 2 if inst.arg & 4 else 1, defer_text, function)


def _binary(tx: Any, function: Any) -> bool:
    left, right = tx.stack[-2:]
    if is_text(left) and (
        function is operator.mod or (function is operator.add and is_text(right))
    ):
        return _replace_operands(tx, 2, defer_text, function)
    return _on_deferred(tx, 2, function)


def _binary_op(tx: Any, inst: Any) -> bool:
    symbol = dis._nb_ops[inst.arg][1]  # type: ignore[attr-defined]
    left = tx.stack[-2]
    if symbol.endswith("=") and is_deferred(left) and left.python_type() is list:
        return False  # changes the list
    return _binary(tx, _OPERATORS.get(symbol.removesuffix("=")))


def _on_deferred(tx: Any, count: int, function: Any) -> bool:
    operands = tx.stack[-count:]
    if function and any(map(is_deferred, operands)) and all(map(is_plain_operand, operands)):
        return _replace_operands(tx, count, defer_value, function)
    return False


FORMATTERS: dict[str, Callable[[Any, Any], bool]] = {
    "FORMAT_VALUE": _format_value,
    # Python 3.13 splits FORMAT_VALUE in three.
    "CONVERT_VALUE": lambda tx, inst: _replace_operands(tx, 1, defer_text, _CONVERSIONS[inst.arg]),
    "FORMAT_SIMPLE": lambda tx, inst: _replace_operands(tx, 1, defer_text, format),
    "FORMAT_WITH_SPEC": lambda tx, inst: _replace_operands(tx, 2, defer_text, format),
    "BUILD_STRING": lambda tx, inst: _replace_operands(tx, inst.arg, defer_text, _concatenate),
}
OPERATIONS: dict[str, Callable[[Any, Any], bool]] = {
    "BINARY_OP": _binary_op,
    "BINARY_SUBSCR": lambda tx, inst: _on_deferred(tx, 2, operator.getitem),
    "COMPARE_OP": lambda tx, inst: _on_deferred(tx, 2, _COMPARISONS.get(inst.argval)),
    "UNARY_NEGATIVE": lambda tx, inst: _on_deferred(tx, 1, operator.neg),
    "UNARY_NOT": lambda tx, inst: _on_deferred(tx, 1, operator.not_),
}
