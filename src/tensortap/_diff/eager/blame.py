"""Finding the operation at which a wrong result of B parts from A, and saying how."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from tensortap._core import lines
from tensortap._core.findings import Divergence
from tensortap._core.text import listing
from tensortap._diff.eager import spread
from tensortap._diff.eager.graph import CHOICE, FoldedNode, Value
from tensortap._diff.eager.pairing import SCALAR, UNRELATED, StretchPairing
from tensortap._diff.eager.results import title_of
from tensortap._diff.eager.run import StretchIndex
from tensortap._recording.operations import (
    ARRANGEMENT,
    EARLIER,
    INPUT,
    LEFT,
    LOSS,
    STATE,
    STEP,
    VIEW,
    Logged,
)

_WORDS = {INPUT: "the data", VIEW: "the slice", CHOICE: "the data", STEP: "the optimizer's step"}
_ARGUMENTS = {"other": "the number", "self": "the number", "s": "the number"}
_MOST_OPERATIONS = 4
_FEW = 8  # elements, which may repeat by chance


class _Cause(NamedTuple):
    kind: str
    sentences: Sequence[str]
    nodes: Sequence[FoldedNode]  # B's, likeliest first
    names: Sequence[str] = ()


def blame(pairing: StretchPairing, result: Value) -> Divergence:
    source, lost, first = _first_lost(pairing, result)
    cause = _Explanation(source, first, lost).cause()
    if source is pairing and (found := spread.explained(pairing, result, lost)):
        cause = _Cause("code", found[:1], [*found[1], *cause.nodes])
    elif cause.kind == "code" and result.node.kind != LOSS:
        cause = _without_gradient(pairing) or cause
    nodes, moment = cause.nodes, source.moments[1]
    later = "" if source is pairing else f" in iteration {pairing.moments[1].iteration}"
    reached = f"It reaches {title_of(result.node)}{later}, which {_differs(pairing, result)}."
    is_told = first is result and _differs(pairing, result) in cause.sentences[0]
    sentences = [*cause.sentences, *[reached] * (not is_told)]
    ops = tuple(dict.fromkeys(op for x in nodes for op in x.site.ops or [x.kind.strip("<>")]))
    named = [result.node.name] if result.node.name and first.node.kind != STATE else []
    return Divergence(
        (f"In {_when(source, nodes[0])}, {sentences[0]}", *sentences[1:]),
        tuple(dict.fromkeys([*cause.names, *named])) or ops,
        ops,
        ops,
        lines.merge(x.site.lines for x in nodes),
        nodes[0].site.module,
        nodes[0].site.phase,
        list(pairing.b.nodes).index((nodes[0] if source is pairing else result.node).key),
        kind=cause.kind,
        iteration=moment.iteration,
        rank=spread.first_rank(source, first),
    )


def _without_gradient(pairing: StretchPairing) -> _Cause | None:
    """Weights that only one run trains. B's last use of one is nearest to where it is cut off."""
    theirs = {x.name for x in pairing.a.nodes.values() if x.kind == STEP}
    nodes = list(pairing.b.nodes.values())
    own = {pairing.partners.name_in_a(x.name) for x in nodes if x.kind == STEP and x.name}
    left = (x.name for x in nodes if x.kind == LEFT and x.name in pairing.partners.names_in_a)
    names = [x for x in dict.fromkeys(left) if x and (x in own) != (x in theirs)]
    uses = [x for x in nodes if x.site.phase == "forward" and not x.name]
    blamed = [x for x in uses if any(y.node.name in names for y in x.inputs)][-1:]
    if not blamed:
        return None
    for node in uses:
        blamed += [node] * (len(blamed) < 3 and any(x.node is blamed[-1] for x in node.inputs))
    side, other = ("A", "B") if names[0] in own else ("B", "A")
    sentence = f"{other} trains {listing(names, most=4)}, and {side} does not."
    advice = "Look for requires_grad, detach, no_grad, and what the optimizer was given."
    return _Cause("code", [sentence, advice], blamed, names)


def _when(pairing: StretchPairing, node: FoldedNode) -> str:
    a, b = (x.iteration for x in pairing.moments)
    backward = "the backward pass of " * (node.site.phase == "backward")
    return f"{backward}iteration {b}{f' (in A {a})' * (a != b)}"


