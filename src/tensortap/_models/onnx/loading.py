"""Reading an ONNX model, and refusing one that is damaged."""

from __future__ import annotations

import copy
import heapq
import mmap
from collections import defaultdict
from pathlib import Path

import onnx
import onnx.inliner

from tensortap._core.errors import Error, first_line
from tensortap._core.files import require_file
from tensortap._models.onnx import nodes, wire
from tensortap._models.onnx.nodes import Node, Proto
from tensortap._models.onnx.weights import OnDisk


def read(path: Path) -> tuple[Proto, dict[str, OnDisk]]:
    """The model in a file, without its external data and without the large weights listed."""
    require_file(path)
    with path.open("rb") as file:
        content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    damaged = Error(f"{path} is truncated, or is not an ONNX model. Export or download it again.")
    try:
        with content:
            model, left = wire.parse(content)
    except Exception as error:  # protobuf's own error class depends on its build
        raise damaged from error
    if not (model.HasField("graph") and model.opset_import):
        raise damaged
    return model, {name: OnDisk(path, span) for name, span in left.items()}


def without_functions(model: Proto) -> Proto:
    """The model with the bodies of its local functions in place of their calls."""
    if not model.functions:
        return model
    try:
        return onnx.inliner.inline_local_functions(_with_defaults(model))
    except Exception as error:
        raise Error(f"The model's local functions are invalid: {first_line(error)}") from error


def _with_defaults(model: Proto) -> Proto:
    """The inliner drops the default attributes of a function, so each call is given them."""
    defaults = {(f.domain, f.name, f.overload): f.attribute_proto for f in model.functions}
    if not any(defaults.values()):
        return model
    model = copy.deepcopy(model)
    for node in nodes.walk([*model.graph.node, *(x for f in model.functions for x in f.node)]):
        given = {attribute.name for attribute in node.attribute}
        known = defaults.get((node.domain, node.op_type, node.overload), ())
        node.attribute.extend(x for x in known if x.name not in given)
    return model


def in_order(graph: Proto) -> list[Node]:
    """The nodes, each after those that it reads. Runtimes accept files in any order."""
    listed = list(graph.node)
    given = {*nodes.stored(graph), *(value.name for value in graph.input)}
    awaited = [set(nodes.reads(node)) - given for node in listed]
    readers = defaultdict(list)
    for position, names in enumerate(awaited):
        for name in names:
            readers[name].append(position)
    ready = [position for position, names in enumerate(awaited) if not names]
    ordered = []
    while ready:
        node = listed[heapq.heappop(ready)]
        ordered.append(node)
        for name in nodes.yields(node):
            if name in given:
                raise Error(f"The model is invalid: it defines {name!r} twice.")
            given.add(name)
            for position in readers[name]:
                awaited[position].remove(name)
                if not awaited[position]:
                    heapq.heappush(ready, position)
    lacking = [name for names in awaited for name in sorted(names)]
    lacking.extend(value.name for value in graph.output if value.name not in given)
    if lacking:
        raise Error(f"The model is invalid: nothing computes {lacking[0]!r} before it is used.")
    return ordered
