"""What a native function does, as far as its name tells. One that is not listed may do anything."""

from __future__ import annotations

import functools
import logging
import random
import types
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensortap._effects.places import CONTAINERS

_COMPUTING = {
    *("abc", "bisect", "builtins", "cmath", "collections", "contextvars", "decimal", "functools"),
    *("heapq", "itertools", "json", "math", "ml_dtypes", "numpy", "operator", "optree", "random"),
    *("re", "sre", "string", "struct", "torch", "types", "typing", "unicodedata", "weakref"),
}
_QUERIES = {
    *("_filters_mutated", "_getframe", "_getframemodulename", "_local", "allocate_lock", "audit"),
    *("exc_info", "exception", "fspath", "get_ident", "getpid", "getrecursionlimit", "intern"),
    *("is_finalizing", "lock", "rank", "RLock", "size"),
}
# Of the packages that compute.
_OUTSIDE = ("numpy.random", "torch._C._distributed")
_NOT_COMPUTING = {
    *("breakpoint", "dump", "input", "manual_seed", "print", "PyTorchFileWriter", "seed"),
    *("set_state", "tofile"),
}
_READING = {
    *("__class_getitem__", "__contains__", "__eq__", "__getattribute__", "__getitem__", "__iter__"),
    *("__len__", "__ne__", "__reduce__", "__reduce_ex__", "__repr__", "__reversed__", "copy"),
    *("count", "difference", "get", "getstate", "index", "intersection", "isdisjoint", "issubset"),
    *("issuperset", "items", "keys", "symmetric_difference", "union", "values"),
}
_WRITING = {
    *("_count_elements", "__setitem__", "delitem", "iadd", "iand", "iconcat", "imul", "ior"),
    "setitem",
}
_ASSIGNING = {"__delattr__", "__setattr__", "delattr", "setattr"}
_INSPECTING = {"callable", "getattr", "hasattr", "id", "isinstance", "type"}
_CALLING = {"accumulate", "call", "filter", "iter", "map", "reduce", "starmap"}
_LEVELS = ("critical", "debug", "error", "exception", "info", "log", "warn", "warning")
_OUTPUT = {
    id(function)
    for owner in (logging, logging.Logger, logging.LoggerAdapter)
    for function in (print, warnings.warn, *(getattr(owner, level, print) for level in _LEVELS))
}
_IN_PYTHON = (types.FunctionType, types.MethodType)


@dataclass(frozen=True)
class NativeCall:
    """A call of native code. The object that a method is bound to is its first argument."""

    module: str
    name: str
    arguments: Sequence[Any]
    is_method: bool = False

    def __str__(self) -> str:
        owner = type(self.arguments[0]).__name__ if self.is_method else self.package
        return f"{owner}.{self.name}".removeprefix("builtins.")

    @property
    def package(self) -> str:
        return self.module.partition(".")[0].lstrip("_")

    @property
    def only_computes(self) -> bool:
        """Whether it changes nothing but what it is given, and reads no clock or file."""
        is_locking = self.package == "thread" and self.name in ("__enter__", "__exit__")
        if self.name in _QUERIES or is_locking:
            return True
        is_outside = self.module.startswith(_OUTSIDE) or self.name in _NOT_COMPUTING
        return self.package in _COMPUTING and not is_outside

    @property
    def assigned(self) -> Sequence[Any]:
        """The object and the name of the attribute that it sets, if it does."""
        return self.arguments[:2] if self.name in _ASSIGNING else ()

    @property
    def written(self) -> Sequence[Any]:
        """The arguments whose contents it may change. Any array may be one that NumPy fills."""
        if self.package == "numpy":
            flat = (x for each in self.arguments for x in (each if type(each) is tuple else [each]))
            return [x for x in flat if isinstance(x, np.ndarray) and x.flags.writeable]
        first = self.arguments[:1]
        if self.is_method and isinstance(first[0], (*CONTAINERS, random.Random)):
            return () if self.name in _READING or self.assigned else first
        return first if self.name in _WRITING or self.name.startswith(("heap", "insort")) else ()

    @property
    def may_change_arguments(self) -> bool:
        return bool(self.written) or self.name in {*_WRITING, *_ASSIGNING, "next"}

    @property
    def consumed(self) -> Sequence[Any]:
        """The arguments that it may iterate over."""
        return () if self.name in _INSPECTING else self.arguments

    @property
    def called(self) -> Iterator[NativeCall]:
        """The native code that it is given to call, as `map` is."""
        given = self.arguments if self.name in _CALLING else ()
        return (native for each in given for native in natives_in(each, ()))


def is_output(callee: object) -> bool:
    """Whether it prints, logs or warns, and returns nothing."""
    return id(callee.__func__ if type(callee) is types.MethodType else callee) in _OUTPUT


def natives_in(callee: Any, arguments: Sequence[Any]) -> Iterator[NativeCall]:
    """The native code that a call starts with. What is written in Python can be followed."""
    kind = type(callee)
    if kind is types.FunctionType:
        return
    if kind is types.MethodType:
        yield from natives_in(callee.__func__, [callee.__self__, *arguments])
    elif issubclass(kind, functools.partial):
        yield from natives_in(callee.func, [*callee.args, *arguments, *callee.keywords.values()])
    elif issubclass(kind, type):
        for method in ("__new__", "__init__"):
            if type(getattr(callee, method)) not in _IN_PYTHON:
                home = _definer(callee, method)
                yield NativeCall(home.__module__, home.__name__, arguments)
    elif kind in (types.MethodDescriptorType, types.WrapperDescriptorType):
        yield NativeCall(
            callee.__objclass__.__module__, callee.__name__, arguments, bool(arguments)
        )
    elif kind is types.MethodWrapperType or (_is_builtin(kind) and not callee.__module__):
        owner = callee.__self__
        home = _definer(owner if isinstance(owner, type) else type(owner), callee.__name__)
        yield NativeCall(home.__module__, callee.__name__, [owner, *arguments], True)
    elif callable(callee) and type(kind.__call__) is not types.FunctionType:
        module = getattr(callee, "__module__", None) or kind.__module__
        yield NativeCall(module, getattr(callee, "__name__", kind.__name__), arguments)


def _is_builtin(kind: type) -> bool:
    return issubclass(kind, types.BuiltinFunctionType)


def _definer(kind: type, name: str) -> type:
    """`super` leads past what a subclass has written in Python."""
    having = (base for base in kind.__mro__ if name in vars(base))
    return next((x for x in having if not _is_python(vars(x)[name])), type)


def _is_python(method: Any) -> bool:
    return type(getattr(method, "__func__", method)) is types.FunctionType
