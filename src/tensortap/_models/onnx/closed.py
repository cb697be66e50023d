"""A graph under a compiler that cannot be opened between its kernels."""

from __future__ import annotations

import functools
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Protocol

from tensortap._core import arrays
from tensortap._core.crashes import native
from tensortap._core.graph import Source
from tensortap._core.model import Executable, Feed, Outputs
from tensortap._core.observer import Observer
from tensortap._core.records import Value
from tensortap._numerics.pairing import Boundaries


class ClosedGraph(Protocol):
    """What such a compiler is given: an ONNX model, or one in a format of its own."""

    output_names: tuple[str, ...]

    @property
    def source(self) -> Source: ...

    def with_defaults(self, feed: Feed) -> dict[str, Value]:
        """All that the operations read from outside."""


class ClosedExecutable(Executable):
    """Its steps are seen in a copy that also returns the values between them."""

    _boundaries: Boundaries | None = None

    @property
    @abstractmethod
    def graph(self) -> ClosedGraph: ...

    @abstractmethod
    def steps(self) -> Sequence[Sequence[str]]:
        """The values that each step leaves for later ones, in order. Outputs may be left out."""

    @abstractmethod
    def with_outputs(self, added: Sequence[str]) -> Callable[[Feed], Outputs]:
        """Compile the model with those values as further outputs."""

    @functools.cached_property
    def _steps(self) -> Sequence[Sequence[str]]:
        return [*self.steps(), self.graph.output_names]

    @functools.cached_property
    def _added(self) -> list[str]:
        shown = dict.fromkeys(name for step in self._steps for name in step)
        return [name for name in shown if name not in self.graph.output_names]

    @property
    def stand_in(self) -> str | None:
        return "a copy with more outputs" if self._added else None

    @functools.cached_property
    def _run_copy(self) -> Callable[[Feed], Outputs]:
        return self.with_outputs(self._added) if self._added else self.plain

    def observed(self, feed: Feed, observer: Observer) -> Outputs:
        values, graph = native.run(lambda: self._run_copy(feed)), self.graph
        self._boundaries = self._boundaries or self._between(self._steps, values)
        self._boundaries.report(graph.with_defaults(feed), values, observer)
        return {name: values[name] for name in graph.output_names}

    def as_one_step(self, feed: Feed, observer: Observer) -> None:
        values, graph = self.plain(feed), self.graph
        self._between([graph.output_names], values).report(
            graph.with_defaults(feed), values, observer
        )

    def _between(self, steps: Sequence[Sequence[str]], values: Outputs) -> Boundaries:
        """A sequence or a map is judged through the tensors that are taken from it."""
        tensors = ([name for name in step if arrays.is_array(values[name])] for step in steps)
        return Boundaries(self.graph.source, tensors, self.compiler.precision)
