"""Where an FX node comes from: its source lines and its module."""

from __future__ import annotations

import re
from typing import Any

import torch

from tensortap._core import lines
from tensortap._core.records import Line, Phase

_TABLES = {"_modules", "_parameters", "_buffers", "__dict__", "_orig_mod", "getattr"}


def lines_of(node: torch.fx.Node) -> tuple[Line, ...]:
    return lines.parse_stack(node.meta.get("stack_trace"))


def own_lines_of(node: torch.fx.Node) -> frozenset[Line]:
    """Without PyTorch's own lines, which differ between eager's stack and the compiler's."""
    return frozenset(line for line in lines_of(node) if not lines.is_plumbing(line.file))


def phase_of(node: torch.fx.Node) -> Phase:
    return "backward" if node.meta.get("partitioner_tag") == "is_backward" else "forward"


def dotted(source: str) -> str:
    """Dynamo's `L['self']._modules['fc']` as `fc`."""
    words = [word for word in re.findall(r"\w+", source) if word not in _TABLES]
    if source.startswith(("L[", "G[", "getattr(")):
        words = words[1:]
    return ".".join(words[1:] if words[:1] == ["self"] else words)


class ModulePaths:
    """Paths from the model's root, which a graph that starts inside a submodule does not know."""

    def __init__(self, root: Any = None, current: Any = None) -> None:
        modules = root.named_modules() if isinstance(root, torch.nn.Module) else ()
        self._by_id = {str(id(module)): path for path, module in modules}
        self._outside_any = self._by_id.get(str(id(current)))

    def of_module(self, module: Any) -> str | None:
        return self._by_id.get(str(id(module))) or None

    def of(self, node: torch.fx.Node) -> str | None:
        stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack")
        if not stack:
            return self._outside_any or None
        key, entry = list(stack.items())[-1]
        source = entry[0] if isinstance(entry, tuple | list) else key
        return self._by_id.get(key.partition("@")[0], dotted(source)) or None
