"""The calls that a model makes of PyTorch in eager, to cut up where it cannot be exported."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from tensortap._core.graph import Source
from tensortap._core.records import Value
from tensortap._core.replay import Replay
from tensortap._models.pytorch import objects, origins
from tensortap._models.pytorch.model import TorchModel
from tensortap._models.pytorch.translation import Labelling, Translation

_SUBSCRIPTS = {"__getitem__": operator.getitem, "__setitem__": operator.setitem}


class EagerTrace:
    """The example call as a `Form`. Its values are as the call left them, after any write."""

    def __init__(self, model: TorchModel) -> None:
        recorder = _Recorder(model.function)
        returned: list[Node] = []

        def function(*args: Any, **kwargs: Any) -> Any:
            with recorder:
                outputs = model.function(*args, **kwargs)
            tensors = filter(torch.is_tensor, pytree.tree_leaves(outputs))
            returned.extend(map(recorder.node_of, tensors))
            return outputs

        model.in_eager(function)
        labelling = Labelling(module=lambda node: node.meta.get("module"))
        translation = Translation(recorder.graph, labelling, follow_writes=False)
        self.nodes, self.source = translation.nodes, Source(translation.nodes)
        self.used_outside = [node.name for node in returned]
        given = {node.name: node.meta["val"] for node in translation.name_of_input}
        self.weights = {name: x for name, x in given.items() if id(x) in recorder.held}
        root = getattr(model.function, "__self__", model.function)
        is_module = isinstance(root, torch.nn.Module)
        registered = {*map(id, [*root.parameters(), *root.buffers()] if is_module else ())}
        self.attributes = {name for name, x in self.weights.items() if id(x) not in registered}
        for op, node in self.nodes.items():
            given.update(zip(op.outputs, pytree.tree_leaves(node.meta["val"]), strict=False))
        self.replayed = Replay(given)

    def as_tensor(self, name: str, value: Value) -> Any:
        return value.detach()


class _Recorder(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, root: Any) -> None:
        super().__init__()
        self.graph = torch.fx.Graph()
        self.held = {id(x): path for path, x in objects.reachable([("", root)])}
        self._paths = origins.ModulePaths(root)
        self._nodes: dict[int, Node] = {}  # each keeps its tensor alive

    def node_of(self, tensor: torch.Tensor) -> Node:
        if id(tensor) not in self._nodes:
            name = self.held.get(id(tensor), "x").lstrip(".")
            self._note(self.graph.create_node("placeholder", "x", name=name), tensor)
        return self._nodes[id(tensor)]

    def _note(self, node: Node, value: Any) -> None:
        node.meta["val"] = value
        if isinstance(value, torch.Tensor):
            self._nodes[id(value)] = node

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        result = func(*args, **kwargs)
        items = result if isinstance(result, tuple | list) else [result]
        has_tensors = bool(items) and all(map(torch.is_tensor, items))
        if name == "__get__" and not has_tensors:  # such as a shape
            return result
        read = pytree.tree_map_only(torch.Tensor, self.node_of, (tuple(args), kwargs))
        if name in ("__get__", "__set__"):
            access = getattr if name == "__get__" else setattr
            read = (read[0][0], func.__self__.__name__, *read[0][1:]), {}
            self._add("call_function", access, read, result)
        elif name in _SUBSCRIPTS:
            self._add(
                "call_function", _SUBSCRIPTS[name], read, args[0] if result is None else result
            )
        elif getattr(torch.Tensor, name, None) is func:
            self._add("call_method", name, read, result if has_tensors else None)
        else:
            self._add("call_function", func, read, result if has_tensors else None)
        return result

    def _add(self, kind: str, target: Any, arguments: Sequence[Any], value: Any) -> None:
        place = origins.here(self._paths)
        stack = "\n".join(f'File "{x.file}", line {x.line}' for x in reversed(place.lines))
        node = self.graph.create_node(kind, target, *arguments)
        node.meta.update(stack_trace=stack, module=place.module)
        is_several = isinstance(value, tuple | list)
        self._note(node, tuple(value) if is_several else value)
        for at, item in enumerate(value) if is_several else ():
            self._add("call_function", operator.getitem, [(node, at)], item)
