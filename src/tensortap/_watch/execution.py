"""What a watch needs from the framework whose calls it follows."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Protocol

from tensortap._core.graph import Kernel
from tensortap._core.observer import Observer
from tensortap._core.outline import Outline
from tensortap._core.records import Value
from tensortap._core.results import Results
from tensortap._watch.first_fault import OpenSubject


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

    @property
    def kernel_as_model(self) -> Callable[[Kernel, Mapping[str, Value]], OpenSubject]:
        """What makes a model of one of its kernels, with copies of the inputs."""

    def reference(self) -> Results:
        """The results without the compiler, under their titles. Raises `NoReference`."""
