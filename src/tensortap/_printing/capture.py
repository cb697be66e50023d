"""Turn traced values into a recipe that rebuilds them at run time, as they are at this point."""

import collections
import enum
import functools
import operator
import types
from collections.abc import Callable, Iterable
from typing import Any

import torch

from tensortap._printing import history, rebuild, regions, structure
from tensortap._printing.deferred import promise_of
from tensortap._printing.leaves import Leaf, NumberLeaf, ObjectLeaf, TensorLeaf, guard_identity
from tensortap._printing.recipe import Application, Literal, Recipe, Unknown
from tensortap._printing.session import Place
from tensortap._printing.survey import has_own_text, shows_only_address, survey
from tensortap._torch import compat

_REBUILDABLE = (object, tuple, types.SimpleNamespace, *rebuild.CONTAINER_BASES)


class Uncapturable(Exception):
    """A value cannot be rebuilt at run time. The message says which."""


class Capture:
    """Collects the leaves of the recipes that it makes. It adds nothing to the graph."""

    def __init__(self, tx: Any, shows_fields: bool = False) -> None:
        self.tx = tx
        self.shows_fields = shows_fields  # as a debugger does, and not only an object's text
        self.leaves: dict[Unknown, Leaf] = {}
        self.bets: set[Place] = set()
        self.runs_user_code = False
        self.has_objects = False
        self._enclosing: list[Any] = []

    def call(
        self, function: Callable[..., Any], args: Iterable[Any], kwargs: Any = ()
    ) -> Application:
        recipes = tuple(self.value(each) for each in args)
        return Application(function, recipes, {name: self.value(kwargs[name]) for name in kwargs})

    def value(self, variable: Any) -> Recipe:
        if promise := promise_of(variable):
            self.leaves.update(promise.leaves)
            self.bets |= promise.bets
            self.runs_user_code |= promise.runs_user_code
            return promise.recipe
        if structure.is_unread(variable) and (
            lent := self._lend_if_current(variable.source, variable.peek_value())
        ):
            return lent
        variable = variable.realize()
        if any(variable is outer for outer in self._enclosing):
            raise Uncapturable("a value that contains itself")
        self._enclosing.append(variable)
        try:
            return self._read(variable)
        finally:
            self._enclosing.pop()

    def leaf(self, leaf: Leaf) -> Unknown:
        part = Unknown()
        self.leaves[part] = leaf
        return part

    def _read(self, variable: Any) -> Recipe:
        if isinstance(variable, compat.ConstantVariable):
            return Literal(variable.as_python_constant())
        if isinstance(variable, compat.SymbolVariable):
            return Application(rebuild.number, (self.leaf(NumberLeaf(variable)),))
        if isinstance(variable, compat.TensorVariable):
            return self._tensor(variable)
        is_object = isinstance(variable, compat.ObjectVariable)
        if not is_object and (container := self._container(variable)):
            return container
        real = structure.known_object(variable)
        is_input = variable.source is not None and type(real) is _type_of(variable)
        if is_input and issubclass(type(real), type):
            guard_identity(variable.source)
        elif is_input and (lent := self._lend_if_current(variable.source, real)):
            return lent
        if is_object:
            return self._object(variable)
        if isinstance(variable, compat.ExceptionVariable):
            return self.call(variable.exc_type, variable.args)
        if variable.is_python_constant():
            return Literal(variable.as_python_constant())
        raise Uncapturable(f"a value of type {variable.python_type_name()}")

    def _lend_if_current(self, source: Any, value: Any) -> Recipe | None:
        in_user_code = self.shows_fields or any(
            isinstance(outer, compat.ObjectVariable) and has_own_text(type(outer.value))
            for outer in self._enclosing
        )
        if in_user_code or not shows_only_address(type(value)):
            found = survey(self.tx, value, in_user_code)
            if not found.current:
                return None
            if found.runs_user_code:
                self._note_user_code()
        if not compat.is_constant_source(source):
            compat.install_guard(source.make_guard(compat.Guard.TYPE_MATCH))
        leaf = ObjectLeaf(source, value)
        self.has_objects |= not leaf.is_constant
        return self.leaf(leaf)

    def _note_user_code(self) -> None:
        assigned = self.tx.output.side_effects.store_attr_mutations
        if any(isinstance(owner, compat.GlobalVariable) for owner in assigned):
            raise Uncapturable("an object whose text may read a global that was just assigned")
        self.runs_user_code = True

    def _tensor(self, variable: Any) -> Recipe:
        data = self.leaf(TensorLeaf(variable))
        fake = structure.fake_value(variable)
        if isinstance(variable, compat.BoxedNumberVariable):
            return Application(rebuild.number, (data,))
        if isinstance(variable, compat.ArrayVariable):
            # Dynamo keeps NumPy's scalars as arrays; only `Tensor.numpy()` makes a true 0-d one.
            is_scalar = fake.dim() == 0 and variable.as_proxy().node.target != "view_as"
            return Application(rebuild.array, (data, Literal(is_scalar)))
        kind = structure.tensor_type(variable)
        if kind not in (torch.Tensor, torch.nn.Parameter) or fake.layout != torch.strided:
            raise Uncapturable(f"a tensor of type {kind.__name__} and layout {fake.layout}")
        if regions.is_computed_without_grad(variable):
            return Application(
                rebuild.tensor, (data, Literal(False), Literal(None), Literal(False))
            )
        return self._dressed(data, fake, variable)

    def _dressed(self, data: Unknown, fake: Any, variable: Any) -> Recipe:
        """Add what the graph strips from a tensor, but its text shows."""
        functorch = compat.functorch
        if functorch.is_functorch_wrapped_tensor(fake):
            dim = functorch.maybe_get_bdim(fake) if functorch.is_batchedtensor(fake) else None
            inner = self._dressed(data, functorch.get_unwrapped(fake), variable)
            level = functorch.maybe_get_level(fake)
            return Application(rebuild.Transformed, (inner, Literal(level), Literal(dim)))
        name = history.grad_fn_name(self.tx, variable.as_proxy().node, fake)
        grad_fn: Recipe = Literal(name)
        if name is not None and variable.source is not None:
            # The history of an input differs from call to call, and its fake has none.
            real = compat.value_at(variable.source, self.tx)
            if real._version == fake._version:
                lent = self.leaf(ObjectLeaf(variable.source, real))
                grad_fn = Application(rebuild.grad_fn_name, (lent,))
        is_parameter = Literal(variable.python_type() is torch.nn.Parameter)
        return Application(
            rebuild.tensor, (data, Literal(fake.requires_grad), grad_fn, is_parameter)
        )

    def _container(self, variable: Any) -> Recipe | None:
        if isinstance(variable, compat.DictViewVariable):
            return self.call(operator.methodcaller(variable.kv), [variable.dv_dict])
        if isinstance(variable, compat.SetVariable):
            return self._collection(variable.python_type(), structure.keys(variable))
        if isinstance(variable, compat.DictVariable):
            owner = getattr(variable.items, "item", None)
            if isinstance(owner, compat.ObjectVariable):
                # Dynamo's `vars(owner)` lists the attributes that were just assigned first.
                return self.call(dict, (), self._fields(owner))
            return self._mapping(variable.python_type(), variable)
        if not isinstance(variable, compat.SequenceVariable | compat.SliceVariable):
            return None
        kind = variable.python_type()
        if kind in (range, slice):
            return self.call(kind, variable.items)
        if kind is collections.deque:
            kind = functools.partial(kind, maxlen=variable.maxlen.as_python_constant())
        return self._collection(kind, variable.items)

    def _mapping(self, kind: type, variable: Any) -> Recipe:
        structure.guard_keys(self.tx, variable)
        pairs = zip(structure.keys(variable), variable.items.values(), strict=True)
        items = Application(_pack, tuple(self.call(_pack, pair) for pair in pairs))
        if kind is collections.defaultdict:
            return Application(kind, (self.value(variable.default_factory), items))
        return Application(kind, (items,))

    def _contents(self, variable: Any) -> Recipe:
        """The items of an object that subclasses a container, in a plain one."""
        items = structure.contents(variable)
        if items is None:
            return Literal(None)
        if isinstance(items, compat.DictVariable):
            return self._mapping(dict, items)
        is_set = isinstance(items, compat.SetVariable)
        return self.call(_pack, structure.keys(items) if is_set else items.items)

    def _collection(self, kind: Callable[..., Any], items: Iterable[Any]) -> Recipe:
        return Application(kind, (self.call(_pack, items),))

    def _object(self, variable: Any) -> Recipe:
        """A copy of a user's object, on which its own `__repr__` can run."""
        kind = variable.python_type()
        self.has_objects = True
        if issubclass(kind, enum.Enum):
            return Literal(variable.value)
        contents = self._contents(variable)
        if kind is collections.defaultdict:
            return Application(kind, (self.value(variable.default_factory), contents))
        base = rebuild.builtin_base(kind)
        is_struct = issubclass(base, tuple)
        if hasattr(kind, "__del__") or not (base in _REBUILDABLE or is_struct):
            raise Uncapturable(f"an object of type {kind.__name__}")
        if has_own_text(kind):
            self._note_user_code()
        fields = self._fields(variable)
        return Application(rebuild.instance, (Literal(kind), contents, self.call(dict, (), fields)))

    def _fields(self, variable: Any) -> dict[str, Any]:
        fields = {}
        for name, value in structure.real_fields(variable.value).items():
            source = variable.source and compat.AttrSource(variable.source, name)
            fields[name] = compat.Variable.build(self.tx, value, source)
        fields.update(structure.assigned_fields(self.tx, variable))
        return {name: each for name, each in fields.items() if not structure.is_deleted(each)}


def _type_of(variable: Any) -> Any:
    try:
        return variable.python_type()
    except NotImplementedError:
        return None


def _pack(*items: Any) -> tuple[Any, ...]:
    return items
