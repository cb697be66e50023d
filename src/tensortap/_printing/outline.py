"""The outer layer of a real value: its own text, or its brackets and parts. Runs no user code."""

import collections
import dataclasses
import enum
import functools
import itertools
import types
from collections.abc import Iterable
from typing import Any

import numpy
import torch

from tensortap._printing import structure

MOST_PARTS = 12
_LONGEST_TEXT = 100
_SHOWN_AS_IS = (
    *(type(None), type(...), type(NotImplemented), bool, int, float, complex, range),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)
_SELF_DESCRIBING_PACKAGES = ("datetime", "decimal", "fractions", "logging", "pathlib", "re", "uuid")
_BRACKETS: dict[type, str] = {list: "[]", tuple: "()", set: "{}", dict: "{}"}
_SEQUENCES = (list, tuple, set, frozenset, collections.deque)
_MODULE_BOOKKEEPING = frozenset(vars(torch.nn.Module())) - {"training"}


@dataclasses.dataclass
class Member:
    label: str
    value: Any
    path: tuple[str | int, ...] = ()
    """The attributes and indices that lead to it from its owner."""


@dataclasses.dataclass
class KeyAndValue:
    key: Any
    value: Any


@dataclasses.dataclass
class Group:
    opening: str
    parts: list[Member]
    closing: str
    count: int = 0
    """How many parts there are, where `parts` holds only the first."""


def outline(value: Any) -> str | Group:
    kind = type(value)
    for describe in (_plain, _callable, _container):
        if (found := describe(value, kind)) is not None:
            return found
    return record(kind, structure.real_fields(value))


def tensor_text(kind: type, tensor: Any, sizes: list[str]) -> str:
    shape = f"({', '.join(sizes)}{',' * (len(sizes) == 1)})"
    if kind is numpy.ndarray:
        return f"ndarray(shape={shape}, dtype={str(tensor.dtype).removeprefix('torch.')})"
    layout = "" if tensor.layout == torch.strided else f", layout={tensor.layout}"
    return (
        f"{kind.__name__}(shape={shape}, dtype={tensor.dtype}, device={tensor.device}, "
        f"requires_grad={tensor.requires_grad}{layout})"
    )


def record(kind: type, fields: dict[str, Any]) -> Group:
    if issubclass(kind, torch.nn.Module):
        fields = _module_fields(fields)
    parts = [Member(f"{name}=", value, (name,)) for name, value in fields.items()]
    return Group(f"{kind.__name__}(", parts, ")")


def sequence(kind: type, items: Iterable[Any], count: int) -> Group:
    first = list(itertools.islice(items, MOST_PARTS))
    names = getattr(kind, "_fields", None) or getattr(kind, "__match_args__", None)
    if issubclass(kind, tuple) and names:
        parts = [Member(f"{name}=", each) for name, each in zip(names, first, strict=False)]
        return Group(f"{kind.__name__}(", parts, ")", count)
    parts = [Member("", each) for each in first]
    if kind in _BRACKETS and (count or kind is not set):
        opening, closing = _BRACKETS[kind][0], _BRACKETS[kind][1]
        return Group(opening, parts, ",)" if kind is tuple and count == 1 else closing, count)
    name = "torch.Size" if kind is torch.Size else kind.__name__
    opening, closing = ("({", "})") if issubclass(kind, dict) else ("([", "])")
    return Group(name + opening, parts, closing, count)


def partial(function: Any, args: Iterable[Any], keywords: dict[str, Any]) -> Group:
    parts = [Member("", function, ("func",))]
    parts += [Member("", each, ("args", index)) for index, each in enumerate(args)]
    parts += [Member(f"{name}=", each) for name, each in keywords.items()]
    return Group("partial(", parts, ")")


def function(name: str, closure: dict[str, Any]) -> Group:
    parts = [
        Member(f"{variable}=", value, ("__closure__", index, "cell_contents"))
        for index, (variable, value) in enumerate(closure.items())
        if value is not structure.UNKNOWN
    ]
    return Group(f"<function {name}{' closing over ' * bool(parts)}", parts, ">")


