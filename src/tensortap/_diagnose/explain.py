"""Putting findings into words."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from tensortap._core.findings import Audit, Finding, Growth, Severity
from tensortap._core.graph import Operation
from tensortap._core.text import counted, listing
from tensortap._numerics import measure, results
from tensortap._numerics.comparison import Comparison
from tensortap._numerics.difference import Difference
from tensortap._report.content import Coverage, Culprit

NEARER_THOUGH_OFF = (
    "A step is off, but the compiled result is nearer to float64 than the reference is, so "
    "neither can be called right."
)
ONLY_UNOBSERVED = (
    "The results are further off when nothing observes them, so the judged steps do not explain "
    "them. Suspect a race, or memory that is used again too early."
)
# An error is large from this on, or from that many roundings of a half type.
_LARGE_ERROR, _MANY_ROUNDINGS = 0.01, 64
_MUCH_NEARER = 10  # times
_AT_FAULT = {
    None: "In the compiled model, {}",
    "dynamo": "As captured by Dynamo, {}",
    "autograd": "As traced by AOTAutograd, {}",
    "decomposition": "Once decomposed, {}",
    "conversion": "Once converted, {}",
    "graph-pass": "After a graph pass, {}",
    "codegen": "The compiled kernel for {}",
}
_GROWS_BECAUSE = {
    "rounding": "The difference {grows} at {op}, {change}.",
    "tie": "At {op}, a rounding-sized change decides a near tie the other way, {change}.",
    "quantization": "At {op}, values between two levels round the other way, {change}.",
}
_UNDISTURBED = {
    True: "Observing changed no bit of the result.",
    False: "Observing changed the result.",
    None: "The program does not give the same bits twice, even unobserved.",
}


def culprit(finding: Finding) -> Culprit:
    suspects = finding.suspects
    in_order = in_program_order(suspects)
    return Culprit(
        finding.stage,
        finding.pass_name,
        finding.phase,
        tuple(op.kind for op in in_order),
        tuple(name for op in in_order for name in op.outputs),
        finding.all_lines,
        next((op.module for op in suspects), None),
    )


def culprit_sentences(finding: Finding) -> Iterator[str]:
    if finding.crash is None:
        yield fault(finding)
    else:
        yield str(finding.crash).partition("\n")[0]
        if len(finding.suspects) > 1:
            count = counted(len(finding.suspects), "operation")
            yield f"The crash needs {count} together, above all {finding.suspects[0].kind}."
        if finding.pass_name:
            yield f"The crash is gone without the pass {finding.pass_name}."
    if finding.gone_if:
        yield f"It is gone if {finding.gone_if}."
    if finding.cause:
        yield finding.cause
    if finding.needs_earlier_calls:
        yield "It needs the earlier calls: compiled afresh for this call, the model is right."


def fault(finding: Finding) -> str:
    what = _kinds(finding.suspects) or finding.result or "this step"
    if finding.phase == "backward":
        what = f"the gradient of {what}"
    subject = ("Against float64, {}" if finding.is_eager else _AT_FAULT[finding.stage]).format(what)
    if finding.pass_name:
        subject = f"After {finding.pass_name}, {what}"
    is_slight = finding.mismatch.severity <= Severity.MINOR
    return f"{subject} is {'slightly off' if is_slight else 'wrong'} {finding.mismatch.text}."


def stage(finding: Finding) -> str:
    where = f", step {finding.step.index}" if finding.step else ""
    return f"Stage: {finding.stage or ('eager' if finding.is_eager else 'not settled')}{where}."


def agreement(comparison: Comparison) -> str:
    reference = comparison.reference
    given = ", given the compiled run's own random numbers" if reference.shares_draws else ""
    return f"The results agree with {reference.name}{given}."


def differs(comparison: Comparison, found: Difference) -> str:
    name = comparison.reference.name
    if not found.error:
        return f"{found.name} differs from {name} only where it is zero apart from rounding."
    return f"{found.name} differs from {name} by a relative {found.error:.2g}."


def result(comparison: Comparison, found: Difference) -> str:
    """How one result of two models or runs differs."""
    got, want = comparison.actual[found.name], comparison.expected[found.name]
    error = measure.relative_error(got, want, math.inf)
    how = f"by a relative {error:.2g}" if 0 < error < math.inf else comparison.mismatch(found).text
    return f"The result {found.name} differs {how}."


def beyond(max_error: float) -> str:
    return f"The results differ by more than the {max_error:g} that max_error allows."


def unexplained(comparison: Comparison, found: Sequence[Difference]) -> str:
    if comparison.doubt:
        names = listing([each.name for each in found], most=3)
        return f"Not compared: {names}, since {comparison.doubt}."
    return f"No step explains why {found[0].name} is wrong {comparison.mismatch(found[0]).text}."


def harmless(comparison: Comparison, worst: Difference, overflow: Operation | None) -> list[str]:
    sentences = [f"{differs(comparison, worst).removesuffix('.')}, but no step is at fault."]
    if (error := _better_error(comparison, worst)) is not None:
        sentences[0] += f" The compiled result is better: against float64 it errs by {error:.2g}."
        if overflow:
            where = overflow.lines[0] if overflow.lines else overflow.outputs[0]
            sentences.append(f"In true float16, {overflow.kind} ({where}) overflows.")
    elif is_unstable(comparison, worst):
        sentences.append(
            "The model is numerically unstable on these inputs: it turns rounding into an error "
            f"of that size{', with this compiler or any other' * comparison.reference.is_compiled}."
        )
    if comparison.reference.shares_draws:
        sentences.append("Both runs had the compiled run's own random numbers.")
    return sentences


def settings(kernels: Sequence[Audit]) -> Iterator[str]:
    """A sentence for each setting that lets steps give up precision."""
    steps = Counter(reduced for audit in kernels for reduced in audit.reduced if reduced.setting)
    for reduced, count in steps.items():
        how = "with partial sums in a half type"
        how = f"in {reduced.operand_type}" if reduced.operand_roundoff else how
        yield f"{reduced.setting} lets {counted(count, 'step')} compute {how}."


def is_unstable(comparison: Comparison, found: Difference) -> bool:
    return found.error > max(_LARGE_ERROR, _MANY_ROUNDINGS * comparison.roundoff(found))


def _better_error(comparison: Comparison, found: Difference) -> float | None:
    """The compiled result's error, where the difference is the reference's own."""
    if comparison.is_usual or not comparison.reference.is_compiled:
        return None
    values = comparison.actual[found.name], comparison.expected[found.name]
    exact = results.in_float64(found.name, values[1], comparison.exact)
    if exact is None:
        return None
    compiled, reference = (measure.relative_error(value, exact) for value in values)
    return compiled if reference > _MUCH_NEARER * compiled else None


def growths(found: Sequence[Growth]) -> Iterator[str]:
    """A sentence for each, the largest first."""
    for rank, growth in enumerate(found):
        op = growth.operation
        details = [f"step {growth.step.index}", growth.step.name] if growth.step else []
        details += map(str, op.lines[:1]) if op and rank else ()  # the first is in the headline
        where = (op.kind if op else "one step") + (f" ({', '.join(details)})" if details else "")
        change = f"and the relative error goes from {growth.before:.2g} to {growth.after:.2g}"
        grows = "also grows" if rank else "grows most"
        yield _GROWS_BECAUSE[growth.cause].format(op=where, change=change, grows=grows)


def sampled(steps: Audit) -> list[str]:
    """For steps that were followed by samples, of which a small value's is all of it."""
    is_partial = any(row.picture and row.picture.is_sample for row in steps.rows)
    return ["The growth of the difference is estimated from samples."] * is_partial


