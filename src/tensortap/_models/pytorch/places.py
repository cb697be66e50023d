"""Where in the model the running operator is, in its own Python or in a graph that we interpret."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch

from tensortap._core import lines
from tensortap._core.records import Line, Phase
from tensortap._models.pytorch.origins import ModulePaths, lines_of

running_node: ContextVar[torch.fx.Node | None] = ContextVar("running_node", default=None)
# The frame that called the model, and the node of the user's backward pass that it runs under.
_caller: ContextVar[tuple[FrameType | None, Any]] = ContextVar("caller", default=(None, None))


@dataclass(frozen=True)
class Place:
    """Where in the model an operator runs. A gradient has the place of its forward operator."""

    lines: tuple[Line, ...] = ()
    module: str | None = None
    phase: Phase = "forward"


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


def here(paths: ModulePaths) -> Place:
    if (node := running_node.get()) is not None:
        return Place(lines_of(node), paths.of(node))
    frames = list(_model_frames())
    stack = lines.from_stack(Line(frame.f_code.co_filename, frame.f_lineno) for frame in frames)
    calls = (frame for frame in frames if frame.f_code.co_name == "_call_impl")
    module = next((frame.f_locals.get("self") for frame in calls), None)
    return Place(stack, paths.of_module(module))


def _model_frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame is not _caller.get()[0]:
        yield frame
        frame = frame.f_back
