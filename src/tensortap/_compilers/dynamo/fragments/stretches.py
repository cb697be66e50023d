"""Finding a crash that no fragment shows, by leaving stretches of the real model to eager."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx.passes.split_module import split_module

from tensortap._compilers.dynamo.captured import Captured
from tensortap._compilers.dynamo.compiled import run_once
from tensortap._compilers.dynamo.fragments.runner import FragmentRunner
from tensortap._compilers.dynamo.history import History
from tensortap._compilers.dynamo.redirect import Backend
from tensortap._core.errors import Error
from tensortap._core.experiments import Code, Fragments, WrongResult
from tensortap._core.findings import Finding
from tensortap._core.graph import Operation
from tensortap._models.pytorch.evaluation import example_of
from tensortap._models.pytorch.translation import Translation


class OperationRanges(Fragments):
    """The operations of all graphs of a model. A probe runs the model, and compiles only some."""

    def __init__(self, history: History, finding: Finding, runner: FragmentRunner) -> None:
        self._history, self._runner = history, runner
        # The number of each one's graph, in the order of the compiles, and the name of its node.
        self._places: dict[Operation, tuple[int, str]] = {}
        numbers = itertools.count()

        def backend(module: torch.fx.GraphModule, examples: Sequence[Any]) -> Any:
            captured, number = Captured(module, history.model.function), next(numbers)
            names = {node: name for name, node in captured.nodes.items()}
            nodes = Translation(captured.module.graph, captured.labelling(), False).nodes
            self._places |= {op: (number, names[x]) for op, x in nodes.items() if not op.internal}
            return module.forward

        run_once(history, runner.keywords, lambda _: backend)
        self.operations = tuple(self._places)
        self.suspects = [op for op in self.operations[::-1] if set(op.lines) & set(finding.lines)]

    def probe(self, operations: Sequence[Operation]) -> WrongResult | None:
        chosen, numbers = {self._places[op] for op in operations}, itertools.count()

        def make(settings: Mapping[str, Any]) -> Backend:
            def backend(module: torch.fx.GraphModule, examples: Sequence[Any]) -> Any:
                number = next(numbers)
                names = {name for graph, name in chosen if graph == number}
                return _partly(self._runner.backend(settings), names, module, examples)

            return backend

        crash = self._runner.crash
        assert crash is not None
        if crash.recurs_in(functools.partial(run_once, self._history, self._runner.keywords, make)):
            return WrongResult.of_crash(crash, self._runner.title, _no_code)
        return None


def of_finding(
    history: History, finding: Finding, runner: FragmentRunner
) -> Iterator[OperationRanges]:
    if finding.crash:
        yield OperationRanges(history, finding, runner)


def _partly(
    backend: Backend, names: Collection[str], module: torch.fx.GraphModule, examples: Sequence[Any]
) -> Any:
    """The graph, with each run of the named nodes compiled."""
    calls = [node for node in module.graph.nodes if node.op.startswith("call")]
    runs = [(x, list(nodes)) for x, nodes in itertools.groupby(calls, lambda x: x.name in names)]
    if len(runs) < 2:
        return backend(module, examples) if names else module.forward
    numbers = {node: number for number, (_, nodes) in enumerate(runs) for node in nodes}
    split = split_module(module, None, numbers.__getitem__, keep_original_order=True)
    for number in (number for number, (is_named, _) in enumerate(runs) if is_named):
        part = split.get_submodule(f"submod_{number}")
        compiled = backend(part, list(map(example_of, part.graph.find_nodes(op="placeholder"))))
        delattr(split, f"submod_{number}")
        setattr(split, f"submod_{number}", compiled)
    return split.forward


def _no_code() -> Code:
    raise Error("these operations crash only inside the model.")
