"""What the elementary Relax operators mean, in NumPy.

TVM defines an operator only by its kernel. These definitions tell an importer that chose the wrong
operator from a kernel that gets the right one wrong. They settle a stage, and never a verdict.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tvm

from tensortap._compilers.tvm.bindings import Bindings, Statement, operator_name
from tensortap._compilers.tvm.plan import Origins
from tensortap._compilers.tvm.support import identity
from tensortap._compilers.tvm.trace import Trace
from tensortap._core import arrays
from tensortap._core.arrays import Array
from tensortap._core.records import Value

_AS_IN_NUMPY = (
    *("abs", "ceil", "cos", "cosh", "exp", "floor", "log", "negative", "round", "sign", "sin"),
    *("sinh", "sqrt", "square", "tan", "tanh", "trunc", "isnan", "isinf", "isfinite", "add"),
    *("subtract", "multiply", "power", "maximum", "minimum", "floor_divide", "equal", "not_equal"),
    *("less", "less_equal", "greater", "greater_equal", "logical_and", "logical_or", "logical_xor"),
    *("logical_not", "bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not", "left_shift"),
    *("right_shift", "where", "clip", "matmul"),
)
_erf = np.vectorize(math.erf, otypes=[float])
_ELEMENTARY: dict[str, Callable[..., Array]] = {
    **{name: getattr(np, name) for name in _AS_IN_NUMPY},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("cos", "sin", "tan", "tan2")},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("cosh", "sinh", "tanh")},
    "astype": lambda x: x,
    "divide": lambda x, y: x / y if arrays.is_inexact(x) else (x - np.fmod(x, y)) // y,
    "erf": _erf,
    "floor_mod": np.mod,
    "log_add_exp": np.logaddexp,
    "mod": np.fmod,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "nn.gelu": lambda x: x * (1 + _erf(x / math.sqrt(2))) / 2,
    "nn.gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "nn.relu": lambda x: np.maximum(x, 0),
    "nn.silu": lambda x: x / (1 + np.exp(-x)),
}


def _reduction(function: Callable[..., Array]) -> Callable[..., Array]:
    def reduce(attrs: Any, x: Array) -> Array:
        axis = attrs.axis if attrs.axis is None or isinstance(attrs.axis, int) else (*attrs.axis,)
        return function(x, axis=axis, keepdims=bool(attrs.keepdims))

    return reduce


def _log_softmax(attrs: Any, x: Array) -> Array:
    shifted: Array = x - x.max(attrs.axis, keepdims=True)
    total: Array = np.log(np.exp(shifted).sum(attrs.axis, keepdims=True))
    return shifted - total


def _scan(function: Callable[..., Array]) -> Callable[..., Array]:
    def scan(attrs: Any, x: Array) -> Array:
        if attrs.exclusive:
            raise NotImplementedError("no definition of an exclusive scan")
        return function(x, axis=attrs.axis)

    return scan


def _max_pool(attrs: Any, x: Array) -> Array:
    if attrs.ceil_mode or not attrs.layout.startswith("NC"):
        raise NotImplementedError("no definition of this kind of pooling")
    rank = len(attrs.pool_size)
    settings = (attrs.pool_size, attrs.dilation, attrs.strides, attrs.padding)
    sizes, dilations, strides, pads = ([int(n) for n in numbers] for numbers in settings)
    lowest = -np.inf if arrays.is_inexact(x) else np.iinfo(x.dtype).min
    widths = [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:], strict=True)]
    spans = [(size - 1) * dilation + 1 for size, dilation in zip(sizes, dilations, strict=True)]
    padded = np.pad(x, widths, constant_values=lowest)
    windows = np.lib.stride_tricks.sliding_window_view(padded, [1, 1, *spans])
    steps = tuple(slice(None, None, step) for step in (1, 1, *strides, 1, 1, *dilations))
    largest: Array = windows[steps].max(axis=tuple(range(x.ndim, windows.ndim)))
    return largest


_REDUCING = ("sum", "prod", "mean", "std", "max", "min", "argmax", "argmin")
_WITH_ATTRIBUTES: dict[str, Callable[..., Array]] = {
    **{name: _reduction(getattr(np, name)) for name in _REDUCING},
    **{name: _scan(getattr(np, name)) for name in ("cumsum", "cumprod")},
    **{f"nn.max_pool{rank}d": _max_pool for rank in (1, 2, 3)},
    "variance": _reduction(np.var),
    "nn.log_softmax": _log_softmax,
    "nn.softmax": lambda attrs, x: np.exp(_log_softmax(attrs, x)),
    "nn.leakyrelu": lambda attrs, x: np.where(x > 0, x, x * attrs.alpha),
}


def origins(trace: Trace) -> Origins:
    """A module's own bindings as its source, each with its meaning as the reference."""
    return Bindings(trace, _evaluate).origins


def _evaluate(statement: Statement, inputs: Sequence[Value], precise: bool) -> list[Value]:
    call, name = statement.value, operator_name(statement.value)
    if name not in _ELEMENTARY and name not in _WITH_ATTRIBUTES:
        raise NotImplementedError(f"no definition of {name}")
    given = dict(zip(statement.inputs, inputs, strict=True))
    operands = {identity(operand.expr): given[operand.names[0]] for operand in statement.operands}
    args = [x.value if tvm.ir.is_prim_expr(x) else operands[identity(x)] for x in call.args]
    if name in _ELEMENTARY:
        result = _ELEMENTARY[name](*args)
    else:
        result = _WITH_ATTRIBUTES[name](call.attrs, *args)
    dtype = np.dtype(str(statement.var.ty.dtype))
    return [np.asarray(result, np.float64 if precise and arrays.float_info(dtype) else dtype)]
