"""Edits of an exported program that keep one line's operators from Inductor."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch.fx import Node

from tensortap._core.findings import Finding
from tensortap._models.exported.program import Exported

_MOST_LINES = 3
_LEFT_TO_ATEN = """\
# Before aoti_compile_and_package, to leave {line} to PyTorch's own kernels:
for node in program.graph.nodes:
    if node.name in {names}:
        node.meta["custom"] = {{"fallback_to_eager": True}}"""
# That comes too late for a fault in a decomposition or a pass, which cannot look into this.
_AS_CUSTOM_OPERATORS = """\
# Before aoti_compile_and_package, to run {line} in eager.
# The package then needs a Python process in which these operators are defined.
import torch

def in_eager(node):
    target, arguments, sources = node.target, (node.args, node.kwargs), node.all_input_nodes
    def run(tensors):
        args, kwargs = torch.fx.map_arg(arguments, dict(zip(sources, tensors)).get)
        return target(*args, **kwargs).clone()
    schema = "(Tensor[] tensors) -> Tensor"
    operator = torch.library.custom_op(f"eager::{{node.name}}", run, mutates_args=(), schema=schema)
    operator.register_fake(run)
    node.target = getattr(torch.ops.eager, node.name).default
    node.args, node.kwargs = (sources,), {{}}
    return operator

operators = [in_eager(node) for node in program.graph.nodes if node.name in {names}]"""


def edits(exported: Exported, finding: Finding) -> Iterator[str]:
    """Python that changes `program`, for one suspect line after another."""
    for line in finding.all_lines[:_MOST_LINES]:
        nodes = [*dict.fromkeys(x for op, x in exported.nodes.items() if op.lines[:1] == (line,))]
        if nodes and finding.stage in ("codegen", None):
            yield _LEFT_TO_ATEN.format(line=line, names=[node.name for node in nodes])
        if names := [node.name for node in nodes if _is_pure(node)]:
            yield _AS_CUSTOM_OPERATORS.format(line=line, names=names)


def _is_pure(node: Node) -> bool:
    """Whether it makes one new tensor out of tensors."""
    if not isinstance(node.target, torch._ops.OpOverload) or not node.all_input_nodes:
        return False
    is_new = not (node.target.is_view or node.target._schema.is_mutable)
    return is_new and all(torch.is_tensor(x.meta.get("val")) for x in (node, *node.all_input_nodes))
