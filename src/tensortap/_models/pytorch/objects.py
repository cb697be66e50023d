"""Finding the tensors and containers that a model can reach."""

from __future__ import annotations

import collections
import functools
import inspect
import numbers
import sys
import types
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from tensortap._core import arrays, lines
from tensortap._core.errors import Error
from tensortap._core.records import Value

MOST_NESTING = 200
_ATOMS = (str, bytes, numbers.Number, type(None), type, types.ModuleType)
_WITH_STATE = (
    *(torch.nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler),
    *(torch.amp.GradScaler, types.SimpleNamespace),
)
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")

Child = tuple[str, Any]


def reachable(roots: Iterable[Child], names: Container[str] | None = None) -> Iterator[Child]:
    """Each object once, nearest first, under a path such as `encoder.norm.running_mean`.

    With `names`, no other attribute or global is followed.
    """
    pending = collections.deque(roots)
    seen: dict[int, Any] = {}
    while pending:
        path, value = pending.popleft()
        if id(value) not in seen:
            seen[id(value)] = value
            yield path, value
            pending.extend(x for x in _children(path, value, names) if _is_state(x[1]))


def _is_state(value: Any) -> bool:
    """A module's globals are not, though a wrapper of a function may hold them."""
    return not (isinstance(value, _ATOMS) or (type(value) is dict and "__builtins__" in value))


def attributes(value: Any) -> dict[str, Any] | None:
    """The fields of a model's own object; None for those of Python and of the frameworks."""
    if isinstance(value, _WITH_STATE) or _has_own_class(value):
        found = getattr(value, "__dict__", None)
        return found if isinstance(found, dict) else None
    return None


def slots(value: Any) -> list[str]:
    """The fields that a model's own object keeps outside its `__dict__`."""
    slotted = (base for base in _own_bases(type(value)) if "__slots__" in vars(base))
    members = (item for base in slotted for item in vars(base).items())
    return [name for name, member in members if inspect.ismemberdescriptor(member)]


def global_names(function: types.FunctionType) -> list[str]:
    """The globals that a function of the user's may read or assign."""
    if not lines.is_users(function.__code__.co_filename):
        return []
    names: list[str] = []
    pending = [function.__code__]
    while pending:
        code = pending.pop()
        names.extend(code.co_names)
        pending.extend(inner for inner in code.co_consts if isinstance(inner, types.CodeType))
    return [name for name in dict.fromkeys(names) if name in function.__globals__]


def named_leaves(
    value: Any, path: str, _inside: tuple[int, ...] = ()
) -> Iterator[tuple[str, Value]]:
    """The tensors and numbers in a nested output, under names such as `output.logits`."""
    if len(_inside) > MOST_NESTING:
        raise Error(f"The model's output is nested more than {MOST_NESTING} deep. Flatten it.")
    if isinstance(value, torch.Tensor) and value.is_nested:
        value = value.unbind()
    if isinstance(value, torch.Tensor | np.ndarray):
        yield path, value
    elif isinstance(value, numbers.Number | np.generic | str) or arrays.is_foreign(value):
        yield path, np.asarray(value)
    elif id(value) not in _inside and not callable(value):
        for child_path, child in items(path, value) or fields(path, value):
            yield from named_leaves(child, child_path, (*_inside, id(value)))


def is_wrapper(value: Any) -> bool:
    """Whether it is a tensor subclass that keeps its numbers in other tensors."""
    return isinstance(value, torch.Tensor) and hasattr(value, "__tensor_flatten__")


def parts_of(path: str, value: Any) -> Iterator[Child]:
    """The inner tensors of such a subclass, and any other value as it is."""
    if not is_wrapper(value):
        yield path, value
        return
    for name in value.__tensor_flatten__()[0]:
        if isinstance(inner := getattr(value, name), torch.Tensor):
            yield from parts_of(join(path, name), inner)


def memory_of(tensor: torch.Tensor) -> int:
    """A number that the views of one tensor share, for as long as that lives."""
    return int(tensor.untyped_storage()._cdata) if tensor.layout == torch.strided else id(tensor)


def _children(path: str, value: Any, names: Container[str] | None) -> Iterator[Child]:
    if isinstance(value, torch.Tensor | np.ndarray):
        yield from parts_of(path, value) if is_wrapper(value) else ()
    elif isinstance(value, types.MethodType):
        yield from [(path, value.__self__), (path, value.__func__)]
    elif isinstance(value, functools.partial):
        yield from [(path, value.func), (path, value.args), (path, value.keywords)]
    elif isinstance(value, types.FunctionType):
        yield from _used_by(value, names)
    elif isinstance(value, types.CellType):
        yield from [(path, value.cell_contents)] if value != types.CellType() else []
    else:
        if isinstance(value, torch.nn.Module):
            for table in _MODULE_TABLES:
                yield from ((join(path, k), v) for k, v in vars(value).get(table, {}).items())
        yield from items(path, value)
        yield from fields(path, value, names)
        yield from ((path, method) for method in _methods(type(value)))


def _used_by(function: types.FunctionType, names: Container[str] | None) -> Iterator[Child]:
    if names is not None and function.__name__ not in names:
        return
    if lines.is_users(function.__code__.co_filename):
        yield from zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        yield from ((name, function.__globals__[name]) for name in global_names(function))
        yield function.__name__, function.__defaults__
    yield function.__name__, getattr(function, "__wrapped__", None)


def items(path: str, value: Any) -> list[Child]:
    """What a container holds. One of another library says so itself, if it is in torch's pytree."""
    if isinstance(value, list | tuple | collections.deque):
        return [(f"{path}[{index}]", item) for index, item in enumerate(value)]
    node = None if isinstance(value, dict) else pytree.SUPPORTED_NODES.get(type(value))
    if node and node.flatten_with_keys_fn:
        return [(f"{path}{key}", item) for key, item in node.flatten_with_keys_fn(value)[0]]
    if node:
        return items(path, list(node.flatten_fn(value)[0]))
    if isinstance(value, Mapping) and (isinstance(value, dict) or attributes(value) is not None):
        # An optimizer keeps its state under the parameters themselves.
        return [
            (f"{path}[{at if isinstance(key, torch.Tensor) else key!r}]", item)
            for at, (key, item) in enumerate(value.items())
        ]
    return []


def fields(path: str, value: Any, names: Container[str] | None = None) -> list[Child]:
    found = dict(attributes(value) or {})
    found.update((name, getattr(value, name)) for name in slots(value) if hasattr(value, name))
    return [(join(path, name), x) for name, x in found.items() if names is None or name in names]


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _has_own_class(value: object) -> bool:
    kind: type = type(value)
    return _is_own_class(kind)


@functools.lru_cache(maxsize=1024)
def _is_own_class(cls: type) -> bool:
    package = cls.__module__.partition(".")[0]
    if package in sys.stdlib_module_names:
        return False
    file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    return file is None or not lines.is_plumbing(file)


def _own_bases(cls: type) -> list[type]:
    return [base for base in cls.__mro__ if _is_own_class(base)]


def _methods(cls: type) -> list[types.FunctionType]:
    functions = (member for base in _own_bases(cls) for member in vars(base).values())
    return [function for function in functions if inspect.isfunction(function)]
