"""Patterns that Inductor replaces by a call of its own lowering code, which eager cannot run."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch._inductor.pattern_matcher import LoweringPatternEntry
from torch.fx import Node
from torch.utils import _pytree as pytree

from tensortap._models.pytorch.evaluation import REFERENCE
from tensortap._models.pytorch.interpreter import interpret
from tensortap._torch import compat


def remembering_originals() -> contextlib.AbstractContextManager[None]:
    """Leave on each such call the nodes that it replaced, as its reference."""

    def wrap(original: Callable[..., None]) -> Callable[..., None]:
        def apply(entry: Any, match: Any, graph: torch.fx.Graph, node: Node) -> None:
            reference, users = _runnable(match, node), list(node.users)
            original(entry, match, graph, node)
            for source in (source for user in users for source in user.all_input_nodes):
                if reference and getattr(source.target, "args", (None,))[0] is match:
                    source.meta[REFERENCE] = reference

        return apply

    return compat.patched(LoweringPatternEntry, "apply", wrap)


def left_alone() -> contextlib.AbstractContextManager[None]:
    return compat.patched(LoweringPatternEntry, "apply", lambda original: lambda *args: None)


def _runnable(match: Any, last: Node) -> Callable[..., Any] | None:
    """The matched nodes as a function of the arguments that the replacement will have."""
    graph = torch.fx.Graph()
    leaves = pytree.tree_leaves((tuple(match.args), dict(match.kwargs)))
    holders = [graph.placeholder(f"argument{index}") for index in range(len(leaves))]
    copies = {x: holder for x, holder in zip(leaves, holders, strict=True) if isinstance(x, Node)}
    for node in sorted(set(match.nodes) - copies.keys()):
        if node.op != "call_function" or any(x not in copies for x in node.all_input_nodes):
            return None
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(copies[last])
    return lambda *args, **kwargs: interpret(graph, pytree.tree_leaves((args, kwargs)))
