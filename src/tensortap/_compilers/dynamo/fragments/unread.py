"""Leaving out of a reproducer the settings that it does not read, such as a key in a config.

A setting is an attribute or an entry of an input, or a string in the user's definitions. It goes if
the code does not name it, and eager gives the same results without it.
"""

from __future__ import annotations

import ast
import collections
import contextlib
import copy
import enum
import types
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, TypeVar

import torch

from tensortap._compilers.dynamo.fragments.definitions import STANDS_ALONE

_Setting = TypeVar("_Setting")
_MOST_TRIALS = 200
_CALLED_BY_TORCH = ("model", "forward", "backward", "setup_context", "jvp", "vmap")
_NOT_CALLED = ("__init__", "__post_init__", "__repr__", "__str__")
_SHARED = (type, enum.Enum, types.ModuleType, types.FunctionType, types.BuiltinFunctionType)


def without_attributes(
    inputs: Any, definitions: Sequence[str], is_harmless: Callable[[Any], bool]
) -> Any:
    """`inputs` without what the function `model` of `definitions` can do without."""
    named = _words(_called([ast.parse(text) for text in definitions]))
    survey = _Pruner(named, ())
    survey.copy(inputs)
    # Text first, since that is what may be secret.
    groups = [[x for x, is_text in survey.met.items() if is_text == kind] for kind in (True, False)]
    gone = _dispensable(groups, lambda names: is_harmless(_Pruner(named, names).copy(inputs)))
    return _Pruner(named, gone).copy(inputs) if gone else inputs


def without_strings(
    definitions: Sequence[str], is_harmless: Callable[[Sequence[str]], bool]
) -> Sequence[str]:
    """`definitions` with those strings emptied that nothing reads, outside the code that runs."""
    trees = [ast.parse(text) for text in definitions]
    called = _called(trees)
    strings = {node: node.value for tree in trees for node in _strings_in(tree, called)}

    def emptied(chosen: Collection[ast.Constant]) -> list[str]:
        for node, text in strings.items():
            node.value = type(text)() if node in chosen else text
        return [ast.unparse(tree) for tree in trees]

    gone = _dispensable([list(strings)], lambda chosen: is_harmless(emptied(chosen)))
    return emptied(gone) if gone else definitions


def _dispensable(
    groups: list[list[_Setting]], can_go: Callable[[set[_Setting]], bool]
) -> set[_Setting]:
    gone: set[_Setting] = set()
    pending = collections.deque(filter(None, groups))
    for _ in range(_MOST_TRIALS):
        if not pending:
            break
        group = pending.popleft()
        if can_go(gone.union(group)):
            gone.update(group)
        elif half := len(group) // 2:
            pending.extendleft([group[half:], group[:half]])
    return gone


def _called(trees: Sequence[ast.AST]) -> list[ast.FunctionDef]:
    """The functions and methods that `model` may call, as far as their names tell."""
    functions = [x for tree in trees for x in ast.walk(tree) if isinstance(x, ast.FunctionDef)]
    special = {x.name for x in functions if x.name.startswith("__")}.difference(_NOT_CALLED)
    names, called = {*_CALLED_BY_TORCH, *special}, list[ast.FunctionDef]()
    while more := [x for x in functions if x.name in names and x not in called]:
        called += more
        names |= _words(more) | {x.id for f in more for x in ast.walk(f) if isinstance(x, ast.Name)}
    return called


def _words(functions: Sequence[ast.FunctionDef]) -> set[str]:
    nodes = [node for function in functions for node in ast.walk(function)]
    texts = {x.value for x in nodes if isinstance(x, ast.Constant) and isinstance(x.value, str)}
    return texts | {x.attr for x in nodes if isinstance(x, ast.Attribute)}


def _strings_in(node: ast.AST, called: Collection[ast.AST]) -> Iterator[ast.Constant]:
    if isinstance(node, ast.Constant) and isinstance(node.value, str | bytes) and node.value:
        yield node
    is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    if node not in called and not is_docstring:
        names = [*getattr(node, "keys", ()), *getattr(node, "decorator_list", ())]
        for child in (x for x in ast.iter_child_nodes(node) if x not in names):
            yield from _strings_in(child, called)


