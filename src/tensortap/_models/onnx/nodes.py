"""Reading ONNX nodes: what they use and yield, how they are written, and where they came from."""

from __future__ import annotations

import ast
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx

from tensortap._core import lines
from tensortap._core.records import Line, Value

Node: TypeAlias = Any  # onnx.NodeProto
Proto: TypeAlias = Any  # any other ONNX message

_MOST_ATTRIBUTE_CHARACTERS = 60


def is_standard(node: Node) -> bool:
    return node.domain in ("", "ai.onnx")


def has_schema(node: Node) -> bool:
    """Whether the specification defines it. Runtimes put operators of their own in its domain."""
    return is_standard(node) and bool(onnx.defs.has(node.op_type))


def subgraphs(node: Node) -> Iterator[Proto]:
    for attribute in node.attribute:
        if attribute.type == onnx.AttributeProto.GRAPH:
            yield attribute.g
        elif attribute.type == onnx.AttributeProto.GRAPHS:
            yield from attribute.graphs


def walk(nodes: Iterable[Node]) -> Iterator[Node]:
    """These nodes and all that are nested in them."""
    pending = list(nodes)
    while pending:
        node = pending.pop()
        yield node
        for graph in subgraphs(node):
            pending.extend(graph.node)


def stored(graph: Proto) -> dict[str, Proto]:
    """The initializers of a graph, dense or sparse, by name."""
    dense = {tensor.name: tensor for tensor in graph.initializer}
    return dense | {tensor.values.name: tensor for tensor in graph.sparse_initializer}


def reads(node: Node) -> tuple[str, ...]:
    """The inputs of a node, then the outer values that its subgraphs use."""
    names = [name for name in node.input if name]
    for graph in subgraphs(node):
        local = {*stored(graph), *(value.name for value in graph.input)}
        local.update(name for inner in graph.node for name in inner.output)
        used = [name for inner in graph.node for name in reads(inner)]
        used.extend(value.name for value in graph.output)
        names.extend(name for name in dict.fromkeys(used) if name not in local)
    return tuple(names)


def yields(node: Node) -> tuple[str, ...]:
    return tuple(name for name in node.output if name)


def renamed(
    body: Iterable[Node], read: Callable[[str], str], written: Callable[[str], str]
) -> list[Node]:
    """Copies of nodes, with other names for the values that they read and write."""
    copies = []
    for node in body:
        copies.append(copy := onnx.NodeProto())
        copy.CopyFrom(node)
        outer = set(reads(node))
        for inner in walk([copy]):
            inner.input[:] = [read(name) if name in outer else name for name in inner.input]
        copy.output[:] = [name and written(name) for name in node.output]
    return copies


def attributes(node: Node) -> dict[str, Any]:
    values = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
    return {
        name: value.decode(errors="replace") if isinstance(value, bytes) else value
        for name, value in values.items()
    }


def opsets(model: Proto) -> dict[str, int]:
    return {"" if o.domain == "ai.onnx" else o.domain: o.version for o in model.opset_import}


def code(node: Node) -> str:
    """A node as a line of code, as in `y = Softmax(x, axis=1)`."""
    settings = (f"{name}={_brief(value)}" for name, value in attributes(node).items())
    arguments = ", ".join([*(name or "None" for name in node.input), *settings])
    return f"{', '.join(yields(node))} = {node.op_type}({arguments})"


def _brief(value: Any) -> str:
    if hasattr(value, "SerializeToString"):
        return "..."
    text = f"{value:.7g}" if isinstance(value, float) else repr(value)
    return text if len(text) <= _MOST_ATTRIBUTE_CHARACTERS and text.isprintable() else "..."


def type_of(value: Value) -> Proto:
    """The ONNX type of an array or of a sequence of arrays."""
    if isinstance(value, list):
        dtype = value[0].dtype if value else np.dtype(np.float32)
        element = onnx.helper.make_tensor_type_proto(_element_type(dtype), None)
        return onnx.helper.make_sequence_type_proto(element)
    return onnx.helper.make_tensor_type_proto(_element_type(value.dtype), value.shape)


def _element_type(dtype: np.dtype[Any]) -> int:
    known = np.dtype(object) if dtype.kind in "SU" else dtype
    return int(onnx.helper.np_dtype_to_tensor_dtype(known))


def declare(values: Mapping[str, Value]) -> list[Proto]:
    return [onnx.helper.make_value_info(name, type_of(value)) for name, value in values.items()]


def assemble(
    like: Proto,
    nodes: Iterable[Node],
    inputs: Sequence[Proto],
    outputs: Sequence[Proto],
    initializers: Iterable[Proto] = (),
) -> Proto:
    """A model of these nodes, with the operator sets and functions of the model `like`."""
    # From version 4 on, an initializer need not be an input as well.
    model = onnx.ModelProto(ir_version=max(like.ir_version, 4), opset_import=like.opset_import)
    model.functions.extend(like.functions)
    graph = model.graph
    graph.name = "part"
    graph.node.extend(nodes)
    graph.input.extend(inputs)
    graph.output.extend(outputs)
    for tensor in initializers:
        is_sparse = isinstance(tensor, onnx.SparseTensorProto)
        (graph.sparse_initializer if is_sparse else graph.initializer).append(tensor)
    return model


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
    scopes = name.split("/")[1:-1] if name.startswith("/") else []
    # The child of a Sequential repeats its name, as in `/blocks/blocks.1/Add`.
    pairs = itertools.pairwise([*scopes, ""])
    return ".".join(scope for scope, inner in pairs if not inner.startswith(f"{scope}.")) or None
