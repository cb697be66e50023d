"""Following the values of a module through the passes, whatever they are renamed to.

A trace lists the bindings that one run passes through, with calls between Relax functions inlined.
Each value has a reference, which stays the same from one pass to the next.
"""

from __future__ import annotations

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import tvm
import tvm_ffi
from tvm import relax

from tensortap._compilers.tvm.support import identity
from tensortap._core.errors import Error

Ref: TypeAlias = "str | tuple[Ref, ...]"
# The way that each If went, in the order in which they ran.
Path: TypeAlias = tuple[bool, ...]

# Any pass may give these to the new values that it makes.
_GENERATED_NAME = re.compile(r"[lg]v[\d_]*")
_RESTORING_LAYOUT = ("relax.permute_dims", "relax.layout_transform")


@dataclass(eq=False)
class Frame:
    """One call of a Relax function."""

    name: str
    function: Any
    constants: dict[str, Any]  # all that the trace has met, by reference
    callers: tuple[Any, ...] = ()  # the variables that the calls on the way here are bound to
    refs: dict[int, Ref] = field(default_factory=dict)

    def ref(self, expr: Any) -> Ref:
        """What an expression that computes nothing stands for."""
        if isinstance(expr, relax.Var):
            return self.refs.get(identity(expr), "symbol")
        if isinstance(expr, relax.Tuple):
            return tuple(self.ref(item) for item in expr.fields)
        if isinstance(expr, relax.TupleGetItem):
            return item_of(self.ref(expr.tuple_value), expr.index)
        if isinstance(expr, tvm.ir.GenericConst):
            ref = f"constant {identity(expr)}"
            self.constants[ref] = expr
            return ref
        if isinstance(expr, relax.GlobalVar):
            return f"function {expr.name_hint}"
        return f"literal {tvm_ffi.structural_hash(expr, map_free_vars=True)}"


@dataclass(frozen=True, eq=False)
class Bound:
    """One execution of a binding. Unless it `computes`, it names a value that already exists."""

    var: Any
    value: Any
    frame: Frame
    ref: Ref
    computes: bool
    is_cast: bool = False


