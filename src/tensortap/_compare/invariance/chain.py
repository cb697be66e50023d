"""Several calls as one dataflow, in which each reads the cache that the one before has left."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tensortap._core import arrays, decoders
from tensortap._core.dataflow import Dataflow
from tensortap._core.graph import Operation, Source
from tensortap._core.records import Value
from tensortap._core.results import Results

_CALL = re.compile(r"@call\d+")


def chained(calls: Sequence[tuple[Dataflow, Results]]) -> Dataflow:
    """Each call comes with the parts of the cache that it returned. The results are the last's."""
    operations, inputs = list[Operation](), dict[str, Value]()
    left: list[tuple[str, Value]] = []
    for at, (flow, cached) in enumerate(calls):
        # The cache is an object of the model's own, whose parts need not keep their names.
        given = (x for x in flow.inputs.items() if decoders.is_cache(x[0]))
        linked = {name: x for name, value in given if (x := _among(left, value))}
        suffix = f"@call{at}" * (at < len(calls) - 1)

        new = functools.partial(_renamed, linked, suffix)
        inputs |= {name + suffix: x for name, x in flow.inputs.items() if name not in linked}
        operations += (
            replace(op, inputs=new(op.inputs), outputs=new(op.outputs), settings=new(op.settings))
            for op in flow.source.operations
        )
        results = dict(zip(flow.results, new(list(flow.results.values())), strict=True))
        left = [(results[name], value) for name, value in cached.items() if name in results]
    return Dataflow(Source(operations), inputs, results)


def _renamed(linked: Mapping[str, str], suffix: str, names: Sequence[str]) -> tuple[str, ...]:
    return tuple(linked.get(name, name + suffix) for name in names)


def _among(values: Sequence[tuple[str, Value]], value: Value) -> str | None:
    return next((name for name, x in values if arrays.same_bits(x, value)), None)


def without_calls(text: str) -> str:
    """With the names that the values have in their own calls."""
    return _CALL.sub("", text)
