"""A PyTorch model under the `fx` back end."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.utils import _pytree as pytree

from tensortap._compilers.dynamo import redirect
from tensortap._compilers.dynamo.captured import Captured
from tensortap._compilers.dynamo.compiled import Compiled
from tensortap._compilers.dynamo.subject import DynamoSubject
from tensortap._compilers.fx.stepper import Stepper
from tensortap._core.observer import Observer
from tensortap._core.results import Results
from tensortap._core.subject import Call, Subject
from tensortap._models.pytorch.failures import explained
from tensortap._models.pytorch.interpreter import interpret
from tensortap._models.pytorch.origins import ModulePaths
from tensortap._models.pytorch.translation import Labelling


def open_fx(model: Any, call: Call, options: Mapping[str, Any], backward: bool) -> Subject:
    is_graph = isinstance(model, torch.fx.GraphModule)
    return (_GivenGraph if is_graph else _FxSubject)(model, call, options, backward)


class SteppingBackend:
    """A Dynamo back end that reports each node to whoever observes."""

    def __init__(
        self, observer: Callable[[], Observer | None], root: Callable[[], Any] = lambda: None
    ) -> None:
        self._observer = observer
        self._root = root

    def __call__(self, module: torch.fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        captured = Captured(module, self._root())

        def is_step(node: Node) -> bool:
            is_tensor = isinstance(node.meta.get("example_value"), torch.Tensor)
            return node.op != "placeholder" or (is_tensor and not captured.is_weight(node))

        stepper = Stepper(captured.module.graph, captured.labelling(), is_step)

        def run(*arguments: Any) -> Any:
            with redirect.suspended():
                return stepper.run(arguments, self._observer())

        return run


class _FxSubject(DynamoSubject):
    name = "fx"
    plain_name = "eager"
    plain_backend = staticmethod(lambda settings: lambda module, examples: module.forward)

    def __init__(self, model: Any, call: Call, options: Mapping[str, Any], backward: bool) -> None:
        super().__init__(model, call, options, backward)
        if backward:
            self.note("On fx, autograd runs the backward pass, without steps.")
        backend = SteppingBackend(self.observer.get, lambda: self.model.function)
        self.instrumented = Compiled(self.history, self.keywords, lambda _: backend)


class _GivenGraph(_FxSubject):
    """A GraphModule is captured already, and its own nodes are the steps."""

    def __init__(self, model: Any, call: Call, options: Mapping[str, Any], backward: bool) -> None:
        super().__init__(model, call, options, backward)
        self._graph = copy.deepcopy(model.graph)  # to hold example values
        self._graph.owning_module = model
        with self.model.preserving(None) as scratch, explained("fails"), torch.no_grad():
            interpret(self._graph, self._arguments(*scratch.args, **scratch.kwargs), _note_example)
        paths = ModulePaths(model)
        labelling = Labelling(module=lambda n: n.target if n.op == "call_module" else paths.of(n))
        self._stepper = Stepper(self._graph, labelling, lambda node: True)

    def observable(self) -> Callable[..., Any]:
        return self._run

    def _arguments(self, *args: Any, **kwargs: Any) -> list[Any]:
        bound = inspect.signature(self.model.function.forward).bind(*args, **kwargs)
        bound.apply_defaults()
        return list(self.model.function.graph.process_inputs(*bound.arguments.values()))

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        result = self._stepper.run(self._arguments(*args, **kwargs), self.observer.get())
        return self.model.function.graph.process_outputs(result)

    def plain(self) -> Results:
        return self.model.results(self.model.function, "fails")


def _note_example(node: Node, value: Any) -> None:
    node.meta["val"] = pytree.tree_map_only(torch.Tensor, lambda x: x.detach().to("meta"), value)