def coverage(found: Coverage) -> str:
    if found.checked < found.steps:
        return f"{found.checked:,} of {counted(found.steps, 'step')} checked."
    if found.steps == 0:
        return "The compiled program runs no step."
    return (
        "Its one step was checked." if found.steps == 1 else f"All {found.steps:,} steps checked."
    )


def undisturbed(value: bool | None, stand_in: str | None = None) -> str:
    if stand_in is None:
        return _UNDISTURBED[value]
    return f"The steps are those of {stand_in}. {_UNDISTURBED[value].replace('Observing', 'That')}"


def as_one_step(stand_in: str | None) -> str:
    return f"The program was judged as one step, since {stand_in} does not show the difference."


def other_findings(findings: Iterable[Finding], culprit_found: bool) -> list[str]:
    """Warnings for the steps that are off without being the culprit."""
    ending = "" if culprit_found else " The results do not show it."
    warnings = []
    for finding in findings:
        if finding.mismatch.severity > Severity.FAINT:
            blamed = culprit(finding)
            where = blamed.lines[0] if blamed.lines else listing(blamed.values, most=3)
            warnings.append(f"{where}: {fault(finding)}{ending}" if where else fault(finding))
    return warnings


def in_program_order(suspects: Sequence[Operation]) -> list[Operation]:
    """Suspects mostly come last first. Their lines, or else what they read, say better."""
    ordered = list(reversed(suspects))
    if all(op.lines for op in ordered) and len({op.lines[0].file for op in ordered}) == 1:
        return sorted(ordered, key=lambda op: op.lines[0].line)
    for at in range(len(ordered)):
        later = {name for op in ordered[at:] for name in op.outputs}
        ready = (k for k in range(at, len(ordered)) if later.isdisjoint(ordered[k].inputs))
        ordered.insert(at, ordered.pop(next(ready, at)))
    return ordered


def _kinds(operations: Sequence[Operation]) -> str:
    kinds = list(dict.fromkeys(op.kind for op in in_program_order(operations)))
    return " + ".join(kinds if len(kinds) <= 6 else [*kinds[:3], "...", *kinds[-2:]])
