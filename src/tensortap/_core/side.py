"""The protocol of a model format: what a model takes, returns and computes."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from tensortap._core import arrays, decoders
from tensortap._core.dataflow import Dataflow
from tensortap._core.inputs import InputSpec
from tensortap._core.records import Value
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
    specs: Sequence[InputSpec] = ()  # where it declares them, and takes tokens

    @property
    def takes_tokens(self) -> bool:
        return any(name.endswith(decoders.IDS) for name in self.names)


@dataclass(frozen=True)
class Outcome:
    """What a call returned. A cache is apart from the other results."""

    results: Results
    cached: Results = field(default_factory=dict)
    cache: Mapping[str, Value] = field(default_factory=dict)  # the arguments that pass it on


class Narrowness(NamedTuple):
    """How many of a model's nodes are quantized, and how many hold or make half types."""

    quantized: int = 0
    half: int = 0


class Side(ABC):
    """A model as it is written, without a compiler. It runs as the reference of `check` does."""

    parameters: Parameters
    call: Call  # the current one, as this model takes it
    narrowness = Narrowness()
    is_causal = False  # a language model that says so
    drops_padding = False  # so its values have no rows for masked tokens
    pad_token = 0
    options: Mapping[str, Any] = MappingProxyType({})  # its back end's, which may shape its graph

    def __init__(self, model: object, title: str) -> None:
        self.model = model
        self.path = Path(model) if isinstance(model, str | os.PathLike) else None
        self.title = title
        self.notes: dict[str, None] = {}

    @abstractmethod
    def turn_to(self, call: Call) -> None:
        """Make a call the current one, with its arrays converted."""

    def fitted(self, name: str, value: Value, dtype: np.dtype[Any]) -> Value:
        """An export may take another width, as int32 for int64 or float16 for float32."""
        if not arrays.is_array(value):
            return value
        array, is_float = arrays.to_numpy(value), arrays.float_info(dtype) is not None
        if array.dtype == dtype or dtype.kind == "O" or is_float != arrays.is_inexact(array):
            return array
        with np.errstate(all="ignore"):
            cast = array.astype(dtype)
        if not (is_float or np.array_equal(cast, array)):
            return array
        self.notes[f"The input {name!r} was cast to {dtype.name} for {self.title}."] = None
        return cast

    def carry_out(self) -> None:  # noqa: B027
        """Keep the effects of the current call for the next. `rewind` puts the state back."""

    def advance(self, found: Results | None, with_cache: bool) -> Outcome:
        """Make the current call, and keep its effects. `found` has a back end's results for it."""
        found = self.results() if found is None else found
        takes = [name for name in self.parameters.names if decoders.is_cache(name)]
        is_decoder = self.parameters.takes_tokens
        cached = {name: x for name, x in found.items() if is_decoder and decoders.is_cache(name)}
        by_meaning = {decoders.meaning(name): x for name, x in cached.items()}
        cache = {name: by_meaning.get(decoders.meaning(name)) for name in takes}
        results = {name: x for name, x in found.items() if name not in cached}
        return Outcome(results, cached, {} if any(x is None for x in cache.values()) else cache)

    def rewind(self) -> None:  # noqa: B027
        """Undo the effects that were kept."""

    def cache_from(self, named: Mapping[str, Value]) -> Value:
        """For a model in Python, the cache that an export takes as these arrays."""
        raise NotImplementedError

    def leaves_of(self, name: str, cache: Value) -> Mapping[str, Value]:
        """For a model in Python, the arrays in a cache that it was given, as it is by now."""
        return {}

    def draws(self) -> bool:
        """Whether the current call's results depend on random numbers."""
        return False

    @abstractmethod
    def results(self) -> Results:
        """What the current call returns."""

    def returned(self, results: Results) -> Results:
        """Those among a back end's results that `results` has too."""
        return results

    @abstractmethod
    def dataflow(self) -> Dataflow: ...

    def save_with(self, weights: Mapping[str, Value], folder: Path) -> tuple[Path, str]:
        """Write a copy with some `rounded` weights in float, and say how a user would make it."""
        raise NotImplementedError

    def close(self) -> None:
        self.rewind()
