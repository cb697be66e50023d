"""What a comparison needs of a model, whatever its format."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tensortap._core import arrays, registry
from tensortap._core.dataflow import Dataflow
from tensortap._core.results import Results
from tensortap._core.subject import Call
from tensortap._pipeline.choice import format_of, refuse_package
from tensortap._report.about import title_of


@dataclass(frozen=True)
class Parameters:
    """The inputs that a model takes, in order."""

    names: Sequence[str]
    required: Collection[str]
    is_python: bool = False  # it takes nested inputs, and such as are not arrays
    positional: int = 0  # how many may go by position
    more_by_position: bool = False
    more_by_name: bool = False


class Narrowness(NamedTuple):
    """How many of a model's nodes are quantized, and how many hold or make half types."""

    quantized: int = 0
    half: int = 0


class Side(ABC):
    """One of the two models. It runs as the reference of `check` does."""

    parameters: Parameters
    call: Call  # the current one, as this model takes it
    narrowness = Narrowness()

    def __init__(self, model: object) -> None:
        self.model = model
        self.path = Path(model) if isinstance(model, str | os.PathLike) else None
        self.title = title_of(model)
        self.notes: dict[str, None] = {}

    @staticmethod
    def of(model: object) -> Side:
        refuse_package(model)
        side: Side = registry.load(registry.SIDES[format_of(model)])(model)
        return side

    @abstractmethod
    def turn_to(self, call: Call) -> None:
        """Make a call the current one, with its arrays converted."""

    def carry_out(self) -> None:  # noqa: B027
        """Keep the effects of the current call for the next. `close` puts the state back."""

    def draws(self) -> bool:
        """Whether the current call uses random numbers."""
        return False

    @abstractmethod
    def results(self) -> Results:
        """What the current call returns."""

    @abstractmethod
    def dataflow(self) -> Dataflow: ...

    def close(self) -> None:  # noqa: B027
        pass


def returned(results: Results) -> Results:
    """Those of a PyTorch model, without its state, which two models need not hold alike."""
    named = (name for name in results if name.partition("[")[0].partition(".")[0] == "output")
    return {
        name: arrays.to_numpy(results[name]) for name in named if arrays.is_array(results[name])
    }
