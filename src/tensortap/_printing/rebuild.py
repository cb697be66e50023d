"""Rebuild, at run time, the values that an eager program would have had."""

import collections
import dataclasses
import functools
import inspect
import textwrap
import types
from typing import Any

import torch

CONTAINER_BASES = (collections.OrderedDict, dict, list, set, collections.deque)


def number(value: Any) -> Any:
    """A Python number, which travels through the graph as a tensor."""
    return value.item() if isinstance(value, torch.Tensor) else value


def tensor(data: Any, requires_grad: bool, grad_fn: str | None, is_parameter: bool) -> Any:
    """A tensor whose text is eager's. A copy, since the compiler reuses the buffer."""
    copy = data.detach().clone()
    if is_parameter:
        return torch.nn.Parameter(copy, requires_grad)
    if grad_fn is None:
        return copy.requires_grad_(requires_grad)
    with torch.enable_grad():
        return _identity_named(grad_fn).apply(copy.requires_grad_())


def grad_fn_name(value: Any) -> str | None:
    node = value.grad_fn
    if node is None:
        return None
    name = type(node).__name__
    return str(node.name().rpartition("::")[2]) if name == "CppFunction" else name


@functools.cache
def _identity_named(name: str) -> Any:
    class Identity(torch.autograd.Function):  # type: ignore[misc]
        @staticmethod
        def forward(context: Any, value: Any) -> Any:
            return value.detach()

    Identity._backward_cls.__name__ = name
    return Identity


def array(data: Any, is_scalar: bool) -> Any:
    copy = data.detach().cpu().numpy().copy()
    return copy[()] if is_scalar else copy


@dataclasses.dataclass(repr=False)
class Transformed:
    """Prints like a tensor inside `vmap` or `grad`, which cannot exist outside them."""

    value: Any
    level: int
    batch_dim: int | None

    def __repr__(self) -> str:
        value = textwrap.indent(repr(self.value), " " * 4)
        if self.batch_dim is None:
            return f"GradTrackingTensor(lvl={self.level}, value=\n{value}\n)"
        return f"BatchedTensor(lvl={self.level}, bdim={self.batch_dim}, value=\n{value}\n)"


def builtin_base(kind: type) -> type:
    """The nearest base class that is written in C, and so decides how an instance is laid out."""
    written_in_c = (
        base for base in kind.__mro__ if inspect.isbuiltin(vars(base).get("__new__", None))
    )
    base = next(written_in_c)
    return collections.OrderedDict if issubclass(kind, collections.OrderedDict) else base


def instance(kind: Any, contents: Any, fields: dict[str, Any]) -> Any:
    """An instance with these fields, and these items if it is a container. Runs no `__init__`."""
    base: Any = builtin_base(kind)
    made = base.__new__(kind, contents) if issubclass(base, tuple) else base.__new__(kind)
    if issubclass(base, dict):
        for key, value in contents.items():
            base.__setitem__(made, key, value)
    elif base in CONTAINER_BASES:
        base.__init__(made, contents)
    for name, value in fields.items():
        slot = inspect.getattr_static(kind, name, None)
        if isinstance(slot, types.MemberDescriptorType):
            slot.__set__(made, value)
        else:
            object.__getattribute__(made, "__dict__")[name] = value
    return made
