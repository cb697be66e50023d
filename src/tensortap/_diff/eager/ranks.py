"""What the ranks of one recording show by themselves: wrong collectives, and replicas that part."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from tensortap._core.findings import Audit, Divergence
from tensortap._core.precision import FLOAT32_ROUNDOFF
from tensortap._core.text import listing
from tensortap._diagnose import verdict
from tensortap._diagnose.reporting import report_on
from tensortap._diff.eager.allowance import dtype_roundoff
from tensortap._diff.eager.graph import FoldedNode
from tensortap._diff.eager.run import RecordedRun, StretchIndex, has_operations
from tensortap._numerics.joining import Layout, Parts
from tensortap._numerics.thresholds import part_rounding
from tensortap._recording.operations import LEFT, STATE, STEP, Logged
from tensortap._recording.reader import Recording
from tensortap._report.content import with_evidence
from tensortap._report.summary import RecordedFinding

_REDUCTIONS: dict[object, Layout] = {"sum": "sum", "avg": "mean"}


def findings_in(recording: Recording) -> list[RecordedFinding]:
    """The first of either kind. There is none in a recording of one rank, or of only some."""
    if not has_operations(recording):
        return []
    run = RecordedRun(recording)
    found = (
        next(_divergences(run), None) if 1 < len(run.parts) == run.first.manifest.ranks else None
    )
    if found is None:
        return []
    report = report_on(verdict.decide(None, [Audit(divergence=found)]))
    report = with_evidence(report, source=run.source)
    return [RecordedFinding(found.iteration or 0, found.rank or 0, report, "iteration")]


def _divergences(run: RecordedRun) -> Iterator[Divergence]:
    alike: set[str] = set()
    for iteration in range(run.steps + 1):
        for stretch in range(-run.stretches_in(iteration), 0):
            yield from wrong_collectives(run, StretchIndex(iteration, stretch))
        yield from _parted(run, StretchIndex(iteration), alike)


def _parted(run: RecordedRun, moment: StretchIndex, alike: set[str]) -> Iterator[Divergence]:
    """`alike` has the names that the ranks have held alike so far."""
    graph = run.graph(moment)
    nodes = [x for x in graph.nodes.values() if x.name and x.field is None]
    if moment.iteration == 0:
        start = {x.name or "": x.outputs[0].parts for x in reversed(nodes) if x.kind == STATE}
        # The zeros of a bias are alike too, where its weight is split by hand.
        split = {name.rpartition(".")[0] for name, x in start.items() if not x.are_copies} - {""}
        copied = (name for name, x in start.items() if x.are_copies and not x.is_declared_split)
        alike.update(x for x in copied if x.rpartition(".")[0] not in split)
    stepped = {x.name: x for x in nodes if x.kind == STEP}
    # DDP lets buffers part in each step, and then sends those of rank 0 to the others.
    is_mended = any(x.kind == "broadcast" for x in graph.nodes.values())
    left = (x for x in nodes if x.kind == LEFT and x.name in alike)
    parted = [x for x in left if not x.outputs[0].parts.are_copies]
    if parted := [x for x in parted if x.name in stepped or not is_mended]:
        first, *others = sorted(parted, key=lambda x: x.name not in stepped)
        yield _on_replica(
            run, moment, first, [x.name or "" for x in others], stepped.get(first.name)
        )


def _on_replica(
    run: RecordedRun,
    moment: StretchIndex,
    left: FoldedNode,
    others: list[str],
    step: FoldedNode | None,
) -> Divergence:
    name, made = left.name or "", left.inputs[0].node
    digests = {
        rank: next(
            (x.outputs[0].digest for x in log if (x.site.kind, x.name) == (LEFT, name)), None
        )
        for rank, log in run.logs(moment)
    }
    rank = next(rank for rank, x in digests.items() if x != next(iter(digests.values())))
    sentences = [
        f"The ranks held {name} alike, and after iteration {moment.iteration} they do not: on "
        f"rank {rank} it differs from rank 0, by up to about {left.outputs[0].parts.spread:.2g}."
    ]
    if step and not step.inputs[1].parts.are_copies:
        sentences.append("Its gradient differs between the ranks, so it is never reduced.")
    sentences += [f"These part too: {listing(others, most=4)}."] * bool(others)
    site = made.site
    where = {"lines": site.lines, "module": site.module, "iteration": moment.iteration}
    return Divergence(tuple(sentences), (name, *others), kind="state", rank=rank, **where)  # type: ignore[arg-type]


@dataclass
class _Collective:
    """One call on all of its ranks, for one of the tensors that it writes."""

    op: Logged
    given: Parts
    got: Parts
    ranks: list[int] = field(default_factory=list)


def wrong_collectives(run: RecordedRun, moment: StretchIndex) -> Iterator[Divergence]:
    """Those whose results are not the sum, the mean or the whole of what went into them."""
    calls: dict[object, _Collective] = {}
    for rank, log in run.logs(moment):
        sketches = [x for op in log for x in op.outputs]
        for op in (x for x in log if x.collective and len(x.inputs) == 1):
            given, got = sketches[op.inputs[0]], op.outputs[0]
            if call := calls.get(op.collective):
                call.given.add(given)
                call.got.add(got)
            else:
                call = calls[op.collective] = _Collective(op, Parts(given), Parts(got))
            call.ranks.append(rank)
    for call in calls.values():
        site, group = call.op.site, call.op.collective
        if group and len(call.ranks) == group.size > 1 and (expected := _expected(call)):
            sentence = (
                f"In iteration {moment.iteration}, {site.kind} among the ranks "
                f"{listing(list(map(str, call.ranks)), most=8)} does not give {expected}."
            )
            advice = "The ranks may pair different calls, or write to a tensor that is under way."
            place = (site.kind,), (site.kind,), (site.kind,), site.lines, site.module, site.phase
            yield Divergence(
                (sentence, advice),
                *place,
                kind="kernel",
                iteration=moment.iteration,
                rank=call.ranks[0],
            )


def _expected(call: _Collective) -> str | None:
    """What a collective should have given, if it has not."""
    kind, given, got = call.op.site.kind.replace("_", ""), call.given, call.got
    how = _REDUCTIONS.get(call.op.numbers.get("reduce_op"))
    if kind.startswith("allreduce") and how:
        layouts: tuple[Layout, Layout] = ("copied", how)
    elif kind.startswith("reducescatter") and how:
        layouts = ("split", how)
    elif kind.startswith("allgather") and got.first.size == given.size:
        layouts = ("copied", "split")
    else:
        return "each the same" if kind == "broadcast" and not got.are_copies else None
    if given.first.nans or given.first.infinities or got.first.nans or got.first.infinities:
        return None
    # Terms may cancel, and are rounded in the dtype that they are sent in.
    roundoff = max(dtype_roundoff(got.first.dtype), FLOAT32_ROUNDOFF)
    allowance = part_rounding(roundoff) * max(1.0, given.norm * got.count**0.5 / (got.norm or 1.0))
    is_right = got.error_as(layouts[0], given, layouts[1]) <= allowance
    return None if is_right else f"the {layouts[1].replace('split', 'whole')} of what went into it"
