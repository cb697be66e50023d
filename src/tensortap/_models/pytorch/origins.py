"""Where in the model an FX node or a running operator is: its source lines and its module."""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch

from tensortap._core import lines
from tensortap._core.records import Line, Phase

_TABLES = {"_modules", "_parameters", "_buffers", "__dict__", "_orig_mod", "getattr"}
running_node: ContextVar[torch.fx.Node | None] = ContextVar("running_node", default=None)
# The frame that called the model, and the node of the user's backward pass that it runs under.
_caller: ContextVar[tuple[FrameType | None, Any]] = ContextVar("caller", default=(None, None))


def lines_of(node: torch.fx.Node) -> tuple[Line, ...]:
    return lines.parse_stack(node.meta.get("stack_trace"))


def own_lines_of(node: torch.fx.Node) -> frozenset[Line]:
    """Without PyTorch's own lines, which differ between eager's stack and the compiler's."""
    return frozenset(line for line in lines_of(node) if not lines.is_plumbing(line.file))


def phase_of(node: torch.fx.Node) -> Phase:
    return "backward" if node.meta.get("partitioner_tag") == "is_backward" else "forward"


def dotted(source: str) -> str:
    """Dynamo's `L['self']._modules['fc']` as `fc`."""
    words = [word for word in re.findall(r"\w+", source) if word not in _TABLES]
    if source.startswith(("L[", "G[", "getattr(")):
        words = words[1:]
    return ".".join(words[1:] if words[:1] == ["self"] else words)


class ModulePaths:
    """Paths from the model's root, which a graph that starts inside a submodule does not know."""

    def __init__(self, root: Any = None, current: Any = None) -> None:
        root = getattr(root, "__self__", root)
        modules = root.named_modules() if isinstance(root, torch.nn.Module) else ()
        self._by_id = {str(id(module)): path for path, module in modules}
        self._outside_any = self._by_id.get(str(id(current)))

    def of_module(self, module: Any) -> str | None:
        return self._by_id.get(str(id(module))) or None

    def of(self, node: torch.fx.Node) -> str | None:
        stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack")
        # A module among a library's globals has no path in the model.
        entries = [item for item in (stack or {}).items() if "__import_" not in str(item)]
        if not entries:
            return self._outside_any or None
        key, entry = entries[-1]
        source = entry[0] if isinstance(entry, tuple | list) else key
        return self._by_id.get(key.partition("@")[0], dotted(source)) or None


@dataclass(frozen=True)
class CallSite:
    """Where in the model an operator runs. A gradient has the place of its forward operator."""

    lines: tuple[Line, ...] = ()
    module: str | None = None
    phase: Phase = "forward"
    innermost: Line | None = None  # of `lines`, which has the user's first


@contextlib.contextmanager
def model_called_from(frame: FrameType) -> Iterator[None]:
    """Nothing from `frame` outward is a part of the model."""
    token = _caller.set((frame, torch._C._current_autograd_node()))
    try:
        yield
    finally:
        _caller.reset(token)


def autograd_node() -> Any:
    """The node of the model's backward pass that is running, if one is."""
    node = torch._C._current_autograd_node()
    return None if node is _caller.get()[1] else node


def here(paths: ModulePaths) -> CallSite:
    if (node := running_node.get()) is not None:
        return CallSite(lines_of(node), paths.of(node))
    frames = list(_model_frames())
    # PyTorch's private modules wrap our own look at the operator. Its layers are public.
    public = (x for x in frames if not str(x.f_globals.get("__name__")).startswith("torch._"))
    stack = [Line(frame.f_code.co_filename, frame.f_lineno) for frame in public]
    shown = lines.from_stack(stack)
    calls = (frame for frame in frames if frame.f_code.co_name == "_call_impl")
    # A module among a library's globals has no path in the model.
    modules = (paths.of_module(frame.f_locals.get("self")) for frame in calls)
    innermost = next((line for line in stack if line in shown), None)
    return CallSite(shown, next(filter(None, modules), None), innermost=innermost)


def _model_frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame is not _caller.get()[0]:
        yield frame
        frame = frame.f_back