class Trace:
    """The bindings that one path through a Relax function passes, with its calls opened up."""

    def __init__(self, module: Any, entry: str, path: Path, earlier: Trace | None = None) -> None:
        self.module = module
        self.bindings: list[Bound] = []
        self.top = Frame(entry, module[entry], {})
        self._choices = iter(path)
        self._numbers: Iterator[int] = earlier._numbers if earlier else itertools.count()
        # Values that a pass found to be the same as another, and the other.
        self._merged: dict[str, str] = earlier._merged if earlier else {}
        self._earlier = _Lookup(earlier.bindings if earlier else ())
        # Values that the last pass left under their old names, but with their axes in a new order.
        self._reordered: set[str] = set()
        for position, param in enumerate(self.top.function.params):
            names = (f"input {position}.{leaf}" for leaf in itertools.count())
            self.top.refs[identity(param)] = _structured(param.ty, names)
        try:
            self.result = self._sequence(self.top.function.body, self.top)
        except RecursionError as error:
            raise Error("The module's functions call each other too deeply to follow.") from error
        del self._earlier

    def current(self, ref: str) -> str:
        """The reference that a value of an earlier trace has by now."""
        while ref in self._merged:
            ref = self._merged[ref]
        return ref

    def _sequence(self, sequence: Any, frame: Frame) -> Ref:
        for block in sequence.blocks:
            for binding in block.bindings:
                var, value = binding.var, binding.value
                ref = self._existing(var, value, frame)
                computes = ref is None
                if ref is None:
                    ref = self._computed(var, value, frame)
                elif old := self._earlier.same_variable(var, frame):
                    self._merge(old, ref)
                frame.refs[identity(var)] = ref
                is_cast = isinstance(binding, relax.MatchCast)
                self.bindings.append(Bound(var, value, frame, ref, computes, is_cast))
        return frame.ref(sequence.body)

    def _existing(self, var: Any, value: Any, frame: Frame) -> Ref | None:
        """The reference of a value that this binding does not compute itself."""
        if isinstance(value, relax.If):
            choice = next(self._choices, None)
            branch = value.true_branch if choice else value.false_branch
            return None if choice is None else self._sequence(branch, frame)
        if isinstance(value, relax.Function | relax.ShapeExpr) or tvm.ir.is_prim_expr(value):
            return frame.refs.get(identity(value))
        if not isinstance(value, relax.Call):
            return frame.ref(value)
        callee = self.module[value.op.name_hint] if isinstance(value.op, relax.GlobalVar) else None
        if not isinstance(callee, relax.Function):
            return None
        inner = Frame(value.op.name_hint, callee, frame.constants, (*frame.callers, var))
        for param, arg in zip(callee.params, value.args, strict=True):
            inner.refs[identity(param)] = frame.ref(arg)
        return self._sequence(callee.body, inner)

    def _computed(self, var: Any, value: Any, frame: Frame) -> Ref:
        if not (isinstance(value, relax.Call) and self._is_reordered(var, value, frame)):
            return self._earlier.claim(var, value, frame) or self._fresh(var.ty)
        ref = self._fresh(var.ty)
        self._reordered.update(flat(ref))
        return ref

    def _is_reordered(self, var: Any, call: Any, frame: Frame) -> bool:
        """A new layout starts at an operator that names it, and lasts until it is turned back."""
        if _layout(call):
            return self._earlier.layout_of(var, frame) not in (None, _layout(call))
        if not self._reordered or getattr(call.op, "name", None) in _RESTORING_LAYOUT:
            return False
        operands = flat(tuple(frame.ref(arg) for arg in call.args))
        has_order = any(getattr(kind, "ndim", 0) > 1 for kind in leaf_types(var.ty))
        return has_order and not self._reordered.isdisjoint(operands)

    def _fresh(self, kind: Any) -> Ref:
        return _structured(kind, (f"value {number}" for number in self._numbers))

    def _merge(self, old: Ref, new: Ref) -> None:
        for before, now in zip(flat(old), flat(new), strict=False):
            is_same = now not in self._reordered
            if is_same and before.startswith("value") and self.current(now) != before:
                self._merged[before] = now


def follow(modules: Sequence[Any], entry: str, path: Path) -> tuple[Trace, Trace]:
    """The traces of the first and the last of a module's successive forms."""
    first = last = Trace(modules[0], entry, path)
    for module in modules[1:]:
        last = Trace(module, entry, path, last)
    return first, last


def flat(ref: Ref) -> list[str]:
    return [ref] if isinstance(ref, str) else [leaf for item in ref for leaf in flat(item)]


def item_of(ref: Ref, index: int) -> Ref:
    return f"{ref}[{index}]" if isinstance(ref, str) else ref[index]


def leaf_types(kind: Any) -> list[Any]:
    if isinstance(kind, relax.TupleType):
        return [leaf for item in kind.fields for leaf in leaf_types(item)]
    return [kind]


def _structured(kind: Any, names: Iterator[str]) -> Ref:
    if isinstance(kind, relax.TupleType):
        return tuple(_structured(item, names) for item in kind.fields)
    return next(names)


