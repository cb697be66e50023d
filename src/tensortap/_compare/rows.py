"""The pairs of two models as the rows of a report."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

from tensortap._compare.walk import Walk
from tensortap._core.findings import Drift, Row
from tensortap._core.graph import Graph, Kernel, Source
from tensortap._core.records import Step
from tensortap._numerics.pairing import Pairing
from tensortap._observe.numbering import Numbering


def rows_of(walk: Walk, drifts: Mapping[str, Drift]) -> list[Row]:
    flow, store = walk.pairs.flow, walk.pairs.store
    by_name = walk.pairs.pairs | {place.pair.name: place.pair for place in walk.places}
    wrong = {place.pair.name for place in walk.places}
    pairs = [by_name[name] for op in flow.steps for name in op.outputs if name in by_name]
    own = steps_to(Source(flow.steps), [pair.name for pair in pairs])
    theirs = steps_to(Source(store.flow.steps), [pair.counterpart for pair in pairs])
    return [
        Row(
            step,
            kernel.reads,
            pair.deviation.error,
            pair.deviation.allowance,
            drifts[pair.name].error if pair.name in drifts else None,
            wrong=pair.name in wrong,
            picture=pair.picture,
            counterpart=counterpart,
        )
        for pair, (kernel, step), (_, counterpart) in zip(pairs, own, theirs, strict=True)
    ]


def steps_to(source: Source, names: Iterable[str]) -> Iterator[tuple[Kernel, Step]]:
    """A step for each value, with the operations that no earlier one has."""
    pairing, kernels = Pairing(source), []
    for name in names:
        operations = pairing.pair([name])
        pairing.paired.update(output for op in operations for output in op.outputs)
        kernels.append(Kernel((name,), operations, label="input"))
    labels = Numbering().enter(Graph(tuple(kernels)))
    return ((kernel, labels.next_step(kernel)) for kernel in kernels)
