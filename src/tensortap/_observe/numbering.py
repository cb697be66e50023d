"""Giving steps and values indices and names that are unique across the graphs of one call."""

from __future__ import annotations

import functools
import weakref
from collections import Counter
from collections.abc import Mapping

from tensortap._core.graph import Graph, Kernel
from tensortap._core.records import Anatomy, Step, step_with

# Steps are the same in every call, so each is built once.
_steps: weakref.WeakKeyDictionary[Graph, dict[tuple[Kernel, int, str], Step]]
_steps = weakref.WeakKeyDictionary()


class Numbering:
    """Numbers one call of a model. A name that an earlier graph had becomes `name@2`."""

    def __init__(self) -> None:
        self._uses: Counter[str] = Counter()
        self._steps_so_far = 0

    def enter(self, graph: Graph) -> Labels:
        repeated = (name for name in graph.names if name in self._uses) if self._uses else ()
        renamed = {name: f"{name}@{self._uses[name] + 1}" for name in repeated}
        self._uses.update(graph.names)
        labels = Labels(graph, renamed, self._steps_so_far)
        self._steps_so_far += len(graph.kernels)
        return labels


class Labels:
    """The public names and steps of one execution of a graph."""

    def __init__(self, graph: Graph, renamed: Mapping[str, str], first_index: int) -> None:
        self._graph = graph
        self._renamed = renamed
        self.index = first_index - 1  # of the latest step
        self._steps = _steps.setdefault(graph, {})

    def name(self, name: str) -> str:
        return self._renamed.get(name, name)

    def next_step(self, kernel: Kernel) -> Step:
        self.index += 1
        return self.step(kernel)

    def step(self, kernel: Kernel) -> Step:
        index = self.index
        name = self.name(kernel.values[-1] if kernel.values else kernel.label)
        step = self._steps.get((kernel, index, name))
        if step is None:
            step = self._steps[kernel, index, name] = step_with(
                index=index,
                name=name,
                values=tuple(self.name(value) for value in kernel.values),
                ops=tuple(op.kind for op in kernel.shown_operations) or (kernel.label,),
                lines=kernel.lines,
                module=kernel.module,
                phase=self._graph.phase,
                code=kernel.code,
                anatomy=functools.partial(_anatomy, kernel, self._renamed),
            )
        return step


def _anatomy(kernel: Kernel, renamed: Mapping[str, str]) -> Anatomy:
    operations = ((op.code(), op.lines[0] if op.lines else None) for op in kernel.shown_operations)
    return Anatomy(
        tuple(renamed.get(name, name) for name in kernel.reads),
        tuple(renamed.get(name, name) for name in kernel.hidden),
        tuple(dict.fromkeys(operations)),  # the pieces of a decomposition share their code
        kernel.generated,
    )
