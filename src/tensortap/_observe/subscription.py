"""What a user asked to be told about a run."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence

from tensortap._core.errors import Error
from tensortap._core.observer import Observer
from tensortap._core.records import Event, Value
from tensortap._observe.select import Selection
from tensortap._observe.stream import Stream


class Subscription:
    def __init__(
        self,
        callback: Callable[[str, Value], object] | None,
        on_event: Callable[[Event], object] | None,
        select: str | Sequence[str] | None,
        include_fused: bool = False,
        copy: bool = True,
    ) -> None:
        for name, function in [("callback", callback), ("on_event", on_event)]:
            if function is not None and not callable(function):
                raise Error(f"{name} must be a function, not {type(function).__name__}.")
        self.selection = None if select is None else Selection(select)
        self._callback = callback
        self._on_event = on_event
        self._include_fused = include_fused
        self._copy = copy

    def observer(self, call: int, rank: int = 0) -> Observer:
        if self._callback is None and self._on_event is None:
            return Observer()
        return Stream(
            self._on_event,
            lambda gap: warnings.warn(str(gap), stacklevel=2),
            callback=self._callback,
            wanted=self.selection.matches if self.selection else None,
            include_fused=self._include_fused,
            copy=self._copy,
            call=call,
            rank=rank,
        )
