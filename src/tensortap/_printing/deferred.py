"""Variables for text, and for numbers meant for text, that are only computed at run time."""

import dataclasses
import functools
import re
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from tensortap._printing.leaves import Leaf, ObjectLeaf, guard_identity, guarded_constant
from tensortap._printing.recipe import Recipe, Unknown, evaluate
from tensortap._printing.session import Place, session_of
from tensortap._torch import compat


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Promise:
    """A recipe, with what fills it and what we know of its result."""

    recipe: Recipe
    leaves: dict[Unknown, Leaf]
    kind: type
    bets: frozenset[Place]
    runs_user_code: bool


class _GuardOnUse(compat.LazyCache):  # type: ignore[misc]
    def __init__(self, promise: Promise, example: str) -> None:
        super().__init__(example, source=True)
        self.promise, self.source = promise, None

    def realize(self) -> None:
        tx, known = compat.current_tracer(), dict[Recipe, Any]()
        for part, leaf in self.promise.leaves.items():
            if isinstance(leaf, ObjectLeaf):
                if issubclass(type(leaf.value), type):
                    guard_identity(leaf.source)
                variable = compat.Variable.build(tx, leaf.value, leaf.source).realize()
            else:
                variable = leaf.variable
            known[part] = guarded_constant(variable)
        self.vt = compat.ConstantVariable.create(evaluate(self.promise.recipe, known))


class Postponed(compat.LazyVariable):  # type: ignore[misc]
    """Text made of sizes and plain inputs. Any use but output guards them and makes it constant."""

    @classmethod
    def of(cls, promise: Promise, example: str) -> "Postponed":
        return cls(_GuardOnUse(promise, example))

    def python_type(self) -> type:
        return str

    def is_tensor(self) -> bool:
        return False

    def is_constant_none(self) -> bool:
        return False

    def lazy_isinstance(self, kind: type) -> bool:
        return issubclass(compat.ConstantVariable, kind) and isinstance(self.realize(), kind)


class Deferred(compat.Variable):  # type: ignore[misc]
    """A value that depends on data. It can be printed, stored and returned, but not looked at."""

    _nonvar_fields = frozenset({"promise", "render", *compat.Variable._nonvar_fields})

    def __init__(self, promise: Promise, elements: Callable[[], list[Any]] | None = None) -> None:
        super().__init__()
        self.promise = promise
        self.elements = elements
        self.render = torch.compiler.disable(
            functools.partial(_render, promise.recipe, tuple(promise.leaves))
        )

    def python_type(self) -> type:
        return self.promise.kind

    def debug_repr(self) -> str:
        return f"<{self.promise.kind.__name__} known only at run time>"

    __repr__ = debug_repr

    def clone(self, **changes: Any) -> "Deferred":
        return self

    def reconstruct(self, codegen: Any) -> None:
        """Compute the true value after the graph, for Python code that needs it."""
        name = codegen.tx.output.install_global_by_id("__tensortap_render", self.render)
        codegen.add_push_null(lambda: codegen(compat.GlobalSource(name)))
        for leaf in self.promise.leaves.values():
            codegen(leaf.source if isinstance(leaf, ObjectLeaf) else leaf.variable)
        codegen.call_function(len(self.promise.leaves), False)

    def refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        session = session_of(compat.current_tracer())
        if self.promise.bets:
            session.retract(self.promise.bets)
        session.decline(
            f"a {self.promise.kind.__name__} that depends on a tensor's values is used for "
            "something other than output",
            "Use it outside the compiled function; it can be returned or stored.",
        )

    def unpack_var_sequence(self, tx: Any) -> list[Any]:
        return self.elements() if self.elements else self.refuse()

    def tp_iter_impl(self, tx: Any) -> Any:
        return compat.Variable.build(tx, tuple(self.unpack_var_sequence(tx))).tp_iter_impl(tx)


# The defaults of these methods answer for an unknown object: no length, hashed by identity, equal
# to nothing. Their names change between releases, but not their pattern.
_LOOKS_AT_VALUE = re.compile(
    r".*_impl|(sq|mp)_.*|as_proxy|call_method|var_getattr|is_python_equal|guard_as_python_constant"
)
for _name in filter(_LOOKS_AT_VALUE.fullmatch, dir(compat.Variable)):
    if _name not in vars(Deferred):
        setattr(Deferred, _name, Deferred.refuse)


def _render(recipe: Recipe, inputs: tuple[Unknown, ...], *values: Any) -> Any:
    return evaluate(recipe, dict(zip(inputs, values, strict=True)))


def promise_of(variable: Any) -> Promise | None:
    promise: Promise | None = None
    if type(variable) is Deferred:
        promise = variable.promise
    elif type(variable) is Postponed and not variable.is_realized():
        promise = variable._cache.promise
    return promise


def is_deferred(variable: Any) -> bool:
    return type(variable) is Deferred


def deferred_in(variables: Any) -> list[Deferred]:
    found: list[Any] = []
    compat.Variable.visit(found.append, variables)
    return list(filter(is_deferred, found))


def retract_bets_in(tx: Any, variables: Any) -> None:
    """Trace again without deferring whatever these variables hold, if Dynamo could do better."""
    if bets := {bet for each in deferred_in(variables) for bet in each.promise.bets}:
        session_of(tx).retract(bets)
