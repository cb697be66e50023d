"""Describe what Dynamo knows of a value, in the form that real values get."""

import collections
import re
from collections.abc import Callable
from typing import Any

import numpy
import torch

from tensortap._printing import outline, structure
from tensortap._printing.deferred import promise_of
from tensortap._printing.describe import Describer
from tensortap._printing.leaves import guard_identity
from tensortap._printing.outline import Group, KeyAndValue, Member
from tensortap._torch import compat

_LOCAL_OR_GLOBAL = re.compile(r"\b[LG]\['(\w+)'\]")
_MODULE_TABLE = re.compile(r"\._(?:modules|parameters|buffers)\['(\w+)'\]")
_LATE = re.compile("\0(\\d+)\0")
_HOLDERS = (compat.ObjectVariable, compat.DictVariable, compat.SequenceVariable)
_GUARDED_WHOLE = (
    *(type(None), bool, int, float, complex, str, bytes, range, slice, torch.dtype, torch.device),
    *(torch.Tensor, numpy.ndarray, list, tuple, dict, set, frozenset, collections.deque),
)


def _is_variable(value: Any) -> bool:
    return issubclass(type(value), compat.Variable)


class TracedDescriber(Describer):
    """A describer of traced values. With `guard`, the graph holds only while the text is true."""

    def __init__(self, tx: Any, guard: bool) -> None:
        super().__init__()
        self._tx, self._guard = tx, guard
        self._effects, self._shapes = tx.output.side_effects, tx.output.shape_env
        self._fakes = tx.fake_mode.fake_tensor_converter
        self._symbols: dict[str, str] = {}
        self._late: list[Callable[[], str]] = []

    def finish(self, text: str) -> str:
        """Fill in the inputs that were unread when `text` was made, and explain the symbols.

        Dynamo decides whether a size is symbolic when it first reads an input. Reading it for the
        sake of a print would add a guard, so we wait and see whether the program does.
        """
        text = _LATE.sub(lambda marker: self._late[int(marker[1])](), text)
        return f"{text} where {', '.join(self._symbols.values())}" if self._symbols else text

    def identity(self, value: Any) -> Any:
        if not _is_variable(value):
            return value
        if structure.is_unread(value):
            return value.peek_value()
        value = value.unwrap()
        if value.source is not None and issubclass(type(value), _HOLDERS):
            return compat.value_at(value.source, self._tx)
        return value.value if type(value) is compat.ConstantVariable else value

    def part(self, owner: Any, part: Member) -> Any:
        source = owner.source if self._guard and _is_variable(owner) else None
        if source is None or not part.path or _is_variable(part.value):
            return part.value
        for step in part.path:
            kind = compat.AttrSource if isinstance(step, str) else compat.ItemSource
            source = kind(source, step)
        return compat.Variable.build(self._tx, part.value, source)

    def outline(self, value: Any) -> str | Group:
        if not _is_variable(value):
            return self._real(value)
        if promise := promise_of(value):
            return f"<{promise.kind.__name__} known only at run time>"
        if not value.is_realized() and not (self._guard and self._read(value)):
            real = value.peek_value()
            if type(real) is compat.FormattedSymbol:
                return Group("str(", [Member("", real.sym_node_var)], ")")
            if type(real) in (int, float) and not self._guard:
                return self._later(lambda: self._number_input(value, real))
            return self._real(real)
        variable = value.unwrap()
        for describe in (self._data, self._container, self._callable, self._object):
            if (found := describe(variable)) is not None:
                return found
        return self._other(variable)

    def _read(self, variable: Any) -> bool:
        """Guard an unread input. False if it stays unread, since reading may run its code."""
        value = variable.peek_value()
        if type(value) is compat.FormattedSymbol:
            return False
        if issubclass(type(value), _GUARDED_WHOLE):
            try:
                variable.realize()
                return True
            except compat.Unsupported as unreadable:  # a sparse tensor, say
                unreadable.remove_from_stats()
        is_named = isinstance(outline.outline(value), str)
        guard = compat.Guard.ID_MATCH if is_named else compat.Guard.TYPE_MATCH
        compat.install_guard(variable.source.make_guard(guard))
        return False

    def _later(self, text: Callable[[], str]) -> str:
        self._late.append(text)
        return f"\0{len(self._late) - 1}\0"

    def _number_input(self, variable: Any, real: float) -> str:
        if variable.is_realized() and isinstance(variable.unwrap(), compat.SymbolVariable):
            return self._number(variable.sym_num)
        return str(outline.outline(real))

    def _real(self, value: Any) -> str | Group:
        if value in self._effects and self._effects.is_modified(self._effects[value]):
            return self.outline(self._effects[value])
        if not issubclass(type(value), torch.Tensor):
            return outline.outline(value)
        if value in self._effects:
            return self.outline(self._effects[value])
        return self._later(lambda: self._tensor_input(value))

    def _tensor_input(self, real: Any) -> str:
        fake = self._fakes._get_memo(real)
        if fake is None or list(map(structure.example_number, fake.shape)) != list(real.shape):
            return str(outline.outline(real))
        return outline.tensor_text(type(real), real, [self._number(size) for size in fake.shape])

    def _number(self, number: Any) -> str:
        if isinstance(number, int | float):
            return str(number)
        for symbol in sorted(number.node.expr.free_symbols, key=str):
            self._symbols[str(symbol)] = self._explain(symbol)
        return str(number.node.expr)

    def _explain(self, symbol: Any) -> str:
        sources = self._shapes.var_to_sources.get(symbol)
        example = self._shapes.backed_var_to_val.get(symbol)
        if example is None or not sources:
            return f"{symbol} depends on a tensor's values"
        origin = _MODULE_TABLE.sub(r".\1", _LOCAL_OR_GLOBAL.sub(r"\1", sources[0].name))
        example = int(example) if example.is_Integer else float(example)
        return f"{symbol} = {example} in this call (from {origin})"

    def _data(self, variable: Any) -> str | None:
        if isinstance(variable, compat.SymbolVariable):
            return self._number(variable.sym_num)
        if isinstance(variable, compat.BoxedNumberVariable):
            return "<number known only at run time>"
        if not isinstance(variable, compat.TensorVariable):
            return None
        fake = structure.fake_value(variable)
        sizes = [self._number(size) for size in fake.shape]
        return outline.tensor_text(structure.tensor_type(variable), fake, sizes)

    def _container(self, variable: Any, kind: type | None = None) -> Group | None:
        if isinstance(variable, compat.SetVariable):
            items = structure.keys(variable)
        elif isinstance(variable, compat.DictVariable):
            if self._guard:
                structure.guard_keys(self._tx, variable)
            items = list(map(KeyAndValue, structure.keys(variable), variable.items.values()))
        elif isinstance(variable, compat.DictViewVariable):
            keys, values = structure.keys(variable.dv_dict), variable.dv_dict.items.values()
            views = {"keys": keys, "values": values, "items": zip(keys, values, strict=True)}
            items = list(views[variable.kv])
        elif isinstance(variable, compat.SequenceVariable | compat.SliceVariable):
            items = variable.items
        else:
            return None
        kind = kind or variable.python_type()
        if kind in (range, slice):
            return Group(f"{kind.__name__}(", [Member("", each) for each in items], ")")
        return outline.sequence(kind, items, len(items))

    def _callable(self, variable: Any) -> str | Group | None:
        if isinstance(variable, compat.PartialVariable):
            return outline.partial(variable.func, variable.args, variable.keywords)
        if isinstance(variable, compat.MethodVariable):
            return outline.method(*structure.method_parts(variable))
        if isinstance(variable, compat.GeneratorVariable):
            return f"<generator {variable.code.co_qualname}>"
        if isinstance(variable, compat.NestedFunctionVariable):
            code = variable.get_code()
            cells = zip(code.co_freevars, getattr(variable.closure, "items", ()), strict=True)
            closure = {name: self._cell_value(cell) for name, cell in cells}
            return outline.function(code.co_qualname, closure)
        state = vars(variable)
        if _is_variable(state.get("obj")):
            name = state.get("name") or state.get("method_name")
            name = name or getattr(state.get("descriptor"), "__name__", None)
            return name and outline.method(name, state["obj"])
        return None

    def _cell_value(self, cell: Any) -> Any:
        assigned = structure.assigned_fields(self._tx, cell)
        value = assigned.get("cell_contents", cell.pre_existing_contents)
        return structure.UNKNOWN if value is None or structure.is_deleted(value) else value

    def _object(self, variable: Any) -> str | Group | None:
        if isinstance(variable, compat.ExceptionVariable):
            parts = [Member("", each) for each in variable.args]
            return Group(f"{variable.exc_type.__name__}(", parts, ")")
        if not isinstance(variable, compat.ObjectVariable):
            return None
        kind, items = variable.python_type(), structure.contents(variable)
        if items is not None and (container := self._container(items, kind)):
            return container
        assigned = structure.assigned_fields(self._tx, variable)
        if not assigned:
            return outline.outline(variable.value)
        fields = structure.real_fields(variable.value) | assigned
        kept = {name: each for name, each in fields.items() if not structure.is_deleted(each)}
        return outline.record(kind, kept)

    def _other(self, variable: Any) -> str | Group:
        if variable.source is not None:
            real = compat.value_at(variable.source, self._tx)
            if self._guard and issubclass(type(real), type):
                guard_identity(variable.source)
            return outline.outline(real)
        known = structure.known_object(variable)
        if known is not structure.UNKNOWN and not _is_variable(known):
            return outline.outline(known)
        if isinstance(variable, compat.FormatVariable):
            parts = [variable.format_string, *variable.sym_args, *variable.sym_kwargs.values()]
            return Group("str.format(", [Member("", each) for each in parts], ")")
        try:
            return f"<{variable.python_type().__name__}>"
        except NotImplementedError:
            return "<a value whose type the compiler does not know>"