def _behind(values: Iterable[Value], goes_on: Callable[[Value], bool]) -> list[Value]:
    """These and the values before them, as far as each `goes_on`, nearest first."""
    found = list(dict.fromkeys(filter(goes_on, values)))
    seen = set(found)
    for value in found:
        fresh = [x for x in dict.fromkeys(value.node.inputs) if x not in seen and goes_on(x)]
        seen.update(fresh)
        found += fresh
    return found


def _first_lost(
    pairing: StretchPairing, result: Value
) -> tuple[StretchPairing, list[Value], Value]:
    """The stretch in which it starts, the lost values there that matter, and the first of those."""
    standings, harmless = pairing.standings, _harmless(pairing)
    behind = set(_behind([result], lambda x: standings[x].is_diluted or not standings[x].agrees))
    lost = [x for x in standings if x in behind and (x not in harmless or x is result)]
    contradicted = [x for x in lost if standings[x].partner and x.node.kind != CHOICE]
    if any(x.gap and x.gap.layout == "split" and x.agrees for x in standings.values()):
        contradicted.sort(key=lambda x: _is_a_part(x, standings[x].partner or x))
    first = next(iter(contradicted), lost[0])
    # What differs in setting a model up matters by what it leaves, unless that is the seed.
    if first.node.site.module is None and standings[first].change not in ("random", "number"):
        first = next((x for x in lost if x.node.kind == STATE), first)
    for value in (x for x in lost[: lost.index(first) + 1] if x.node.kind == EARLIER):
        for earlier in (x for x in pairing.context.earlier if x.moments[1] < pairing.moments[1]):
            same = earlier.by_digest.get(value.parts.digest)
            if same and not earlier.standings[same].agrees:
                found = _first_lost(earlier, same)
                if found[0].standings[found[2]].partner:
                    return found
    return pairing, lost, first


def _is_a_part(value: Value, partner: Value) -> bool:
    """Whether it may be only some of the micro-batches of its partner, or the other way round."""
    small, large = sorted([value.parts.size, partner.parts.size])
    return 0 < small < large and not value.node.site.module and value.node.site.phase == "forward"


def _harmless(pairing: StretchPairing) -> set[Value]:
    """Values that only lack a counterpart, as in a fused attention: what they lead to agrees."""
    readers: defaultdict[Value, list[FoldedNode]] = defaultdict(list)
    found: set[Value] = set()
    for node in reversed(pairing.b.nodes.values()):
        for value in node.outputs:
            standing, gap = pairing.standings[value], pairing.standings[value].gap
            if standing.agrees:
                found.add(value)
            elif gap and (node.name or gap.error < UNRELATED):
                continue
            elif readers[value]:
                found.update([value] * all(x.outputs[0] in found for x in readers[value]))
            elif not (node.name or standing.change):
                found.add(value)
        for operand in node.inputs:
            if (operand.node.site.phase, node.site.phase) != ("forward", "backward"):
                readers[operand].append(node)
    return found


