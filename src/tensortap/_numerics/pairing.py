"""Pairing the values of a source program with those of another form of it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from tensortap._core.errors import Error
from tensortap._core.findings import Audit
from tensortap._core.graph import Graph, Kernel, Operation, Precision, Source
from tensortap._core.observer import Observer
from tensortap._core.records import Stage, Value
from tensortap._numerics.audit import Auditor


class Pairing:
    """The values of `source` that have a counterpart so far, in the order of the other program.

    Each is held to the operations that lead to it from those paired before, so that a difference
    neither hides nor implicates what follows.
    """

    def __init__(self, source: Source, inputs: Iterable[str] = ()) -> None:
        self.paired = set(inputs)
        self._source = source

    def pair(self, names: Sequence[str]) -> tuple[Operation, ...]:
        """Add values, and return the operations that they are held to."""
        operations = self._source.behind(names, self.paired)
        self.paired.update(names)
        return operations

    def kernel(self, names: Sequence[str], label: str = "") -> Kernel:
        """Add values, and return the step that holds them."""
        operations = self.pair(names)
        in_order = (name for op in operations for name in op.outputs if name in names)
        return Kernel(tuple(in_order), operations, label=label)


class Boundaries:
    """The steps of a closed program, which hands out some values only once it has run.

    Each of `groups` has the values of one step, in an order in which they can be computed.
    """

    def __init__(
        self, source: Source, groups: Iterable[Sequence[str]], precision: Precision
    ) -> None:
        pairing, kernels = Pairing(source), []
        for group in groups:
            if new := [x for x in group if x in source.producers and x not in pairing.paired]:
                kernels.append(pairing.kernel(new))
        self._graph = Graph(tuple(kernels), precision=precision)

    def report(
        self, inputs: Mapping[str, Value], values: Mapping[str, Value], observer: Observer
    ) -> None:
        tap = observer.enter(self._graph, inputs)
        if tap.timed:
            raise Error("The steps of this compiler cannot be timed one by one. Leave out --time.")
        for kernel in self._graph.kernels:
            tap.step(kernel, {name: values[name] for name in kernel.values}, None)
        tap.leave(values)


def audit_pairs(
    stage: Stage,
    source: Source,
    inputs: Mapping[str, Value],
    names: Iterable[str],
    counterparts: Iterable[Value],
) -> Audit:
    """Judge another form of `source`. `counterparts` yields what it makes of each of `names`."""
    pairing, auditor = Pairing(source), Auditor(stage)
    kernels = tuple(pairing.kernel([name]) for name in names)
    tap = auditor.enter(Graph(kernels), inputs)
    for kernel, value in zip(kernels, counterparts, strict=True):
        tap.step(kernel, {kernel.values[0]: value}, None)
    tap.leave({})
    return auditor.audit
