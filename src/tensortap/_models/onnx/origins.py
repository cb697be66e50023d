"""Where a node came from, as far as its exporter wrote that down."""

from __future__ import annotations

import ast
import functools

from tensortap._core import lines
from tensortap._core.records import Line
from tensortap._models.onnx.nodes import Node


def lines_and_module(node: Node) -> tuple[tuple[Line, ...], str | None]:
    notes = {entry.key: entry.value for entry in node.metadata_props}
    stack = notes.get("pkg.torch.onnx.stack_trace")
    scopes = notes.get("pkg.torch.onnx.name_scopes")
    return (
        _parse_stack(stack) if stack else (),
        _innermost_module(scopes) if scopes else _module_in_name(node.name),
    )


_parse_stack = functools.lru_cache(maxsize=1024)(lines.parse_stack)


def _innermost_module(scopes: str) -> str | None:
    """From the exporter's list of enclosing module paths, which ends with the node's own name."""
    try:
        path = ast.literal_eval(scopes)[-2]
    except (ValueError, SyntaxError, TypeError, LookupError, RecursionError, MemoryError):
        return None
    return path if path and isinstance(path, str) else None


def _module_in_name(name: str) -> str | None:
    """From a name such as `/encoder/layer.0/Add`, as the TorchScript exporter gave them."""
    return ".".join(name.split("/")[1:-1]) or None if name.startswith("/") else None
