"""What a run of a model gives, and the reference that it is held to."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from tensortap._core.arrays import Array
from tensortap._core.errors import Error, first_line
from tensortap._core.findings import Audit
from tensortap._core.precision import operand_roundoff
from tensortap._core.records import Value

# Outputs, mutated inputs and state, and gradients, under names fit to print ("output[1]").
# Each is an array or a `Fact`.
Results: TypeAlias = Mapping[str, Value]


class NoReference(Error):
    """A program's call cannot be made again in eager. The message completes "..., since it"."""


@dataclass(frozen=True)
class Fact:
    """A result that is not an array, such as a `None` or the type of a container, as text."""

    text: str
    # The array that it describes, as for the memory that an output shares.
    about: str | None = field(default=None, compare=False)
    # A difference in it earns a warning, and does not decide the verdict.
    is_minor: bool = field(default=False, compare=False)


@dataclass(frozen=True, eq=False)
class Reference:
    """The right results for one compiled run, and how far they can be trusted."""

    name: str  # as in "eager PyTorch"
    results: Results
    # Runs it once more; given true, in float64. Draws that are not shared come out differently.
    run: Callable[[bool], Results]
    # Runs it once more with other roundings for each trial, if that can be done.
    jittered: Callable[[int], Results] = lambda trial: {}
    # It took over the compiled run's random numbers, which are not those it would have drawn.
    shares_draws: bool = False
    # Which random numbers the two runs could not share. Completes "..., since".
    unshared: str | None = None
    # Why it has no results, though the steps have references of their own. Completes "..., since".
    lacking: str | None = None
    # For some results, the elements that the model never wrote and that have no right value.
    unwritten: Mapping[str, Array] = field(default_factory=dict)
    # The results that the compiled program keeps to itself, and that are not compared.
    is_hidden: Callable[[str, Value], bool] = lambda name, value: False
    # The roundoff of the coarsest dtype that it computes in, where that is known.
    coarsest: float = 0.0
    # The roundoff to which a setting lets either side cut float32 operands, as for TF32.
    reduced: float = 0.0
    # What is held to it is the same model, compiled, and not another model or run.
    is_compiled: bool = True
    warnings: list[str] = field(default_factory=list)

    def with_declared_precision(self, audits: Iterable[Audit]) -> Reference:
        """A copy that allows the coarsest rounding that a step has declared."""
        declared = operand_roundoff(each for audit in audits for each in audit.reduced)
        return replace(self, reduced=declared) if declared > self.reduced else self

    @functools.cached_property
    def exact(self) -> Results:
        """The results in float64; none at all where the model does not run in it."""
        try:
            return self.run(True)
        except Error as error:
            self.warnings.append(f"There was no float64 run to compare with: {first_line(error)}")
            return {}
