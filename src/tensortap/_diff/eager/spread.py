"""Differences that come from how a run is spread over ranks or micro-batches."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from tensortap._diff.eager.graph import FoldedNode, Value
from tensortap._diff.eager.pairing import StretchPairing
from tensortap._diff.eager.results import title_of
from tensortap._numerics.joining import ANY, WHOLE, Gap
from tensortap._recording.operations import ACCUMULATED, GRADIENT

IN_PARTS = "One run gives it the whole and the other parts, and its result depends on that."
_NEAR = 0.02  # the relative error within which a factor is taken for a whole number


def explained(
    pairing: StretchPairing, result: Value, lost: Sequence[Value]
) -> tuple[str, list[FoldedNode]] | None:
    """A sentence on a wrong result in the field's words, and the nodes to blame first."""
    told = (_not_reduced(pairing, *x, lost) for x in _gradients(pairing, result, lost))
    return _same_batch(pairing, lost) or next(filter(None, told), None)


def why(pairing: StretchPairing, node: FoldedNode, operands: Sequence[Gap]) -> str:
    """Why an operation whose operands agree, as parts of A's, gives no parts of A's result."""
    ranks, layouts = pairing.b.ranks, [x.layout for x in operands]
    if ranks > 1 and {"sum", "mean"} & {*layouts}:
        return "An operand is only one rank's share of a sum, which is never reduced."
    if ranks > 1 and node.kind.startswith("add") and "copied" in layouts:
        return f"Every rank adds the same operand, so a sum over them counts it {ranks} times."
    if any(x.factor != 1 for x in operands):
        return "An operand is a multiple of A's."
    return IN_PARTS


def _same_batch(
    pairing: StretchPairing, lost: Sequence[Value]
) -> tuple[str, list[FoldedNode]] | None:
    """The ranks have copies of a value, which together are as large as A's."""
    for value in lost if pairing.b.ranks > pairing.a.ranks else ():
        own, partner = value.parts, pairing.standings[value].partner
        is_copied = own.are_copies and own.count > 1 and value.node.site.phase == "forward"
        if is_copied and partner and own.size == partner.parts.size and not value.node.name:
            return "every rank has the same batch, where A has different ones.", [lost[0].node]
    return None


def _gradients(
    pairing: StretchPairing, result: Value, lost: Sequence[Value]
) -> Iterator[tuple[str, Value, Value]]:
    """A title, B's gradient and A's: the result, and those before clipping changed their scale."""
    if result.node.kind not in (GRADIENT, ACCUMULATED):
        return
    if partner := pairing.standings[result].partner:
        yield title_of(result.node), result, partner
    for node in (x.node for x in lost if x.node.site.phase == "forward" and not x.node.name):
        twin = pairing.twins.get(node)
        for own, theirs in zip(node.inputs, twin.inputs if twin else (), strict=False):
            if own.node.site.phase == "backward" or own.node.is_collective:
                yield f"the gradient that {node.kind} reads", own, theirs
                return


def _not_reduced(
    pairing: StretchPairing, title: str, result: Value, partner: Value, lost: Sequence[Value]
) -> tuple[str, list[FoldedNode]] | None:
    found, node = pairing.standings[result], result.node
    gap = result.parts.gap(partner.parts, ANY, is_scaled=True, is_regrouped=True)
    if gap.error > min(found.allowance(), _NEAR):
        return None
    if gap.layout not in WHOLE:
        side = "" if result.parts.count > 1 and not result.parts.are_copies else " in A"
        told = f"Each rank steps by its own, and only their {gap.layout} is the other run's."
        return f"{title} is never reduced{side}. {told}", [node, *_readers(pairing, node)]
    if gap.factor == 1:
        return None
    collectives = [x.node for x in lost if x.node.is_collective]
    gaps = ((x, y.gap.factor) for x, y in pairing.standings.items() if y.gap)
    origin = next((x for x, y in gaps if math.isclose(y, gap.factor, rel_tol=_NEAR)), None)
    times, hint = max(gap.factor, 1 / gap.factor), ""
    counts = {pairing.b.ranks / pairing.a.ranks, origin.parts.count if origin else 0}
    if any(math.isclose(times, count, rel_tol=_NEAR) for count in counts):
        hint = ": summed where A averages" if gap.factor > 1 else ": averaged where A sums"
    elif not origin:
        return None
    blamed = [*collectives[-1:], *([origin.node] if origin else ())]
    return f"{title} is {gap.factor:.4g} times A's{hint}.", blamed


def _readers(pairing: StretchPairing, gradient: FoldedNode) -> list[FoldedNode]:
    """The first operation that uses the weight of a gradient."""
    nodes = pairing.b.nodes.values() if gradient.name else ()
    return [x for x in nodes if any(y.node.name == gradient.name for y in x.inputs)][:1]


def first_rank(pairing: StretchPairing, value: Value) -> int:
    """The lowest on which a value is not what A has, as far as one rank alone can show that."""
    partner, (a, b) = pairing.standings[value].partner, pairing.context.runs
    if partner is None or len(b.parts) == 1:
        return value.node.rank
    at = value.node.outputs.index(value), partner.node.outputs.index(partner)
    theirs = a.by_rank(pairing.moments[0], pairing.a.keys)
    allowance = pairing.standings[value].allowance() * (not pairing.context.is_exact)
    for rank, graph in b.by_rank(pairing.moments[1], pairing.b.keys):
        other = (
            partner.node
            if pairing.context.is_regrouped
            else next(theirs)[1].nodes.get(partner.node.key)
        )
        if (node := graph.nodes.get(value.node.key)) and other:
            gap = node.outputs[at[0]].parts.gap(other.outputs[at[1]].parts)
            if not gap.is_identical and gap.error >= allowance:
                return rank
    return value.node.rank
