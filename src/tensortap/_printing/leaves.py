"""The traced values that fill the inputs of a recipe."""

import dataclasses
from typing import Any

import torch

from tensortap._printing import structure
from tensortap._torch import compat


def add_node(tx: Any, target: Any, *args: Any, **kwargs: Any) -> Any:
    """Add a call to the graph, unseen by the user's torch function modes."""
    kind = "call_method" if isinstance(target, str) else "call_function"
    return compat.wrap_proxy(tx, tx.output.create_proxy(kind, target, args, kwargs))


@dataclasses.dataclass(frozen=True, eq=False)
class TensorLeaf:
    variable: Any
    is_snapshot: bool = False

    def can_be_guarded(self, tx: Any) -> bool:
        return False

    def snapshot(self, tx: Any) -> "TensorLeaf":
        """Keep today's values, whatever is done to the tensor in place afterwards."""
        if self.is_snapshot:
            return self
        return TensorLeaf(add_node(tx, "clone", self.as_tensor(tx).as_proxy()), is_snapshot=True)

    def as_tensor(self, tx: Any) -> Any:
        if self.is_snapshot:
            return self.variable
        return add_node(tx, "detach", self.variable.as_proxy())

    def stand_in(self, fill: float) -> Any:
        fake = structure.fake_value(self.variable)
        while compat.functorch.is_functorch_wrapped_tensor(fake):
            fake = compat.functorch.get_unwrapped(fake)
        sizes = [structure.example_number(size) for size in fake.shape]
        element = torch.tensor(fill if fill == 1 or fake.is_floating_point() else 0, device="cpu")
        return element.to(fake.dtype).expand([1 if size is None else size for size in sizes])


@dataclasses.dataclass(frozen=True, eq=False)
class NumberLeaf:
    """A symbolic size, or a number taken from a tensor."""

    variable: Any

    def can_be_guarded(self, tx: Any) -> bool:
        """Not if it depends on data, nor if the user has promised that it varies."""
        number = self.variable.sym_num
        if compat.unbacked_symbols(number):
            return False
        for tracked in tx.output.tracked_fakes:
            constraints = getattr(tracked.symbolic_context, "constraint_sizes", None) or ()
            for dim, constraint in enumerate(constraints):
                is_promised = constraint is not None and not constraint.warn_only
                if is_promised and compat.symbols(tracked.fake.shape[dim]) & compat.symbols(number):
                    return False
        return True

    def as_tensor(self, tx: Any) -> Any:
        dtypes = {bool: torch.bool, int: torch.int64, float: torch.float64}
        dtype = dtypes[self.variable.python_type()]
        proxy = self.variable.as_proxy()
        return add_node(tx, torch.scalar_tensor, proxy, dtype=dtype, device="cpu")

    def stand_in(self, fill: float) -> Any:
        if (example := structure.example_number(self.variable.sym_num)) is not None:
            return example
        kind = self.variable.python_type()
        return kind(fill if fill == 1 or kind is float else 0)


@dataclasses.dataclass(frozen=True, eq=False)
class ObjectLeaf:
    """A Python object that is fetched anew for each call, so that a change needs no recompile."""

    source: Any
    value: Any

    @property
    def is_constant(self) -> bool:
        """Whether Dynamo can guard it by value. Libraries often make keys of such text."""
        kinds = (bool, int, float, str, type(None), torch.dtype, torch.device)
        return type(self.value) in kinds or issubclass(type(self.value), type)

    def can_be_guarded(self, tx: Any) -> bool:
        return self.is_constant

    def stand_in(self, fill: float) -> Any:
        return self.value


Leaf = TensorLeaf | NumberLeaf | ObjectLeaf


def guard_identity(source: Any) -> None:
    """Dynamo does not guard which class a variable holds until the class is used."""
    if not compat.is_constant_source(source):
        compat.install_guard(source.make_guard(compat.Guard.ID_MATCH))


def guarded_constant(variable: Any) -> Any:
    """The value of a constant or a symbolic number. The graph then holds only for that value."""
    if isinstance(variable, compat.SymbolVariable):
        return variable.evaluate_expr()
    return variable.guard_as_python_constant()
