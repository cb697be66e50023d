"""Derivatives that a compiled graph gets wrong although each of its kernels is right."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch.fx import Node

from tensortap._core import lines
from tensortap._core.findings import Finding, Mismatch
from tensortap._core.graph import Operation, as_operation
from tensortap._core.records import Line
from tensortap._core.results import NoReference
from tensortap._models.pytorch import gradients, origins
from tensortap._models.pytorch.code import kind_of
from tensortap._models.pytorch.eager_call import EagerRun
from tensortap._models.pytorch.originals import Edge, ProgramTensor, is_dense, memory_of
from tensortap._numerics.comparison import Comparison
from tensortap._watch.torch_compile.captured_graph import GraphCall


def overwritten_and_needed(call: GraphCall) -> tuple[ProgramTensor, Node] | None:
    """An input that has changed since the forward pass, and the node that saved it in eager."""
    changed = {memory: x for x in call.originals.overwritten() for memory in x.memories()}
    roots = map(_edge, call.run.roots.values()) if call.run and changed else ()
    for node in gradients.nodes_behind(roots):
        for tensor in filter(is_dense, _saved_by(node)):
            if original := changed.get(memory_of(tensor)):
                return original, next(
                    x for after, x in call.numbered if after > node._sequence_nr()
                )
    return None


def _saved_by(node: Any) -> Iterator[torch.Tensor]:
    names = [name for name in dir(node) if name.startswith("_saved_") or name == "saved_tensors"]
    for saved in (getattr(node, name) for name in names):
        each = saved if isinstance(saved, tuple) else [saved]
        yield from (x for x in each if isinstance(x, torch.Tensor))


def on_overwritten(original: ProgramTensor, reader: Node, comparison: Comparison) -> Finding:
    """The reference has read the new numbers, where eager PyTorch itself would have raised."""
    if comparison.is_gross:
        raise NoReference(f"needs {original.name}, which the program has since changed")
    mismatch = Mismatch(f"in that it reads {original.name}, which has since been overwritten")
    remedy = (
        f"Eager PyTorch raises an error here. Change {original.name} only after the backward pass, "
        "or give the model a copy."
    )
    return Finding("autograd", mismatch, (_operation(reader),), "backward", cause=remedy)


def lost_way(call: GraphCall, output: str, through: Collection[str]) -> Finding | None:
    """The fault, if in eager one of the outputs `through` is computed from `output`."""
    roots = (call.run or EagerRun(call)).roots
    others = (name for name in through if name in roots and output in roots)
    other = next(
        (x for x in others if gradients.leads_to(_edge(roots[x]), _edge(roots[output]))), ""
    )
    if not other:
        return None
    nodes = {call.graph.name(node): node for node in call.graph.outputs if node}
    early, late = (_described(nodes[name]) if name in nodes else name for name in (output, other))
    frames = traceback.walk_stack(sys._getframe())
    asking = lines.from_stack(Line(frame.f_code.co_filename, number) for frame, number in frames)
    mismatch = Mismatch(f"in that it lacks all that comes through {late}")
    suspects = (_operation(nodes[output]),) if output in nodes else ()
    remedy = (
        f"Compiled together, {early} and {late} are siblings, and neither depends on the other. "
        "Compute the second in another compiled function than the first."
    )
    return Finding(
        "autograd", mismatch, suspects, "backward", lines=asking[:1], result=output, cause=remedy
    )


def _edge(tensor: torch.Tensor) -> Edge:
    return tensor.grad_fn, tensor.output_nr


def _described(node: Node) -> str:
    return next((f"the result of {line}" for line in origins.lines_of(node)), str(node.name))


def _operation(node: Node) -> Operation:
    return as_operation(kind_of(node), origins.lines_of(node))
