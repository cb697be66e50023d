"""How far the values of a run are from those of a reference run of the whole graph."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass

from tensortap._core import arrays
from tensortap._core.graph import Kernel, Operation
from tensortap._core.records import Value
from tensortap._core.replay import replay
from tensortap._numerics import measure
from tensortap._numerics.judge import Judgement, first_flip
from tensortap._observe.live import LiveValues


@dataclass(frozen=True)
class Accumulated:
    """The relative errors of one step's values."""

    errors: Mapping[str, float]
    # The operation whose discrete result the errors of the step's inputs have changed.
    flipped: Callable[[], Operation | None] = lambda: None


class ReferenceRun(ABC):
    """A reference run of the whole graph, to which each step's values are held in turn."""

    @abstractmethod
    def after(
        self, kernel: Kernel, inputs: Mapping[str, Value], judgement: Judgement
    ) -> Accumulated: ...

    def forget(self, names: Iterable[str]) -> None:  # noqa: B027
        """These are not read again, or are now the same in both runs."""


class Alongside(ReferenceRun):
    """One that goes along with the steps. `found` are the values with a finding."""

    def __init__(self, live: LiveValues, found: Container[str]) -> None:
        self._live, self._found = live, found
        self._values: dict[str, Value] = {}  # where they are not those of the real run

    def after(
        self, kernel: Kernel, inputs: Mapping[str, Value], judgement: Judgement
    ) -> Accumulated:
        operations, observed = kernel.operations, judgement.observed
        drifted = {name: self._values[name] for name in kernel.reads if name in self._values}
        run = replay(operations, {**inputs, **drifted}, observed) if drifted else judgement.native
        errors = {
            name: measure.relative_error(observed[name], run.values[name])
            for name in filter(run.computed, judgement.deviations)
        }
        for name, error in errors.items():
            if self._live.is_needed(name) and (error or name in self._found):
                self._values[name] = arrays.copy(run.values[name])
        if not drifted:
            return Accumulated(errors)
        return Accumulated(
            errors, lambda: first_flip(operations, judgement.native.in_full(operations), run.values)
        )

    def forget(self, names: Iterable[str]) -> None:
        for name in names:
            self._values.pop(name, None)


class Sampled(ReferenceRun):
    """One that is over, and of which a `measure.sample` of each value was kept."""

    def __init__(self, samples: Mapping[str, Value]) -> None:
        self._samples = samples

    def after(
        self, kernel: Kernel, inputs: Mapping[str, Value], judgement: Judgement
    ) -> Accumulated:
        errors = {
            name: measure.relative_error(measure.sample(judgement.observed[name]), kept)
            for name in judgement.deviations
            if (kept := self._samples.get(name)) is not None
        }

        def flipped() -> Operation | None:
            own = judgement.native.in_full(kernel.operations)
            names = own.keys() & kernel.producers.keys() & self._samples.keys()
            sampled = {name: measure.sample(own[name]) for name in names}
            return first_flip(kernel.operations, sampled, self._samples)

        return Accumulated(errors, flipped)
