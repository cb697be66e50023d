"""The first stage of a conversion: eager PyTorch against the exported program."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace

import torch

from tensortap._core.findings import Audit, Finding, Mismatch
from tensortap._core.records import Value
from tensortap._core.results import Results
from tensortap._models.exported.program import Exported
from tensortap._numerics import results
from tensortap._numerics.pairing import audit_pairs


def audit_export(exported: Exported) -> Audit:
    """Judge the capture of the model, and then the decomposition of its operators."""
    gaps = [exported.replayed.gaps.get(name) for name in exported.used_outside]
    if reasons := list(dict.fromkeys(filter(None, gaps))):
        return Audit(blind_spots=[f"the exported program: {reason}" for reason in reasons])
    reference = exported.model.reference()
    wrong = _first_wrong(exported, reference)
    if wrong is None:
        return Audit()
    if results.differing(exported.model.reference(), reference):
        return Audit(blind_spots=["the exported program: the model does not repeat"])
    captured = exported.captured
    if not captured.replayed.gaps and (wrong := _first_wrong(captured, reference)):
        return Audit(findings=[_wrong_capture(captured, *wrong)])
    return _audit_decomposition(captured, exported)


def _first_wrong(exported: Exported, reference: Results) -> tuple[str, Mismatch] | None:
    actual = exported.results(exported.replayed.values)
    # Tensors that the model merely stores, and writes that are not yet outputs, are not in there.
    names = results.differing(actual, {k: v for k, v in reference.items() if k in actual})
    found = ((name, results.mismatch_of(name, actual, reference)) for name in names)
    return next(((name, mismatch) for name, mismatch in found if mismatch), None)


def _wrong_capture(captured: Exported, result: str, mismatch: Mismatch) -> Finding:
    """No operation is wrong in itself, so all that leads to the result is under suspicion."""
    values = captured.replayed.values
    wrong = captured.results(values)[result]
    names = [name for name in captured.used_outside if values[name] is wrong]
    suspects = tuple(reversed(captured.source.behind(names)))
    text = (
        f"{mismatch.text} (in {result}; torch.export captured something other than what eager runs)"
    )
    return Finding("conversion", replace(mismatch, text=text), suspects, source=captured.source)


def _audit_decomposition(captured: Exported, exported: Exported) -> Audit:
    """Hold the values of the decomposed program to the operations that they replace."""
    counterparts = _counterparts(captured.program.graph, exported.program.graph)
    values = (exported.replayed.values[name] for name in counterparts.values())
    return audit_conversion(captured, counterparts, values)


def audit_conversion(exported: Exported, names: Iterable[str], values: Iterable[Value]) -> Audit:
    """Judge a later form of a program. `values` yields what that makes of each of `names`."""
    inputs = {**exported.weights, **exported.inputs()}
    audit = audit_pairs("conversion", exported.source, inputs, names, values)
    return replace(audit, findings=[replace(x, source=exported.source) for x in audit.findings])


def _counterparts(before: torch.fx.Graph, after: torch.fx.Graph) -> Mapping[str, str]:
    """For each node that has one, the node of the decomposed graph that has its value."""
    groups = defaultdict(list)
    for node in after.nodes:
        for origin in node.meta.get("from_node", ())[-1:]:
            groups[origin.name, origin.target].append(node)
    found = {}
    for node in before.nodes:
        group = groups[node.name, str(node.target)] if node.op == "call_function" else []
        used = [member for member in group if any(user not in group for user in member.users)]
        if len(used) == 1 and _is_new_tensor(node) and _is_new_tensor(used[0]):
            found[node.name] = used[0].name
    return found


def _is_new_tensor(node: torch.fx.Node) -> bool:
    writes = isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable
    return isinstance(node.meta.get("val"), torch.Tensor) and not writes
