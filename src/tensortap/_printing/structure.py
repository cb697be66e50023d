"""Read the parts of a traced value without running its code. Only `guard_keys` adds a guard."""

import inspect
import types
from typing import Any

import torch

from tensortap._torch import compat

UNKNOWN: Any = object()


def is_unread(variable: Any) -> bool:
    """Whether Dynamo has not yet looked at this input. Any `isinstance` on it would."""
    return not variable.is_realized() and variable.source is not None


def known_object(variable: Any) -> Any:
    """The Python object that a variable stood for on entry, or UNKNOWN."""
    if not variable.is_realized():
        return variable.peek_value() if is_unread(variable) else UNKNOWN
    state = vars(variable.unwrap())
    return next((state[name] for name in ("value", "fn", "_fn") if name in state), UNKNOWN)


def real_fields(value: Any) -> dict[str, Any]:
    """The attributes of a real object: its dictionary and its slots."""
    fields = {}
    for base in reversed(type(value).__mro__):
        for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
            if isinstance(slot, types.MemberDescriptorType):
                try:
                    fields[name] = slot.__get__(value)
                except AttributeError:
                    continue  # an empty slot
    namespace = inspect.getattr_static(type(value), "__dict__", None)
    if type(value).__dictoffset__ and not isinstance(namespace, property):
        fields.update(object.__getattribute__(value, "__dict__"))
    return fields


def assigned_fields(tx: Any, variable: Any) -> dict[str, Any]:
    """The attributes that the traced code has set or deleted, which the real object lacks."""
    return dict(tx.output.side_effects.store_attr_mutations.get(variable, {}))


def is_deleted(value: Any) -> bool:
    return issubclass(type(value), compat.DeletedVariable)


def contents(variable: Any) -> Any:
    """The variable with the items of an object that subclasses a container, or None."""
    containers = (compat.DictVariable, compat.SequenceVariable, compat.SetVariable)
    if isinstance(variable, containers):
        return variable
    state = vars(variable)  # torch 2.11 has a name for each kind of container
    names = ("_base_vt", "_dict_vt", "_list_vt", "_set_vt", "_tuple_vt")
    return next((state[name] for name in names if state.get(name) is not None), None)


def method_parts(variable: Any) -> tuple[str, Any]:
    """The name of a bound method, and the variable of its object."""
    state = vars(variable)
    return variable.get_function().__name__, state.get("im_self", state.get("obj"))


def keys(variable: Any) -> list[Any]:
    """The keys of a dictionary variable, or the members of a set variable."""
    return [key.vt for key in variable.items]


def guard_keys(tx: Any, variable: Any) -> None:
    """Guard the keys of a dictionary and their order, without calling a subclass's `items`."""
    compat.DictVariable.call_method(variable, tx, "items", [], {})


def tensor_type(variable: Any) -> Any:
    """Dynamo gives a module's buffer the type `nn.Buffer`, which no real tensor has."""
    kind = variable.python_type()
    return torch.Tensor if kind is torch.nn.Buffer else kind


def fake_value(variable: Any) -> Any:
    return variable.as_proxy().node.meta["example_value"]


def example_number(number: Any) -> Any:
    """The value that a number has in this call, or None if it depends on data."""
    return number if isinstance(number, int | float) else number.node.hint