class _Explanation:
    """Why the `first` value differs from its partner."""

    def __init__(self, pairing: StretchPairing, first: Value, lost: Sequence[Value]) -> None:
        self._pairing, self._value, self._node = pairing, first, first.node
        self._standing = pairing.standings[first]
        self._twin = pairing.twins.get(first.node, first.node)
        own = set(_behind(first.node.inputs, set(lost).__contains__))
        self._own = [x.node for x in lost if x in own and x.node.kind != CHOICE]  # only B's
        partners = {x.partner for x in pairing.standings.values() if x.agrees}
        behind = _behind(self._twin.inputs, lambda x: x not in partners)
        self._theirs = [x.node for x in reversed(behind) if not x.node.kind.startswith("<")]
        self._word = _word(first.node)
        self._differs = _differs(pairing, first)
        self._states = [title_of(x.node) for x in lost if x.node.kind == STATE]

    def cause(self) -> _Cause:
        node, change = self._node, self._standing.change
        if node.kind == STATE:
            sentence = f"{title_of(node)} {self._differs} when it is first used."
            return _Cause(
                "state", [sentence, *self._others()], [*self._own[::-1], node], self._states
            )
        if found := self._lacking_state() or self._draw():
            return found
        if node.kind in (INPUT, VIEW, EARLIER) and not self._own and (found := self._sampler()):
            return found
        if change == "input" or (node.kind in (INPUT, EARLIER) and not node.inputs):
            digest = self._value.parts.first.digest
            seen = self._earlier(lambda op: any(x.digest == digest for x in op.outputs))
            told = f", and repeats that of {seen}" if seen and self._value.parts.size > _FEW else ""
            sentence = f"the data that comes in here {self._differs}{told}."
            advice = "No watched operation made it, so look at NumPy, `random`, files and workers."
            return _Cause("input", [sentence, advice], [node])
        if not self._own and self._pairing.operands(node, self._twin) is not None:
            return self._with_same_operands()
        return self._with_other_code()

    def _others(self) -> list[str]:
        more = [x for x in self._states if x != title_of(self._node)]
        return [f"So {'do' if more[1:] else 'does'} {listing(more, most=4)}."] if more else []

    def _lacking_state(self) -> _Cause | None:
        own, theirs = ({x.node.field: x.node for x in y.inputs} for y in (self._node, self._twin))
        for side, has, lacks in [("B", theirs, own), ("A", own, theirs)]:
            if self._node.kind == STEP and (fields := [x for x in has if x and x not in lacks]):
                what = f"{side}'s optimizer has no {listing(fields)} for {self._node.name}"
                advice = "Its state is new. Load it with the weights when you resume."
                names = [f"{x} of {self._node.name}" for x in fields]
                return _Cause(
                    "state", [f"{what}, and the other's has.", advice], [self._node], names
                )
        return None

    def _draw(self) -> _Cause | None:
        node = next((x for x in (*self._own, self._node) if x.draws), None)
        if node is self._node and self._standing.change != "random":
            return None
        if node is None or not any(x.draws for x in (self._twin, *self._theirs)):
            return None
        if node.site.ops:
            sentence = "a compiled kernel draws random numbers, and they are not those of A."
            advice = "To get eager's, set torch._inductor.config.fallback_random = True."
            return _Cause("random", [sentence, advice], [node])
        return self._of_draw(node)

    def _sampler(self) -> _Cause | None:
        """A draw that differs, and that has left torch, as the order of a data loader does."""
        nodes = list(
            itertools.takewhile(lambda x: x is not self._node, self._pairing.b.nodes.values())
        )
        read = {
            x.node for y in self._pairing.b.nodes.values() if y.kind != SCALAR for x in y.inputs
        }
        for node in (x for x in reversed(nodes) if x.draws and x not in read):
            found = self._pairing.standings[node.outputs[0]]
            if found.change == "random" and not found.agrees:
                cause = self._of_draw(node)
                then = f"After that, {self._word} {self._differs}."
                return cause._replace(sentences=[*cause.sentences, then], nodes=[node, self._node])
        return None

    def _of_draw(self, node: FoldedNode) -> _Cause:
        repeated = self._earlier(lambda op: op.draw == node.draws[0])
        told = f": this draw repeats that of {repeated}" if repeated else ", from another state"
        sentence = f"{node.kind} draws other random numbers than in A{told}."
        advice = "Seed the generator, and save its state with each checkpoint."
        return _Cause("random", [sentence, advice], [node], self._states)

    def _earlier(self, is_it: Callable[[Logged], bool]) -> str | None:
        """The first of the earlier iterations that has such an operation."""
        pairing = self._pairing
        for side, run, moment in zip("AB", pairing.context.runs, pairing.moments, strict=True):
            for iteration in range(moment.iteration):
                if any(any(map(is_it, log)) for _, log in run.logs(StretchIndex(iteration))):
                    return f"step {iteration} of {side}"
        return None

    def _with_same_operands(self) -> _Cause:
        node, twin = self._node, self._twin
        operands = self._pairing.operands(node, twin) or []
        are_whole = all(x.layout in ("same", "copied") and x.factor == 1 for x in operands)
        changes = list(self._pairing.changed_numbers(node, twin))
        # Sizes differ with the parts.
        told = [x for x in changes if x[0] != ARRANGEMENT and (are_whole or _is_setting(*x[1:]))]
        if told:
            said = (
                f"{_ARGUMENTS.get(k, k)} is {_shown(x)}, and {_shown(y)} in A" for k, x, y in told
            )
            within = f"{self._word} has another argument: " * (node.kind != STEP)
            kind = "code" if self._standing.change == "code" else "number"
            return _Cause(kind, [f"{within}{'; '.join(itertools.islice(said, 3))}."], [node])
        if not are_whole:
            sentence = f"{self._word} {self._differs}, though its operands agree."
            return _Cause("code", [sentence, spread.why(self._pairing, node, operands)], [node])
        if changes:
            sentence = f"{self._word} takes an operand in another order or shape than in A."
            return _Cause("code", [sentence], [node])
        if not all(x.is_identical for x in operands):
            sentence = f"{self._word} {self._differs}, from inputs that differ only by rounding."
            return _Cause("kernel", [sentence], [node])
        sentence = f"the same inputs gave other bits in {self._word}, which {self._differs}."
        advice = (
            "Its kernel differs between the runs, or depends on timing, as atomic additions do."
        )
        return _Cause("kernel", [sentence, advice], [node])

    def _with_other_code(self) -> _Cause:
        node, theirs, run = self._node, self._theirs, self._pairing.context.runs[0]
        own = self._own[:_MOST_OPERATIONS]
        if own and own[0].site.ops:
            kernel = " + ".join(own[0].site.ops[::-1][:6])
            sentence = f"the compiled kernel for {kernel} gives a value that A does not have."
            advice = "If the code is the same, `tensortap check` on B's script judges that kernel."
            return _Cause("kernel", [sentence, advice], own[:1])
        if own and theirs:
            sentence = f"B computes {_kinds(own)}, where A computes {_kinds(theirs)}."
        elif not own and any(x.node.kind == CHOICE for x in node.inputs) and not theirs:
            return _Cause(
                "code",
                [f"{self._word} does not give a part of A's result.", spread.IN_PARTS],
                [node],
            )
        elif own or {x.kind for x in theirs} - {node.kind}:
            sentence = (
                f"only {'B' if own else 'A'} has {_kinds(own or theirs)} before {self._word}."
            )
        else:
            sentence = (
                f"{self._word} takes other operands than in A, or takes them in another order."
            )
        places = dict.fromkeys(x.site.lines[0] for x in theirs[-_MOST_OPERATIONS:] if x.site.lines)
        shown = [f"In A, {line} reads: {run.source(line)}" for line in list(places)[-2:]]
        return _Cause("code", [sentence, *shown], [*own[:2], node, *own[2:]])


