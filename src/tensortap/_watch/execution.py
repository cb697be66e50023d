"""What a watch needs from the framework whose calls it follows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

from tensortap._core.observer import Observer
from tensortap._core.outline import Outline
from tensortap._core.results import Results


class Execution(Protocol):
    """One run of one compiled graph. What it saves for a backward pass is not a result."""

    @property
    def outline(self) -> Outline: ...

    def keep_inputs(self) -> None:
        """Call before `run`, to allow `rerun` and `reference` after it."""

    def run(self, observer: Observer | None) -> Results:
        """The real run, which happens exactly once."""

    @property
    def rerun(self) -> Callable[[Observer | None], Results] | None:
        """What runs a repeatable graph again, with the same random numbers and no trace left."""

    def reference(self) -> Results:
        """The results without the compiler, under their titles. Raises `NoReference`."""
