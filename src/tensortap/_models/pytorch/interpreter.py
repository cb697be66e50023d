"""Running an FX graph node by node."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node

from tensortap._models.pytorch.evaluation import execute
from tensortap._models.pytorch.origins import running_node

OnNode = Callable[[Node, Any], None]


def interpret(
    graph: torch.fx.Graph,
    arguments: Sequence[Any],
    on_node: OnNode = lambda node, value: None,
    attributes: Mapping[str, Any] | None = None,
) -> Any:
    """Run a graph with real effects, telling `on_node` each value and keeping none too long.

    `attributes` stand in for those of its module. Unlike FX's own interpreter, this leaves alone
    the global state that a compile in another thread relies on.
    """
    values: dict[Node, Any] = {}
    users_left = {node: len(node.users) for node in graph.nodes}
    given, outer = iter(arguments), running_node.get()
    try:
        for node in graph.nodes:
            if node.op == "placeholder":
                value = next(given)
            elif node.op == "get_attr" and attributes and node.target in attributes:
                value = attributes[node.target]
            elif node.op == "output":
                value = plain(torch.fx.node.map_arg(node.args[0], values.__getitem__))
            else:
                running_node.set(node if "stack_trace" in node.meta else outer or node)
                value = execute(node, values)
            values[node] = value
            on_node(node, values[node.args[0]] if node.target is operator.setitem else value)
            for source in node.all_input_nodes:
                users_left[source] -= 1
                if users_left[source] == 0:
                    del values[source]
    except BaseException:
        # The graph has taken `with` blocks apart, so nothing else would leave them.
        for pending in reversed(values.values()):
            if isinstance(pending, torch.autocast | torch.inference_mode):
                pending.__exit__(None, None, None)
        raise
    finally:
        running_node.set(outer)
    return value


def plain(value: Any) -> Any:
    """Without the immutable containers in which FX keeps arguments."""
    if isinstance(value, torch.fx.immutable_collections.immutable_dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, torch.fx.immutable_collections.immutable_list):
        return [plain(item) for item in value]
    return tuple(map(plain, value)) if type(value) is tuple else value
