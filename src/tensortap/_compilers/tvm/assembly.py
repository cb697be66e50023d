"""Building a module of its own out of some of a module's bindings."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax

from tensortap._compilers.tvm import support
from tensortap._compilers.tvm.bindings import Operand, Statement, operator_name
from tensortap._compilers.tvm.support import identity
from tensortap._compilers.tvm.trace import leaf_types, static_sizes
from tensortap._core import arrays
from tensortap._core.errors import Error
from tensortap._core.records import Value

_NARROW_FLOAT = re.compile(r"\b(?:b?float16|float32)\b")


def assemble(
    module: Any,
    statements: Sequence[Statement],
    outputs: Sequence[str],
    constants: Mapping[str, Value],
    precise: bool = False,
) -> tuple[Any, dict[str, Any]]:
    """A module whose `main` returns `outputs`, and the names and types of what it takes.

    It holds the `constants` that it reads. With `precise` it computes in float64.
    """
    made = {name for statement in statements for name in statement.outputs}
    params: dict[str, Any] = {}
    for operand in (operand for statement in statements for operand in statement.operands):
        for name, kind in zip(operand.names, leaf_types(operand.expr.ty), strict=True):
            if name not in made and name not in constants and name not in params:
                is_size = tvm.ir.is_prim_var(operand.expr)  # types refer to that very variable
                fresh = relax.Var(f"x{len(params)}", _loosened(_retyped(kind, precise)))
                params[name] = operand.expr if is_size else fresh
    with support.building:
        assembler = _Assembler(module, params, constants, precise)
        builder = assembler.builder
        with builder.function("main", list(params.values())):
            with builder.dataflow():
                for statement in statements:
                    assembler.add(statement)
                result = builder.emit_output([assembler.values[name] for name in outputs])
            builder.emit_func_output(result)
    return builder.get(), {name: param.ty for name, param in params.items()}


class _Assembler:
    def __init__(
        self, module: Any, params: Mapping[str, Any], constants: Mapping[str, Value], precise: bool
    ) -> None:
        self.builder = relax.BlockBuilder()
        self.values = dict(params)
        self._module = module
        self._constants = constants
        self._precise = precise

    def add(self, statement: Statement) -> None:
        operands = {
            identity(operand.expr): self._operand(operand) for operand in statement.operands
        }
        var = self.builder.emit(self._rebuilt(statement.value, operands))
        self.values.update(zip(statement.outputs, self._items(var), strict=True))

    def _operand(self, operand: Operand) -> Any:
        names = iter(operand.names)

        def of_type(kind: Any) -> Any:
            if isinstance(kind, relax.TupleType):
                return relax.Tuple([of_type(item) for item in kind.fields])
            return self._cast(next(names), _retyped(kind, self._precise))

        return of_type(operand.expr.ty)

    def _cast(self, name: str, kind: Any) -> Any:
        if name not in self.values:
            array = self._constants[name]
            array = arrays.widen(array) if self._precise else array
            self.values[name] = relax.const(tvm.runtime.tensor(np.asarray(array)))
        if not tvm_ffi.structural_equal(self.values[name].ty, kind):
            self.values[name] = self.builder.match_cast(self.values[name], kind)
        return self.values[name]

    def _rebuilt(self, expr: Any, operands: Mapping[int, Any]) -> Any:
        if isinstance(expr, relax.Tuple):
            return relax.Tuple([self._rebuilt(item, operands) for item in expr.fields])
        if isinstance(expr, relax.GlobalVar):
            function = self._module[expr.name_hint].without_attr("global_symbol")
            return self.builder.add_func(function, "kernel")
        if not isinstance(expr, relax.Call):
            return operands.get(identity(expr), expr)
        if self._precise and operator_name(expr).startswith("call_"):
            raise Error("a function that is written for one dtype has no float64 form")
        args = [self._rebuilt(arg, operands) for arg in expr.args]
        attrs = expr.attrs
        dtypes = (str(getattr(attrs, field, "")) for field in ("dtype", "out_dtype"))
        if self._precise and any(map(_NARROW_FLOAT.fullmatch, dtypes)):
            attrs = tvm.ir.load_json(_NARROW_FLOAT.sub("float64", tvm.ir.save_json(attrs)))
        return relax.Call(expr.op, args, attrs, expr.ty_args)

    def _items(self, var: Any) -> Iterator[Any]:
        if isinstance(var.ty, relax.TupleType):
            for index in range(len(var.ty.fields)):
                yield from self._items(self.builder.emit(relax.TupleGetItem(var, index)))
        else:
            yield var


def _retyped(kind: Any, precise: bool) -> Any:
    if precise and isinstance(kind, relax.TensorType) and _NARROW_FLOAT.fullmatch(str(kind.dtype)):
        ndim = kind.ndim if kind.shape is None else -1
        return relax.TensorType(kind.shape, "float64", kind.vdevice, ndim)
    return kind


def _loosened(kind: Any) -> Any:
    """A type without symbolic sizes, which need defining in the right order."""
    if isinstance(kind, relax.ShapeType):
        return relax.ShapeType(ndim=kind.ndim)
    if isinstance(kind, relax.TensorType) and None in (static_sizes(kind) or ()):
        return relax.TensorType(None, kind.dtype, kind.vdevice, kind.ndim)
    return kind
