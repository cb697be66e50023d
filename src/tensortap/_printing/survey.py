"""Decide whether an object that existed before the call can be printed as it stands.

Dynamo applies changes to Python objects after the graph, and may apply changes to tensors at any
point in it. While the graph runs, only an object that neither touches is sure to be current.
"""

import dataclasses
import gc
import inspect
import io
import logging
import sys
import types
from typing import Any

import numpy
import torch

_OPAQUE = (
    *(type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType, types.CodeType),
    *(types.FrameType, logging.Logger, io.IOBase, str, bytes, int, float),
)
_TRUSTED_PACKAGES = sys.stdlib_module_names | {"torch", "numpy"}
_TEXT_METHODS = ("__repr__", "__str__", "__format__")


@dataclasses.dataclass
class Contents:
    """What a traced value holds, as far as printing it is concerned."""

    current: bool = True
    runs_user_code: bool = False


def survey(tx: Any, value: Any, read_by_user_code: bool = False) -> Contents:
    """Look at everything that `value` holds."""
    effects = tx.output.side_effects
    found, has_buffers = Contents(), False
    waiting, seen, kinds = [(value, False)], set(), set()
    while waiting:
        part, in_module = waiting.pop()
        kind = type(part)
        if id(part) in seen:
            continue
        seen.add(id(part))
        kinds.add(kind)
        if issubclass(kind, torch.Tensor | numpy.ndarray):
            # A module's text leaves out its tensors, unless the user wrote that text.
            found.current &= in_module
            has_buffers |= not issubclass(kind, torch.nn.Parameter)
        elif not issubclass(kind, _OPAQUE):
            found.current &= not (part in effects and effects.is_modified(effects[part]))
            in_module |= issubclass(kind, torch.nn.Module)
            waiting.extend((each, in_module) for each in gc.get_referents(part))
    found.runs_user_code = any(map(has_own_text, kinds))
    if has_buffers and (found.runs_user_code or read_by_user_code):
        found.current = False
    return found


def has_own_text(kind: type) -> bool:
    """Whether turning an instance into text runs code of the user's."""
    methods = (inspect.getattr_static(kind, name, None) for name in (*_TEXT_METHODS, "extra_repr"))
    return any(
        isinstance(method, types.FunctionType)
        and method.__globals__.get("__name__", "").partition(".")[0] not in _TRUSTED_PACKAGES
        for method in methods
    )


def shows_only_address(kind: type) -> bool:
    return all(getattr(kind, name) is getattr(object, name) for name in _TEXT_METHODS)
