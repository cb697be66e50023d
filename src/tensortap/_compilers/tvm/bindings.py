"""The bindings of a Relax module as operations, each with what is needed to rebuild it alone."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import relax

from tensortap._compilers.tvm import tensors
from tensortap._compilers.tvm.plan import Origins
from tensortap._compilers.tvm.support import identity
from tensortap._compilers.tvm.trace import Bound, Frame, Ref, Trace, flat, leaf_types
from tensortap._core import lines
from tensortap._core.graph import Operation, Source, UnusedNames
from tensortap._core.records import Line, Value

_SUMMING: dict[Any, tuple[str, ...]] = {
    "product": ("matmul", "einsum", "conv", "call_tir"),
    "axis": ("softmax", "_norm", "cumsum", "cumprod", "attention"),
    "reduction": ("sum", "mean", "prod", "variance", "std", "avg_pool", "loss", "scatter"),
}


@dataclass(frozen=True, eq=False)
class Operand:
    """A variable or constant that a binding reads, and the names of the values in it."""

    expr: Any
    names: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Statement:
    """A binding that computes. Its `operands` start with those that define its symbolic sizes."""

    var: Any
    value: Any
    operands: tuple[Operand, ...]
    outputs: tuple[str, ...]

    @functools.cached_property
    def inputs(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for operand in self.operands for name in operand.names))


Evaluator = Callable[[Statement, Sequence[Value], bool], Sequence[Value]]


class Bindings:
    """The bindings of a trace as operations, named after their variables, as in `helper.lv`."""

    def __init__(self, trace: Trace, evaluate: Evaluator) -> None:
        self.module = trace.module
        self.constants: dict[str, Value] = {}
        # An operation that is not in here gives another name to a value.
        self.statements: dict[Operation, Statement] = {}
        self._evaluate = evaluate
        self._namer = UnusedNames(())
        self._names: dict[str, str] = {}
        self._refs: dict[str, Ref] = {}
        self._definers: dict[Frame, dict[int, Any]] = {}
        for param in trace.top.function.params:
            self._name(param.name, trace.top.ref(param))
        self.inputs = tuple(self._refs)
        operations = [op for bound in trace.bindings if (op := self._operation(bound))]
        outputs = [self._name_of(ref, trace.top) for ref in flat(trace.result)]
        self.origins = Origins(Source(operations), self._refs, outputs, self.constants)

    def _name(self, stem: str, ref: Ref) -> tuple[str, ...]:
        names = tuple(map(self._namer.unused, leaf_names(stem, ref)))
        for name, leaf in zip(names, flat(ref), strict=True):
            self._refs[name] = leaf
            self._names.setdefault(leaf, name)
        return names

    def _operation(self, bound: Bound) -> Operation | None:
        var, frame = bound.var, bound.frame
        stem = f"{frame.name}.{var.name}" if frame.callers else var.name
        place: dict[str, Any] = {
            "lines": _lines(bound),
            "module": frame.name if frame.callers else None,
        }
        if bound.is_cast:
            self._note_definitions(frame, var)
        if bound.computes:
            operands = self._operands(bound)
            statement = Statement(var, bound.value, operands, self._name(stem, bound.ref))
            op = self._computing(statement, place)
            self.statements[op] = statement
            return op
        if not isinstance(bound.ref, str) or not isinstance(var.ty, relax.TensorType):
            return None
        old = self._name_of(bound.ref, frame)
        if old is None:  # an item of something opaque
            return None
        (name,) = self._name(stem, bound.ref)
        return Operation(
            "bind", (old,), (name,), lambda x, _: x, lambda: f"{name} = {old}", **place
        )

    def _computing(self, statement: Statement, place: dict[str, Any]) -> Operation:
        kinds = leaf_types(statement.var.ty)
        return Operation(
            _kind(statement.value),
            statement.inputs,
            statement.outputs,
            functools.partial(self._evaluate, statement),
            functools.partial(_code, statement),
            internal=not all(isinstance(kind, relax.TensorType) for kind in kinds),
            sums=_sums(statement.value),
            nature=_nature(statement.value),
            **place,
        )

    def _operands(self, bound: Bound) -> tuple[Operand, ...]:
        read = {identity(expr): expr for expr in _arguments(bound.value) if _is_operand(expr)}
        self._note_definitions(bound.frame, None)
        definers = self._definers[bound.frame]
        needed: set[int] = set()
        symbols = _symbols_in(bound.value) if definers else []
        for expr in [bound.var, *read.values()] if definers else ():
            symbols.extend(relax.analysis.tir_vars_in_type(expr.ty))
        while symbols:
            definer = definers.get(identity(symbols.pop()))
            if definer is not None and identity(definer) not in needed:
                needed.add(identity(definer))
                symbols.extend(relax.analysis.tir_vars_in_type(definer.ty))
        in_order = {identity(d): d for d in definers.values() if identity(d) in needed}
        return tuple(self._operand(expr, bound.frame) for expr in (in_order | read).values())

    def _note_definitions(self, frame: Frame, cast: Any) -> None:
        """Remember which variable each symbolic size is first read from."""
        variables = [] if frame in self._definers else list(frame.function.params)
        definers = self._definers.setdefault(frame, {})
        for var in variables if cast is None else [*variables, cast]:
            own = [var] if tvm.ir.is_prim_var(var) else []
            for symbol in [*own, *relax.analysis.definable_tir_vars_in_type(var.ty)]:
                definers.setdefault(identity(symbol), var)

    def _operand(self, expr: Any, frame: Frame) -> Operand:
        # A value without a name leaves its readers unchecked.
        return Operand(expr, tuple(self._name_of(x, frame) or x for x in flat(frame.ref(expr))))

    def _name_of(self, ref: str, frame: Frame) -> str | None:
        if ref in frame.constants and ref not in self._names:
            self.constants[self._name("constant", ref)[0]] = tensors.lent(
                frame.constants[ref].value
            )
        return self._names.get(ref)


def leaf_names(stem: str, ref: Ref) -> Iterator[str]:
    if isinstance(ref, str):
        yield stem
    else:
        for index, item in enumerate(ref):
            yield from leaf_names(f"{stem}[{index}]", item)


def _arguments(value: Any) -> Iterator[Any]:
    """What a call is given, with tuples taken apart."""
    if isinstance(value, relax.Call | relax.Tuple):
        for item in value.args if isinstance(value, relax.Call) else value.fields:
            yield from _arguments(item) if isinstance(item, relax.Tuple) else [item]
    else:
        yield value


def _is_operand(expr: Any) -> bool:
    return isinstance(expr, relax.Var | tvm.ir.GenericConst) and not tvm.ir.is_prim_expr(expr)


def _symbols_in(value: Any) -> list[Any]:
    parts = (x.values if isinstance(x, relax.ShapeExpr) else [x] for x in _arguments(value))
    numbers = (x for part in parts for x in part if tvm.ir.is_prim_expr(x))
    return [symbol for number in numbers for symbol in tvm.tirx.analysis.undefined_vars(number)]


def operator_name(value: Any) -> str:
    """As in `nn.relu`. Empty for anything but a call of an operator."""
    is_operator = isinstance(value, relax.Call) and isinstance(value.op, tvm.ir.Op)
    return str(value.op.name).removeprefix("relax.") if is_operator else ""


def _kind(value: Any) -> str:
    if not isinstance(value, relax.Call):
        return type(value).__name__
    name = operator_name(value)
    callee = value.args[0] if name.startswith("call_") else value.op
    return name.rpartition(".")[2] if isinstance(callee, tvm.ir.Op) else _spelled(callee)


def _sums(value: Any) -> Any:
    name = operator_name(value)
    return next((how for how, words in _SUMMING.items() if any(w in name for w in words)), None)


def _nature(value: Any) -> Any:
    if not isinstance(value, relax.Call | relax.ShapeExpr) and not tvm.ir.is_prim_expr(value):
        return "opaque"
    if relax.analysis.contains_impure_call(value):
        return "opaque"
    return "quantizes" if operator_name(value) == "quantize" else None


def _lines(bound: Bound) -> tuple[Line, ...]:
    """TVMScript leaves spans. A module from anywhere else has none."""
    spans = [bound.value.span or bound.var.span, *(v.span for v in reversed(bound.frame.callers))]
    found = (Line(str(s.source_name.name), int(s.line)) for s in spans if s and s.source_name)
    return lines.from_stack(found)


def _code(statement: Statement) -> str:
    names = {identity(operand.expr): operand.names for operand in statement.operands}

    def spell(expr: Any) -> str:
        if isinstance(expr, relax.Tuple):
            return f"({', '.join(map(spell, expr.fields))})"
        return ", ".join(names[identity(expr)]) if identity(expr) in names else _spelled(expr)

    value = statement.value
    expression = _spelled(value)
    if isinstance(value, relax.Call):
        callee = f"R.{name}" if (name := operator_name(value)) else _spelled(value.op)
        expression = f"{callee}({', '.join(map(spell, value.args))})"
    return f"{', '.join(statement.outputs) or '_'} = {expression}"


def _spelled(expr: Any) -> str:
    if isinstance(expr, relax.GlobalVar):
        return str(expr.name_hint)
    if isinstance(expr, relax.ExternFunc):
        return str(expr.global_symbol)
    if isinstance(expr, relax.Call | relax.Function | relax.If):
        return "..."
    return str(expr).strip().splitlines()[-1]
