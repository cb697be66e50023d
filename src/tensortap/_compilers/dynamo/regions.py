"""Regions: parts of Dynamo's cache, each with its own entries and its own recompile limit."""

from __future__ import annotations

import dataclasses
import types
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch._dynamo import convert_frame, eval_frame, guards

from tensortap._torch import compat

# Compiles a frame, given the cache entries of its code and the state that Dynamo keeps with it.
Convert = Callable[[Any, Any, Any], Any]


class _Native:
    """One of Dynamo's own regions, which it has from torch 2.13."""

    def __init__(self) -> None:
        compat.require("regions")
        self._number = next(eval_frame._next_isolate_recompiles_id)

    @staticmethod
    def of_user() -> int:
        """The region of the compiled function that is being called."""
        number: int = eval_frame.set_eval_frame_isolate_recompiles_id(-1)
        eval_frame.set_eval_frame_isolate_recompiles_id(number)
        return number

    def enter(self) -> None:
        eval_frame.set_eval_frame_isolate_recompiles_id(self._number)  # the caller restores it

    def compile(self, convert: Convert, frame: Any, entries: Any, state: Any) -> Any:
        return convert(frame, entries, state)

    def close(self) -> None:
        """Dynamo can forget only all of a function's code, or none."""
        _closed.add(self._number)
        entries = eval_frame._get_cache_entries_for_region
        for code in _compiled_codes():
            total = eval_frame._get_total_cache_entry_count(code)
            is_ours = total and entries(code, self._number)
            if is_ours and sum(len(entries(code, number)) for number in _closed) == total:
                eval_frame.reset_code(code)


class _Marked:
    """A region for older releases, where all entries of a function share one list and one limit.

    Dynamo does not count an entry that was made for another object than the frame has. Each of
    ours names such an object, except while its own region compiles.
    """

    def __init__(self) -> None:
        compat.require("marked regions")
        self._exhausted: weakref.WeakKeyDictionary[types.CodeType, Any]
        self._exhausted = weakref.WeakKeyDictionary()

    @staticmethod
    def of_user() -> int:
        return -1

    def enter(self) -> None:
        """An entry is used only by the back end that made it."""

    def _mark(self) -> object:
        return None if _compiling.get() is self else self

    def _owns(self, entry: Any) -> bool:
        return bool(entry.guard_manager.id_matched_objs.get(_MARK) == self._mark)

    def compile(self, convert: Convert, frame: Any, entries: Any, state: Any) -> Any:
        if frame.f_code in self._exhausted:
            return self._exhausted[frame.f_code]
        own = None
        for entry in filter(self._owns, reversed(_entries_of(frame.f_code))):
            fields = {x: getattr(entry, x) for x in ("code", "compile_id", "guard_manager")}
            own = types.SimpleNamespace(**fields, next=own)
        token = _compiling.set(self)
        # As later releases do. Else other threads take our tracing for their own, and raise.
        flagged = compat.patched(torch.compiler, "_is_compiling_flag", lambda _: True)
        try:
            with convert_frame.compile_lock, flagged:
                result = convert(frame, own, state)
        finally:
            _compiling.reset(token)
        if result.guarded_code:
            result.guarded_code.guard_manager.id_matched_objs[_MARK] = self._mark
        elif result.frame_exec_strategy.cur_action == compat.FrameAction.RUN_ONLY:
            # Our limit is reached, which must not stop the user's compiles of this function.
            result = dataclasses.replace(result, apply_to_code=False)
            self._exhausted[frame.f_code] = result
        return result

    def close(self) -> None:
        for code in _compiled_codes():
            entries = _entries_of(code)
            own = list(filter(self._owns, entries))
            if own and all(self._owns(entry) or _is_dropped(entry) for entry in entries):
                eval_frame.reset_code(code)
                continue
            for entry in own:  # a function past its limit would run the code of any back end
                dropped = guards.DeletedGuardManagerWrapper(_DROPPED)
                dropped.id_matched_objs[_MARK] = lambda: _DROPPED
                entry.guard_manager.extra_state.invalidate(entry, dropped)


_MARK = "<tensortap>"
_DROPPED = "tensortap no longer needs this entry"
_compiling: ContextVar[_Marked | None] = ContextVar("compiling", default=None)
_closed: set[int] = set()

Region = _Native if compat.has("regions") else _Marked


def _compiled_codes() -> Iterator[types.CodeType]:
    return filter(None, (reference() for reference in convert_frame.input_codes.seen))


def _entries_of(code: types.CodeType) -> list[Any]:
    return list(eval_frame._debug_get_cache_entry_list(code))


def _is_dropped(entry: Any) -> bool:
    return isinstance(entry.guard_manager, guards.DeletedGuardManagerWrapper)
