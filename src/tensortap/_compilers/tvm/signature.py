"""The function of a Relax module that is run, and binding a call to its parameters."""

from __future__ import annotations

from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax

from tensortap._compilers.tvm.trace import static_sizes
from tensortap._core import arrays, inputs
from tensortap._core.errors import Error
from tensortap._core.records import Value
from tensortap._core.subject import Call
from tensortap._core.text import counted, listing


def entry_of(module: Any) -> str:
    """`main`, or else the only exposed function."""
    functions = {
        str(var.name_hint): function
        for var, function in module.functions_items()
        if isinstance(function, relax.Function)
    }
    exposed = [name for name, function in functions.items() if "global_symbol" in function.attrs]
    if "main" in functions or len(exposed) == 1:
        return "main" if "main" in functions else exposed[0]
    has = f"It exposes: {listing(exposed)}." if exposed else "It exposes no Relax function."
    raise Error(
        f"The module has no function named main. {has} Rename the function to run to `main`."
    )


def bind(function: Any, call: Call) -> list[Value]:
    """The arguments in order. Weights that the function keeps in `params` may be left out."""
    names = [str(param.name) for param in function.params]
    weights = list(function.attrs.get("params", ()))
    given = dict(enumerate(weights, len(names) - len(weights)))
    given |= inputs.bind(call, names, optional=given)
    return [_conform(names[i], given[i], param.ty) for i, param in enumerate(function.params)]


def _conform(name: str, value: Any, kind: Any) -> Value:
    is_sequence = isinstance(value, list | tuple | tvm_ffi.Array)
    if isinstance(kind, relax.TupleType):
        if not is_sequence or len(value) != len(kind.fields):
            raise Error(
                f"The input {name!r} must be a tuple of {counted(len(kind.fields), 'item')}."
            )
        return [_conform(f"{name}[{i}]", value[i], item) for i, item in enumerate(kind.fields)]
    if isinstance(kind, relax.ShapeType):
        if not (is_sequence and all(isinstance(size, int | np.integer) for size in value)):
            raise Error(f"The input {name!r} is a shape. Give a tuple of integers.")
        return tvm_ffi.Shape([int(size) for size in value])
    if isinstance(value, tvm.runtime.Tensor):
        value = value.numpy()
    if not isinstance(kind, relax.TensorType):
        return value
    dtype = arrays.to_numpy(value).dtype if kind.dtype is None else np.dtype(str(kind.dtype))
    sizes = static_sizes(kind)
    return inputs.InputSpec(name, dtype, None if sizes is None else (*sizes,)).conform(value).copy()