def method(name: str, owner: Any) -> Group:
    return Group(f"<method {name} of ", [Member("", owner, ("__self__",))], ">")


def _plain(value: Any, kind: type) -> str | None:
    if issubclass(kind, torch.Tensor):
        with torch._C.DisableTorchFunction():
            if issubclass(kind, torch.nn.parameter.UninitializedTensorMixin) or value.is_nested:
                return f"{kind.__name__}(no fixed shape, dtype={value.dtype})"
            return tensor_text(kind, value, [str(size) for size in value.shape])
    if issubclass(kind, numpy.ndarray):
        plain = numpy.asarray(value)
        return tensor_text(numpy.ndarray, plain, [str(size) for size in plain.shape])
    if issubclass(kind, enum.Enum):
        return f"{kind.__name__}.{value._name_}"
    if kind in (str, bytes, bytearray):
        cut = f"... ({len(value)} long)" if len(value) > _LONGEST_TEXT else ""
        return repr(value[:_LONGEST_TEXT]) + cut
    if kind is int and value.bit_length() > 3 * _LONGEST_TEXT:
        return f"<int of {value.bit_length()} bits>"
    package = str(kind.__module__).partition(".")[0]
    is_numpy_scalar = package == "numpy" and issubclass(kind, numpy.number | numpy.bool_)
    if kind in _SHOWN_AS_IS or package in _SELF_DESCRIBING_PACKAGES or is_numpy_scalar:
        return repr(value)
    if issubclass(kind, numpy.dtype):
        return f"dtype({value.name})"
    for base in (str, int, float):
        if issubclass(kind, base):
            return f"{kind.__name__}({base.__repr__(value)[:_LONGEST_TEXT]})"
    return None


def _callable(value: Any, kind: type) -> str | Group | None:
    if issubclass(kind, type):
        return f"<class {value.__qualname__}>"
    if issubclass(kind, types.ModuleType):
        return f"<module {structure.real_fields(value).get('__name__')}>"
    if kind is types.FunctionType:
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        return function(value.__qualname__, {name: _cell_value(cell) for name, cell in cells})
    if kind is types.MethodType:
        inner = value.__func__
        return method(inner.__name__ if type(inner) is types.FunctionType else "?", value.__self__)
    if kind in (types.BuiltinFunctionType, types.MethodDescriptorType):
        owner = getattr(value, "__self__", None)
        if owner is None or issubclass(type(owner), types.ModuleType):
            return f"<function {value.__name__}>"
        return method(value.__name__, owner)
    if kind is functools.partial:
        return partial(value.func, value.args, value.keywords)
    if kind is types.GeneratorType:
        return f"<generator {value.__qualname__}>"
    return None


def _cell_value(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return structure.UNKNOWN


def _container(value: Any, kind: type) -> Group | None:
    if issubclass(kind, dict):
        base: Any = collections.OrderedDict if issubclass(kind, collections.OrderedDict) else dict
        return sequence(
            kind, itertools.starmap(KeyAndValue, base.items(value)), base.__len__(value)
        )
    if kind is slice:
        return Group(
            "slice(", [Member("", each) for each in (value.start, value.stop, value.step)], ")"
        )
    if issubclass(kind, BaseException):
        return Group(f"{kind.__name__}(", [Member("", each) for each in value.args], ")")
    for base in (*_SEQUENCES, type({}.keys()), type({}.values()), type({}.items())):
        if issubclass(kind, base):
            return sequence(kind, base.__iter__(value), base.__len__(value))
    return None


def _module_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """A module's tensors, children and settings, without its tables of hooks."""
    shown = {}
    for table in ("_parameters", "_buffers", "_modules"):
        if issubclass(type(fields.get(table)), dict):
            shown.update(fields[table])
    return shown | {
        name: value
        for name, value in fields.items()
        if name not in _MODULE_BOOKKEEPING and not name.startswith("_")
    }
