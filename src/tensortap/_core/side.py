"""The protocol of a model format: what a model takes, returns and computes."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tensortap._core.dataflow import Dataflow
from tensortap._core.results import Results
from tensortap._core.subject import Call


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
    """A model as it is written, without a compiler. It runs as the reference of `check` does."""

    parameters: Parameters
    call: Call  # the current one, as this model takes it
    narrowness = Narrowness()

    def __init__(self, model: object, title: str) -> None:
        self.model = model
        self.path = Path(model) if isinstance(model, str | os.PathLike) else None
        self.title = title
        self.notes: dict[str, None] = {}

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

    def returned(self, results: Results) -> Results:
        """Those among a back end's results that `results` has too."""
        return results

    @abstractmethod
    def dataflow(self) -> Dataflow: ...

    def close(self) -> None:  # noqa: B027
        pass
