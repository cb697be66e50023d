"""The results of one stretch of two runs: which differ, by how much, and which one run lacks."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator

from tensortap._diff.eager.graph import FoldedGraph, FoldedNode, Value
from tensortap._diff.eager.pairing import SCALAR, StretchPairing
from tensortap._recording.operations import ACCUMULATED, GRADIENT, LEFT, LOSS, OUTPUT, STEP

_WORDS = {LOSS: "loss", GRADIENT: "gradients", ACCUMULATED: "gradients", LEFT: "weights"}


def title_of(node: FoldedNode) -> str:
    if node.kind in (GRADIENT, ACCUMULATED):
        return f"the gradient of {node.name}"
    if node.field:
        return f"{node.field} of {node.name}"
    return f"the {node.name}" if node.kind in (LOSS, OUTPUT) else node.name or node.kind


class Results:
    """Those of a pairing. Runs that `train` have an optimizer."""

    def __init__(self, pairing: StretchPairing, trains: bool) -> None:
        self._pairing = pairing
        kinds = {LOSS, GRADIENT, LEFT} if trains else {LOSS, OUTPUT, ACCUMULATED, LEFT}
        self._theirs, self.nodes = (_results(x, kinds, trains) for x in (pairing.a, pairing.b))
        standings = pairing.standings
        paired = [x.outputs[0] for x in self.nodes if standings[x.outputs[0]].partner]
        gradients = [x for x in paired if x.node.kind in (GRADIENT, ACCUMULATED)]
        is_undone = bool(gradients) and all(
            standings[x].agrees and not standings[x].is_diluted for x in gradients
        )
        wrong = [x for x in paired if not standings[x].agrees]
        self.weighted = [x for x in wrong if is_undone and self._is_only_weighted(x)]
        self.paired = [x for x in paired if x not in self.weighted]

    def first_wrong(self) -> Value | None:
        return next((x for x in self.paired if not self._pairing.standings[x].agrees), None)

    def _is_only_weighted(self, value: Value) -> bool:
        """Whether it is a loss that is scaled or split in another way, which the gradients undo."""
        partner = self._pairing.standings[value].partner
        if value.node.kind != LOSS or partner is None or self._pairing.context.is_exact:
            return False
        is_scaled = any(x.node.inputs[0].node.kind in ("mul", "div") for x in (value, partner))
        return is_scaled or value.parts.count != partner.parts.count

    def unpaired(self) -> Iterator[tuple[str, FoldedNode, bool]]:
        """Each with the run that has it, and whether the comparison is incomplete without it."""
        standings = self._pairing.standings
        values = [*self.paired, *self.weighted]
        partners = {partner.node for x in values if (partner := standings[x].partner)}
        own = {x.node for x in values}
        for side, graph, nodes, paired in [
            ("A", self._pairing.a, self._theirs, partners),
            ("B", self._pairing.b, self.nodes, own),
        ]:
            stepped = {x.name for x in graph.nodes.values() if x.kind == STEP}
            compared = {(x.kind, x.name) for x in paired}
            for node in (x for x in nodes if x not in paired and x.kind != GRADIENT):
                if node.kind in (LEFT, ACCUMULATED) and (node.kind, node.name) in compared:
                    continue
                is_needed = node.name in stepped if node.kind == LEFT else not stepped
                yield side, node, is_needed and (node.name is not None or side == "B")

    def distances(self) -> dict[str, float]:
        """For each kind, the relative error of all together, in which a tiny one counts little."""
        sums: defaultdict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
        for value in self.paired:
            gap, norm = self._pairing.standings[value].gap, value.parts.norm
            if gap and "int" not in value.parts.first.dtype:
                both = sums[_WORDS.get(value.node.kind, "outputs")]
                both[:] = math.hypot(both[0], min(gap.error, 1.0) * norm), math.hypot(both[1], norm)
        return {word: apart / size if size else 0.0 for word, (apart, size) in sums.items()}

    @property
    def are_identical(self) -> bool:
        gaps = (self._pairing.standings[x].gap for x in self.paired)
        return all(gap and gap.is_identical for gap in gaps)


def _results(graph: FoldedGraph, kinds: set[str], trains: bool) -> list[FoldedNode]:
    """A script without modules has the numbers that it takes from tensors, and its last value."""
    nodes = list(graph.nodes.values())
    found = [x for x in nodes if x.kind in kinds]
    if found or trains:
        return found
    return list(dict.fromkeys([*(x for x in nodes if x.kind == SCALAR), *nodes[-1:]]))
