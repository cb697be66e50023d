"""One call of a model as its reference makes it: operations that can be run again."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, TypeAlias

import numpy as np

from tensortap._core import arrays
from tensortap._core.errors import Error, first_line, is_out_of_memory
from tensortap._core.graph import Operation, Precision, Source, full_precision
from tensortap._core.levels import OnLevels, RoundedWeight
from tensortap._core.records import Value
from tensortap._core.replay import Runner


class OperationFailed(Error):
    """An operation of a model raised. Its own error is the cause."""

    def __init__(self, operation: Operation, error: Exception) -> None:
        super().__init__(first_line(error))
        self.operation = operation


class Mend(NamedTuple):
    """Other numbers for some values, and the mistake that they show if they cure a part."""

    sentence: str
    values: Mapping[str, Value]
    names: Sequence[str]  # of the weights or settings at fault


# Gives the changes to try on a part that differs, from its operations, a reader of its values,
# and the numbers and vectors of the reference's part.
Mistakes: TypeAlias = Callable[
    [Sequence[Operation], Callable[[str], Value], Sequence[Value]], Iterable[Mend]
]


@dataclass(frozen=True, eq=False)
class Dataflow:
    """The operations of one call, on NumPy's arrays. A weight is one without inputs."""

    source: Source
    inputs: Mapping[str, Value]
    results: Mapping[str, str]  # the value that each result is, where it is one
    levels: Mapping[Operation, OnLevels] = field(default_factory=dict)  # those that are quantized
    precision: Precision = full_precision  # where a value is coarser than its dtype
    # Where a model rounds on purpose, as in its cache, `source` does not. These operations do.
    as_run: Source | None = None
    rounded: Mapping[str, RoundedWeight] = field(default_factory=dict)  # for one that has `as_run`
    mistakes: Mistakes | None = None  # that converters to its format make

    @cached_property
    def variables(self) -> frozenset[str]:
        """The inputs, and the values that depend on one."""
        found = set(self.inputs)
        for op in self.source.operations:
            if not found.isdisjoint(op.inputs):
                found.update(op.outputs)
        return frozenset(found)

    @cached_property
    def steps(self) -> tuple[Operation, ...]:
        """The operations that depend on an input and lead to a result."""
        needed = self.source.behind(self.results.values())
        return tuple(op for op in needed if op.outputs[0] in self.variables)

    def constant(self, name: str) -> Value:
        return dict(stream(self.source, [name], {}))[name]


def natively(op: Operation, inputs: Sequence[Value], precise: bool = False) -> Sequence[Value]:
    """The outputs of an operation. Raises `OperationFailed`."""
    try:
        with np.errstate(all="ignore"):
            return op.evaluate(inputs, precise)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise OperationFailed(op, error) from error.with_traceback(None)


def in_float64(op: Operation, inputs: Sequence[Value]) -> Sequence[Value]:
    return natively(op, [widened(value) for value in inputs], True)


def widened(value: Value) -> Value:
    return list(map(widened, value)) if isinstance(value, list) else arrays.widen(value)


def stream(
    source: Source, names: Iterable[str], known: Mapping[str, Value], run: Runner = natively
) -> Iterator[tuple[str, Value]]:
    """The values of `names` as they arise, holding only what is still to be read."""
    wanted = dict.fromkeys(names)
    yield from ((name, known[name]) for name in wanted if name in known)
    operations = source.behind([name for name in wanted if name not in known], known)
    last_reader = {name: op for op in operations for name in op.inputs}
    values: dict[str, Value] = {}

    def fetch(name: str) -> Value:
        if name in known:
            return known[name]
        return values[name] if name in values else run(source.producers[name], ())[0]

    for op in operations:
        # Each reader fetches its own weights, or all would be in memory from the start.
        if is_stored(op) and op.outputs[0] not in wanted:
            continue
        with np.errstate(all="ignore"):
            outputs = run(op, list(map(fetch, op.inputs)))
        for name, value in zip(op.outputs, outputs, strict=True):
            if name in last_reader:
                values[name] = value
            if name in wanted and name not in known:
                yield name, value
        for name in op.inputs:
            if last_reader[name] is op:
                values.pop(name, None)


def constant(name: str, read: Callable[[str], Value]) -> Operation:
    """The operation for a weight, which `read` gives by its name each time."""

    def evaluate(_: Sequence[Value], precise: bool) -> list[Value]:
        return [arrays.widen(read(name)) if precise else read(name)]

    return Operation(
        "Constant", (), (name,), evaluate, lambda: f"{name} = Constant()", internal=True
    )


def is_stored(op: Operation) -> bool:
    """Whether it stands for a weight or another constant."""
    return op.internal and not op.inputs and len(op.outputs) == 1
