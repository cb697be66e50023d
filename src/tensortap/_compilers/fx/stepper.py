"""Reporting each node of an FX graph as a step."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.utils import _pytree as pytree

from tensortap._core.graph import Graph, Kernel, Operation
from tensortap._core.observer import Observer, Tap
from tensortap._core.records import Value
from tensortap._models.pytorch import code
from tensortap._models.pytorch.evaluation import example_of
from tensortap._models.pytorch.interpreter import interpret, plain
from tensortap._models.pytorch.translation import Labelling, Translation


class Stepper:
    """A graph whose nodes have example values, ready to be run for an observer."""

    def __init__(
        self, graph: torch.fx.Graph, labelling: Labelling, is_step: Callable[[Node], bool]
    ) -> None:
        self._graph = graph
        self._labelling = labelling
        self._translation = Translation(graph, labelling, follow_writes=False)
        self._kernels = {node: self._kernel(node) for node in graph.nodes if is_step(node)}
        overwritten = frozenset(
            name
            for node, name in self._translation.name_of_input.items()
            if not isinstance(example_of(node), torch.nn.Parameter)
        )
        self._declared = Graph(tuple(self._kernels.values()), overwritten=overwritten)

    def _kernel(self, node: Node) -> Kernel:
        name = self._labelling.name(node)
        statement = self._labelling.statement or (lambda n: code.statement(n, self._labelling.name))
        describe = functools.partial(statement, node)
        if node.op == "placeholder":
            operation = self._handing_on(node, [_given(name)], describe)
            examples = [example_of(node)]
        elif node.op == "output":
            leaves = pytree.tree_leaves(node.args[0])
            examples = [e for x in leaves if isinstance(x, Node) for e in _leaves(example_of(x))]
            operation = self._handing_on(
                node, list(filter(None, self._translation.outputs)), describe
            )
        else:
            operation = self._translation.operations[node]
            stands_for = node.args[0] if node.target is operator.setitem else node
            examples = _leaves(example_of(stands_for))
        pairs = zip(operation.outputs, examples, strict=False)
        shown = tuple(output for output, example in pairs if isinstance(example, torch.Tensor))
        hidden = tuple(output for output in operation.outputs if output not in shown)
        # Replaying a node without a tensor, like the start of an autocast block, could do harm.
        return Kernel(shown, (operation,) if shown else (), hidden, name, describe)

    def _handing_on(self, node: Node, inputs: list[str], describe: Callable[[], str]) -> Operation:
        name = self._labelling.name(node)
        outputs = [name] if len(inputs) == 1 else [f"{name}[{i}]" for i in range(len(inputs))]
        return Operation(node.op, tuple(inputs), tuple(outputs), lambda x, _: x, describe)

    def run(self, arguments: Sequence[Any], observer: Observer | None) -> Any:
        if observer is None:
            return interpret(self._graph, arguments)
        inputs = dict(zip(self._translation.inputs, arguments, strict=True))
        given = {_given(name): value for name, value in inputs.items()}
        run = _Run(observer.enter(self._declared, inputs | given), inputs)
        for_node = self._kernels.get

        def on_node(node: Node, value: Any) -> None:
            if kernel := for_node(node):
                run.report(kernel, dict(self._named(node, kernel, value)))
            if code.is_launch(node):  # its writes move no version counter
                run.refresh(lambda reference, version: reference() is not None)

        result = interpret(self._graph, arguments, on_node)
        run.leave(self._declared.kernels[-1].values)
        return result

    def _named(self, node: Node, kernel: Kernel, value: Any) -> Iterator[tuple[str, Value]]:
        names = kernel.operations[0].outputs if kernel.operations else kernel.hidden
        if node.op == "output":
            spec = pytree.tree_flatten(plain(node.args[0]))
            parts = zip(spec[0], spec[1].flatten_up_to(value), strict=True)
            leaves = [
                x for source, part in parts if isinstance(source, Node) for x in _leaves(part)
            ]
        else:
            leaves = [value] if names == (kernel.label,) else _leaves(value)
        return zip(names, leaves, strict=False)


class _Run:
    """Reports the steps of one run, and the writes that change earlier values through a view."""

    def __init__(self, tap: Tap, inputs: Mapping[str, Value]) -> None:
        self._tap = tap
        self._last: Mapping[str, Value] = {}
        self._versions: dict[str, tuple[torch.utils.weak.TensorWeakRef, int]] = {}
        self._track(inputs)

    def report(self, kernel: Kernel, values: Mapping[str, Value]) -> None:
        self._last = values
        self._tap.step(kernel, values, None)
        operands = (self._versions.get(name) for name in kernel.reads)
        if not kernel.operations or any(_was_written(*x) for x in operands if x):
            self.refresh(_was_written)
        self._track(values)

    def refresh(self, may_differ: Callable[[torch.utils.weak.TensorWeakRef, int], bool]) -> None:
        changed = {name: x[0]() for name, x in self._versions.items() if may_differ(*x)}
        self._tap.refresh(changed)
        self._track(changed)

    def leave(self, names: Sequence[str]) -> None:
        self._tap.leave({name: self._last[name] for name in names})

    def _track(self, values: Mapping[str, Value]) -> None:
        for name, value in values.items():
            if isinstance(value, torch.Tensor) and not value.is_inference():
                self._versions[name] = torch.utils.weak.TensorWeakRef(value), value._version


def _given(name: str) -> str:
    """What the step of an input reads."""
    return f"{name} as given"


def _was_written(reference: torch.utils.weak.TensorWeakRef, version: int) -> bool:
    tensor = reference()
    return tensor is not None and tensor._version != version


def _leaves(value: Any) -> list[Any]:
    is_nested = isinstance(value, tuple | list) and not isinstance(value, torch.Size)
    return pytree.tree_leaves(value) if is_nested else [value]
