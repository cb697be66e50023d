"""The operations whose bits depend on how a model is called, each from the reference's inputs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from tensortap._compare.culprits import divergence_at
from tensortap._compare.walk import Walk
from tensortap._core.findings import Divergence
from tensortap._core.graph import Operation
from tensortap._core.text import counted, listing

_MOST_LISTED = 24


def inexact(walk: Walk, said: Sequence[str]) -> Divergence | None:
    """At the first of them. Its sentences list all, by their kind and their line."""
    pairs, flow = walk.pairs, walk.pairs.flow
    alike = defaultdict[object, list[tuple[Operation, float]]](list)
    for name in (name for op in flow.steps for name in op.outputs if name in pairs.pairs):
        if error := pairs.pairs[name].deviation.error:
            steps = flow.source.behind([name], pairs.paired)
            op = next((x for x in reversed(steps) if x.sums), steps[-1])
            alike[op.kind, op.site if op.lines else None].append((op, error))
    if not alike:
        return None
    listed = [f"    {_about(group)}" for group in alike.values()]
    listed[_MOST_LISTED:] = [f"    and {len(listed) - _MOST_LISTED} more"] * (
        len(listed) > _MOST_LISTED
    )
    count = counted(sum(map(len, alike.values())), "operation")
    first, _ = next(iter(alike.values()))[0]
    sentences = [*said, f"From the same inputs, other bits come from {count}:", *listed]
    return divergence_at((flow, [first]), (pairs.store.flow, pairs.partners(first)[:1]), sentences)


def _about(group: Sequence[tuple[Operation, float]]) -> str:
    first = group[0][0]
    where = listing(list(dict.fromkeys(op.module or op.outputs[0] for op, _ in group)), most=2)
    line = f" ({first.site})" if first.lines else ""
    return f"{first.kind}{line} in {where}, by up to {max(error for _, error in group):.1g}"
