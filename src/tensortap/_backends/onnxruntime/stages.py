"""Holding the values of one form of a program to the operations of the form before it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from tensortap._core.findings import Audit
from tensortap._core.graph import Graph, Kernel, Source
from tensortap._core.records import Stage, Value
from tensortap._numerics.audit import Auditor


def audit_values(
    stage: Stage,
    before: Source,
    inputs: Mapping[str, Value],
    names: Sequence[str],
    values: Iterable[Value],
) -> Audit:
    """`values` yields what the later form makes of each of `names`, in that order."""
    known: set[str] = set()
    kernels = []
    for name in names:
        kernels.append(Kernel((name,), before.behind([name], known)))
        known.add(name)
    auditor = Auditor(stage)
    tap = auditor.enter(Graph(tuple(kernels)), inputs)
    for kernel, value in zip(kernels, values, strict=True):
        tap.step(kernel, {kernel.values[0]: value}, None)
    tap.leave({})
    return auditor.audit