class _Lookup:
    """Recognizes the values of the trace before a pass in the one after it.

    Names alone will not do: `FuseOps` gives old names to other values.
    """

    def __init__(self, bindings: Sequence[Bound]) -> None:
        self._by_work: defaultdict[object, list[Bound]] = defaultdict(list)
        for bound in bindings:
            if bound.computes and isinstance(bound.value, relax.Call):
                self._by_work[_work(bound.value, bound.frame)].append(bound)
        self._by_variable = {_place(bound.var, bound.frame): bound for bound in bindings}
        names = [_full_name(bound.var, bound.frame) for bound in bindings]
        uses = Counter(names)
        self._by_name = {n: bound for n, bound in zip(names, bindings, strict=True) if uses[n] == 1}
        self._claimed: set[Ref] = set()

    def same_variable(self, var: Any, frame: Frame) -> Ref | None:
        bound = self._by_variable.get(_place(var, frame))
        return bound.ref if bound else None

    def layout_of(self, var: Any, frame: Frame) -> str | None:
        bound = self._by_variable.get(_place(var, frame))
        bound = bound or self._by_name.get(_full_name(var, frame))
        return _layout(bound.value) if bound and isinstance(bound.value, relax.Call) else None

    def claim(self, var: Any, value: Any, frame: Frame) -> Ref | None:
        """The old reference of a computed value. Each is given out once."""
        if not self._by_variable:
            return None
        for bound in self._candidates(var, value, frame):
            # What used to be another name for an input or a constant is not a kernel's to hold.
            is_computed = all(leaf.startswith("value") for leaf in flat(bound.ref))
            if is_computed and bound.ref not in self._claimed and _alike(bound.var.ty, var.ty):
                self._claimed.add(bound.ref)
                return bound.ref
        return None

    def _candidates(self, var: Any, value: Any, frame: Frame) -> Iterator[Bound]:
        twins = self._by_work.get(_work(value, frame), []) if isinstance(value, relax.Call) else []
        same = self._by_variable.get(_place(var, frame))
        if same in twins:
            yield same
        yield from twins
        if same:
            yield same
        namesake = self._by_name.get(_full_name(var, frame))
        if namesake and (
            not _GENERATED_NAME.fullmatch(var.name)
            or _read_by(namesake.value, namesake.frame) == _read_by(value, frame)
        ):
            yield namesake


def _work(call: Any, frame: Frame) -> object:
    """Equal for calls that give the same value."""
    callee = call.op.name if isinstance(call.op, tvm.ir.Op) else frame.ref(call.op)
    attributes = call.attrs is not None and tvm_ffi.structural_hash(call.attrs, map_free_vars=True)
    operands = flat(tuple(frame.ref(arg) for arg in call.args))
    # Fusion passes symbolic sizes around in new ways, so they cannot be told apart.
    return callee, attributes, tuple(x for x in operands if not x.startswith(("symbol", "literal")))


def _read_by(value: Any, frame: Frame) -> set[str]:
    operands = value.args if isinstance(value, relax.Call) else [value]
    refs = flat(tuple(frame.ref(operand) for operand in operands))
    return {ref for ref in refs if ref.startswith(("value", "input"))}


def _layout(call: Any) -> str | None:
    return getattr(call.attrs, "out_layout", None) or getattr(call.attrs, "layout", None)


def _place(var: Any, frame: Frame) -> tuple[int, ...]:
    return (*map(identity, frame.callers), identity(var))


def _full_name(var: Any, frame: Frame) -> tuple[str, ...]:
    return (*(caller.name for caller in frame.callers), var.name)


def _alike(first: Any, second: Any) -> bool:
    """Whether two types can be those of one value, of which one of them knows more."""
    if first.same_as(second):
        return True
    these, those = leaf_types(first), leaf_types(second)
    return len(these) == len(those) and all(map(_alike_leaves, these, those))


def _alike_leaves(first: Any, second: Any) -> bool:
    if not (isinstance(first, relax.TensorType) and isinstance(second, relax.TensorType)):
        return type(first) is type(second)
    sizes = zip(static_sizes(first) or (), static_sizes(second) or (), strict=False)
    return (
        (first.dtype is None or second.dtype is None or str(first.dtype) == str(second.dtype))
        and (first.ndim == second.ndim or -1 in (first.ndim, second.ndim))
        and all(a == b for a, b in sizes if None not in (a, b))
    )


def static_sizes(kind: Any) -> list[int | None] | None:
    """A tensor type's sizes, with None for each that is open, or None if its rank is."""
    if not isinstance(kind.shape, relax.ShapeExpr):
        return None if kind.ndim < 0 else [None] * kind.ndim
    return [int(x) if isinstance(x, tvm.tirx.IntImm) else None for x in kind.shape.values]