def _kinds(nodes: Sequence[FoldedNode]) -> str:
    return listing(list(dict.fromkeys(map(_word, nodes))), most=_MOST_OPERATIONS)


def _word(node: FoldedNode) -> str:
    return _WORDS.get(node.kind) or title_of(node)


def _is_setting(*both: object) -> bool:
    return any(isinstance(x, float | str) for x in both)


def _shown(number: object) -> str:
    return (
        "not given" if number is None else f"{number:.6g}" if type(number) is float else str(number)
    )


def _differs(pairing: StretchPairing, value: Value) -> str:
    """Completes "The value ...", as in "differs by a relative 0.2"."""
    found = pairing.standings[value]
    if not (found.gap and found.partner):
        return "has no counterpart in A"
    own, theirs = value.parts, found.partner.parts
    if own.size == theirs.size == 1 and not (own.first.nans or theirs.first.nans):
        x, y = (each.first.flat[0].real for each in (own, theirs))
        digits = next((n for n in range(4, 17) if f"{x:.{n}g}" != f"{y:.{n}g}"), 4)
        return f"is {x:.{digits}g}, and {y:.{digits}g} in A"
    if math.isfinite(found.gap.error):
        is_tiny = found.gap.error < 1e-6
        return "differs in its last bits" if is_tiny else f"differs by about {found.gap.error:.2g}"
    a, b = own.first, theirs.first
    if a.shape == b.shape and (a.nans, a.infinities) != (b.nans, b.infinities):
        counts = (f"{x.nans:,} NaN and {x.infinities:,} infinite" for x in (a, b))
        return "has {} elements, and {} in A".format(*counts)
    parts = (f"{f'{x.count} times ' * (x.count > 1)}{list(x.first.shape)}" for x in (own, theirs))
    return "is of shape {}, and {} in A".format(*parts)
