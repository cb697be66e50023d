"""A part of one model, from values that are paired to one more."""

from __future__ import annotations

from collections.abc import Container, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tensortap._core import arrays
from tensortap._core.dataflow import Dataflow, natively, stream
from tensortap._core.graph import Operation, Source, outside_inputs
from tensortap._core.records import Value
from tensortap._core.replay import Runner


@dataclass(frozen=True, eq=False)
class Part:
    """The operations behind `output`. It has none if that was paired already."""

    flow: Dataflow
    output: str
    operations: tuple[Operation, ...]
    values: Mapping[str, Value]  # where it finds what it reads

    @staticmethod
    def behind(
        flow: Dataflow, output: str, paired: Container[str], values: Mapping[str, Value]
    ) -> Part:
        operations = () if output in paired else flow.source.behind([output], paired)
        return Part(flow, output, operations, values)

    @cached_property
    def reads(self) -> tuple[str, ...]:
        return outside_inputs(self.operations) if self.operations else (self.output,)

    @cached_property
    def names(self) -> tuple[str, ...]:
        return (*self.reads, *(name for op in self.operations for name in op.outputs))

    @cached_property
    def steps(self) -> list[Operation]:
        """Without the weights, and what is computed from them alone."""
        return [op for op in self.operations if op.outputs[0] in self.flow.variables]

    def run(self, replaced: Mapping[str, Value] | None = None, run: Runner = natively) -> Value:
        """Its output, with other values for some of those that it reads or holds as constants."""
        given = {**{name: self.values[name] for name in self.reads}, **(replaced or {})}
        return dict(stream(Source(self.operations), [self.output], given, run))[self.output]

    def on_zeros(self, run: Runner = natively) -> Value:
        reads = ((name, self.values[name]) for name in self.reads)
        return self.run({k: np.zeros_like(x) for k, x in reads if arrays.is_inexact(x)}, run)
