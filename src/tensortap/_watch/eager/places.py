"""Where in the program an operator runs, found quickly enough to ask for each."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from tensortap._core import lines
from tensortap._core.records import Line
from tensortap._models.pytorch.origins import CallSite
from tensortap._watch.eager.names import Names
from tensortap._watch.script import Script

_MODULE_CALL = torch.nn.Module._call_impl.__code__
_RUNS_SCRIPT = Script.run.__code__
_NOWHERE = CallSite()
_MOST_NODES = 1 << 18  # whose forward operators are remembered


class CallPlaces:
    """The places of one process. `on_call` gets each outermost call of a module, and its frame."""

    def __init__(self, names: Names, on_call: Callable[[torch.nn.Module, FrameType], None]) -> None:
        self._names, self._on_call = names, on_call
        self._is_own: dict[str, bool] = {}  # for each file
        self._places: dict[tuple[Any, ...], CallSite] = {}
        self._codes: list[object] = []  # whose ids are in those keys
        # By the sequence number of their autograd nodes: the latest, and those before them.
        self._forward: dict[int, CallSite] = {}
        self._older: dict[int, CallSite] = {}

    def here(self, node: Any = None) -> CallSite:
        """Under a `node` of a backward pass, the place of its forward operator comes first."""
        is_own, key, frames = self._is_own, list[Any](), []
        inner = outer = None
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and (code := frame.f_code) is not _RUNS_SCRIPT:
            if code is _MODULE_CALL:
                inner, outer = inner or frame, frame
            elif (own := is_own.get(code.co_filename)) is None:
                is_own[code.co_filename] = not lines.is_plumbing(code.co_filename)
                continue
            elif own:
                key += id(code), frame.f_lasti
                frames.append(frame)
            frame = frame.f_back
        if outer and node is None and outer.f_trace_lines:
            outer.f_trace_lines = False  # a mark, since keeping the frame would keep its tensors
            self._on_call(outer.f_locals["self"], outer)
        module = self._names.path_of(inner.f_locals["self"]) if inner else None
        origin = None if node is None else self._origin(node._sequence_nr())
        place = self._places.get(whole := (*key, module, id(origin)))
        if place is None:
            self._codes += (x.f_code for x in frames)
            stack = lines.from_stack(Line(x.f_code.co_filename, x.f_lineno) for x in frames)
            place = self._places[whole] = _joined(CallSite(stack, module), origin)
        if node is None:
            self._note(place)
        return place

    def _origin(self, number: int) -> CallSite:
        return self._forward.get(number) or self._older.get(number) or _NOWHERE

    def _note(self, place: CallSite) -> None:
        self._forward.setdefault(torch.autograd._get_sequence_nr() - 1, place)
        if len(self._forward) > _MOST_NODES:
            self.forget()

    def forget(self) -> None:
        """Let go of the forward operators from before the last call of this."""
        if self._forward:
            self._older, self._forward = self._forward, {}


def is_inside(caller: FrameType, is_straight: bool = False) -> bool:
    """Whether a frame is running. If it `is_straight`, with only PyTorch's own code since."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame is not caller:
        if is_straight and not lines.is_plumbing(frame.f_code.co_filename):
            return False
        frame = frame.f_back
    return frame is caller


def outermost_call() -> FrameType | None:
    """The frame of the outermost module that is being called."""
    frames = [x for x, _ in traceback.walk_stack(sys._getframe()) if x.f_code is _MODULE_CALL]
    return frames[-1] if frames else None


def _joined(here: CallSite, origin: CallSite | None) -> CallSite:
    if origin is None:
        return here
    stack = tuple(dict.fromkeys([*origin.lines, *here.lines]))
    return CallSite(stack, origin.module, "backward")
