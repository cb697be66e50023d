"""The names of a program's modules, parameters and buffers."""

from __future__ import annotations

import inspect
import sys
import traceback
import weakref
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

import torch
from torch.nn import Module

from tensortap._core import lines
from tensortap._core.graph import UnusedNames

_WRAPPERS = {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
_PARALLEL = torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel


class Names:
    """Paths in the first model have no prefix. Anything else goes by the program's variable.

    It keeps nothing alive.
    """

    def __init__(self) -> None:
        self._paths: dict[int, tuple[weakref.ref[Any], str]] = {}  # of modules and loose tensors
        self._unused = UnusedNames((), second=2)
        self._has_model = False

    def path_of(self, owner: object) -> str | None:
        found = self._paths.get(id(owner))
        return found[1] or None if found else None

    def learn_module(self, module: Module) -> bool:
        """Name one that is being called, and all others in sight. Says if that was news."""
        if id(module) in self._paths or not _has_state(module):
            return False
        variables = dict(_variables(sys._getframe(1)))
        tops = {id(x): (name, x) for name, x in reversed(variables.items()) if _is(x, Module)}
        tops.setdefault(id(module), (type(module).__name__, module))
        inner = {id(x) for _, top in tops.values() for x in top.modules() if x is not top}
        outermost = [entry for key, entry in tops.items() if key not in inner]
        for name, top in sorted(outermost, key=lambda x: (module not in x[1].modules(), x[0])):
            if new := [x for x in _paths_in(top) if id(x[1]) not in self._paths]:
                is_model = not self._has_model and any(path for path, _ in new)
                self._has_model |= is_model
                prefix = "" if is_model else self._unused.unused(name)
                for path, each in new:
                    self._add(each, f"{prefix}.{path}".strip("."))
        return True

    def learn_tensors(self, tensors: list[torch.Tensor]) -> dict[int, str]:
        """The names of these by their ids, whether a module holds them or not."""
        known = {id(x): name for name, x in self.state().items()}
        if any(id(x) not in known for x in tensors):
            variables = dict(_variables(sys._getframe(1)))
            for module in [x for x in variables.values() if _is(x, Module)]:
                self.learn_module(module)
            known = {id(x): name for name, x in self.state().items()}
            loose = {id(x): name for name, x in reversed(variables.items())}
            for tensor in (x for x in tensors if id(x) not in known):
                known[id(tensor)] = self._unused.unused(loose.get(id(tensor), "parameter"))
                self._add(tensor, known[id(tensor)])
        return known

    def state(self) -> dict[str, torch.Tensor]:
        """Each parameter and buffer, under the first of its names."""
        found: dict[int, tuple[str, torch.Tensor]] = {}
        for reference, path in list(self._paths.values()):
            if isinstance(owner := reference(), Module):
                for key, tensor in (*owner._parameters.items(), *owner._buffers.items()):
                    if tensor is not None and not torch.nn.parameter.is_lazy(tensor):
                        found.setdefault(id(tensor), (f"{path}.{key}".lstrip("."), tensor))
            elif owner is not None:
                found.setdefault(id(owner), (path, owner))
        return dict(found.values())

    def _add(self, owner: object, path: str) -> None:
        key, paths = id(owner), self._paths
        paths[key] = weakref.ref(owner, lambda _: paths.pop(key, None)), path


def _is(value: object, kind: type) -> bool:
    """`isinstance` would ask a lazy proxy for its class, and so load it."""
    return issubclass(type(value), kind)


def _has_state(module: Module) -> bool:
    return any(x._parameters or x._buffers for x in module.modules())


def _paths_in(top: Module) -> Iterator[tuple[str, Module]]:
    """Without the wrappers, which one run may have and the other not."""
    paths: dict[str, list[str]] = {}
    modules = dict(top.named_modules())
    for path, module in modules.items():
        parent, _, last = path.rpartition(".")
        is_wrapped = last in _WRAPPERS or isinstance(modules.get(parent), _PARALLEL)
        paths[path] = [*paths.get(parent, ()), *[last] * (bool(last) and not is_wrapped)]
        yield ".".join(paths[path]), module


def _variables(innermost: FrameType) -> Iterator[tuple[str, Any]]:
    """The modules and tensors that the running functions, or their `self`, have by name."""
    for frame, _ in traceback.walk_stack(innermost):
        if not lines.is_plumbing(frame.f_code.co_filename):
            local = _locals(frame)
            attributes = inspect.getattr_static(local.get("self"), "__dict__", None)
            attributes = vars(local["self"]) if attributes is not None else {}
            for name, value in (*frame.f_globals.items(), *attributes.items(), *local.items()):
                if _is(value, Module) or _is(value, torch.Tensor):
                    yield name, value


def _locals(frame: FrameType) -> Mapping[str, object]:
    """Before Python 3.13 the frame keeps the dictionary, and with it each tensor of this moment."""
    kept = frame.f_locals
    found = dict(kept)
    is_snapshot = type(kept) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED
    if is_snapshot and sys.getrefcount(kept) <= 3:  # so the program has not taken `locals()`
        kept.clear()
    return found
