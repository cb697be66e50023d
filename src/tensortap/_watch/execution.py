"""What a watch needs from the framework whose calls it follows."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from contextlib import AbstractContextManager
from typing import Protocol, TypeAlias

from tensortap._core.errors import Error
from tensortap._core.findings import Audit
from tensortap._core.observer import Observer
from tensortap._core.outline import Outline
from tensortap._core.results import Reference, Results
from tensortap._core.subject import Subject

OpenSubject: TypeAlias = Callable[[], AbstractContextManager[Subject]]


class NoReference(Error):
    """A graph cannot be run without the compiler. The message completes "..., since"."""


class Execution(Protocol):
    """One run of one compiled graph. What it saves for a backward pass is not a result."""

    @property
    def outline(self) -> Outline: ...

    @property
    def forward(self) -> Outline | None:
        """For a backward graph, the graph that it belongs to."""

    def keep_inputs(self) -> None:
        """Call before `run`, to allow `rerun` and `reference` after it."""

    def run(self, observer: Observer | None) -> Results:
        """The real run, which happens exactly once."""

    def rerun(self, observer: Observer) -> None:
        """Run a repeatable graph again, with the same random numbers and no trace left."""

    def facts(self) -> Results:
        """What there is to compare beside the arrays that `run` returned."""

    def reference(self) -> Reference:
        """The results without the compiler, under their titles. Raises `NoReference`."""

    def earlier_stages(self, reference: Reference, wrong: Collection[str]) -> Iterable[Audit]:
        """As those of a `Subject`."""

    def keep_call(self) -> OpenSubject:
        """The graph as a model of its own, with copies of its inputs. Raises `NoReference`."""