class _Pruner:
    """A maker of copies without the attributes and entries in `gone`. They share the tensors."""

    def __init__(self, named: Collection[str], gone: Collection[str]) -> None:
        self.met: dict[str, bool] = {}  # the names that might go, and whether one holds text
        self._named, self._gone = named, gone
        self._copies: dict[int, tuple[Any, Any]] = {}

    def copy(self, value: Any, kept: Collection[str] = ()) -> Any:
        if id(value) in self._copies:
            return self._copies[id(value)][1]
        if isinstance(value, types.MethodType):
            return types.MethodType(value.__func__, self.copy(value.__self__))
        if isinstance(value, tuple) and hasattr(value, "_make"):
            fields = zip(value._fields, value, strict=True)  # type: ignore[attr-defined]
            return value._make(self.copy(x) if self._stays(k, x) else None for k, x in fields)
        if type(value) is tuple:
            return tuple(map(self.copy, value))
        attributes = _attributes(value)
        if not (attributes or isinstance(value, dict | list)):
            return value
        twin = _shallow(value)
        self._copies[id(value)] = value, twin
        own = _read_by_library(type(value))
        for name, item in attributes.items():
            if self._stays(name, item, own):
                is_table = name in ("_parameters", "_buffers", "_modules")
                object.__setattr__(twin, name, self.copy(item, own if is_table else ()))
            elif name in getattr(twin, "__dict__", ()):
                del vars(twin)[name]
            else:  # a slot, which may be pickled whether it is filled or not
                object.__setattr__(twin, name, None)
        if isinstance(value, list):
            twin[:] = map(self.copy, value)
        for key, item in value.items() if isinstance(value, dict) else ():
            base: Any = collections.OrderedDict if hasattr(twin, "move_to_end") else dict
            if self._stays(key, item, kept):
                base.__setitem__(twin, key, self.copy(item))
            else:
                base.pop(twin, key, None)
        return twin

    def _stays(self, name: Any, item: Any, kept: Collection[str] = ()) -> bool:
        if not isinstance(name, str) or name.isdigit() or name in self._named or name in kept:
            return True
        self.met[name] = self.met.get(name, False) or isinstance(item, str | bytes)
        return name not in self._gone


def _attributes(value: Any) -> dict[str, Any]:
    if isinstance(value, torch.Tensor):  # the compiler reads its own marks, and a subclass's state
        is_plain = type(value) in (torch.Tensor, torch.nn.Parameter)
        return {k: x for k, x in vars(value).items() if is_plain and not k.startswith("_")}
    if isinstance(value, _SHARED) or _is_opaque(type(value)):
        return {}
    found = dict(getattr(value, "__dict__", {}))
    for name, slot in (x for kind in type(value).__mro__ for x in vars(kind).items()):
        if isinstance(slot, types.MemberDescriptorType) and "__slots__" in vars(slot.__objclass__):
            with contextlib.suppress(AttributeError):  # it is empty
                found[name] = slot.__get__(value)
    return found


def _is_opaque(kind: type) -> bool:
    """Whether it is a library's own, other than those in which users keep their settings."""
    holds_settings = kind.__name__ in ("Namespace", "SimpleNamespace", "UserDict", "OrderedDict")
    is_librarys = kind.__module__.partition(".")[0] in STANDS_ALONE
    return is_librarys and not (holds_settings or issubclass(kind, torch.nn.Module))


def _shallow(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        twin = value.detach().requires_grad_(value.requires_grad)
        if isinstance(value, torch.nn.Parameter):
            twin = torch.nn.Parameter(twin, value.requires_grad)
        vars(twin).update(vars(value))
        return twin
    return copy.copy(value)


def _read_by_library(kind: type) -> set[str]:
    """What torch's own methods of a module name. The compiler may read more of it than eager."""
    bases = (x for x in kind.__mro__ if x.__module__.startswith("torch."))
    methods = (x for base in bases for x in vars(base).values() if hasattr(x, "__code__"))
    names = (name for x in methods for name in (*x.__code__.co_names, *x.__code__.co_consts))
    return {x for x in names if isinstance(x, str)}
