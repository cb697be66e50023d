"""The values that a stage's graphs compute, looked up by line and by likeness."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.fx import Node
from torch.utils import _pytree as pytree

from tensortap._compilers.dynamo import redirect
from tensortap._compilers.dynamo.history import is_replaying
from tensortap._core import arrays
from tensortap._core.arrays import Array
from tensortap._core.lines import is_plumbing
from tensortap._core.records import Line, Phase
from tensortap._core.spill import SpillFile
from tensortap._models.pytorch import control_flow
from tensortap._models.pytorch.code import kind_of
from tensortap._models.pytorch.interpreter import interpret
from tensortap._models.pytorch.origins import lines_of, phase_of
from tensortap._models.pytorch.translation import view_chain
from tensortap._numerics import measure

_SAMPLE = 64
_BYTES_IN_MEMORY = 256 << 20  # values beyond these wait in a temporary file


def sample_of(array: Array) -> Array:
    numbers = measure.as_real(array.flat[:: array.size // _SAMPLE | 1]).ravel()
    return np.nan_to_num(numbers).clip(-1e30, 1e30)


@dataclass(eq=False)
class Computed:
    """One tensor that a graph of the stage computed."""

    index: int
    shape: tuple[int, ...]
    kind: str
    stack: tuple[Line, ...]
    phase: Phase
    sample: Array
    load: Callable[[], Array]
    reads: Sequence[Computed]
    is_given: bool  # only a view of one of the graph's inputs
    claimed: bool = False  # eager computed the same

    @functools.cached_property
    def lines(self) -> frozenset[Line]:
        return frozenset(self.stack)

    @functools.cached_property
    def own_lines(self) -> frozenset[Line]:
        """Without PyTorch's own, which differ between eager's stack and the compiler's."""
        return frozenset(line for line in self.stack if not is_plumbing(line.file))

    @property
    def size(self) -> int:
        return math.prod(self.shape)


_current: ContextVar[Pool] = ContextVar("pool")


def runner(module: torch.fx.GraphModule) -> Callable[[Sequence[Any]], Any]:
    """A function that runs the graph on a list of arguments, as AOTAutograd wants one."""

    def run(arguments: Sequence[Any]) -> Any:
        if (pool := _current.get(None)) and not is_replaying.get():
            return pool.run(module.graph, arguments)
        with redirect.suspended(), control_flow.as_plain_python():
            return interpret(module.graph, arguments)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


class Pool:
    """The values of the graphs that run through `runner` in its block, each inside `around`."""

    def __init__(self, around: contextlib.AbstractContextManager[Any]) -> None:
        self._around = around
        self.values: list[Computed] = []
        self.failed_at: Node | None = None  # the node that was running, if a run ends in an error
        self._by_form: dict[tuple[int, str], list[Computed]] = collections.defaultdict(list)
        self._by_node: dict[Node, list[Computed]] = {}
        self._bytes = 0
        self._spill = SpillFile()

    def __enter__(self) -> Pool:
        self._token = _current.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _current.reset(self._token)
        self._spill.close()

    def run(self, graph: torch.fx.Graph, arguments: Sequence[Any]) -> Any:
        with redirect.suspended(), control_flow.as_plain_python(), self._around:
            result = interpret(graph, arguments, self._note)
        self.failed_at = None
        return result

    def like(self, array: Array, lines: Sequence[Line]) -> list[Computed]:
        """The values of that size and dtype from those lines, most alike first."""
        stack, sample = set(lines), sample_of(array)
        found = [x for x in self._by_form[array.size, array.dtype.name] if x.own_lines <= stack]
        # No rounding went into an input, so one that is merely near is another value.
        found = [x for x in found if not x.is_given or np.array_equal(x.sample, sample)]
        return sorted(found, key=lambda x: (float(np.abs(x.sample - sample).sum()), x.claimed))

    def next_on(self, lines: Sequence[Line], phase: Phase, after: int) -> list[Computed]:
        """The first run of values from those lines that follows the value at `after`."""
        stack = set(lines)

        def is_there(value: Computed) -> bool:
            return bool(value.lines) and value.lines <= stack and value.phase == phase

        later = itertools.dropwhile(lambda x: not is_there(x), self.values[after + 1 :])
        return list(itertools.takewhile(is_there, later))

    def _note(self, node: Node, value: Any) -> None:
        self.failed_at = node.next
        # A view adds nothing, but a permuted one may be how a decomposition gives its result.
        is_reshape = len(view_chain(node)) > 1 and kind_of(node) in ("view", "reshape")
        reads = [x for source in node.all_input_nodes for x in self._by_node.get(source, ())]
        if not node.op.startswith("call") or (is_reshape and value.is_contiguous()):
            self._by_node[node] = reads
            return
        phase, first = phase_of(node), len(self.values)
        for tensor in pytree.tree_leaves(value):
            if isinstance(tensor, torch.Tensor) and tensor.numel():
                array = arrays.to_numpy(tensor)
                computed = Computed(
                    len(self.values),
                    array.shape,
                    kind_of(node),
                    tuple(lines_of(node)),
                    phase,
                    sample_of(array),
                    self._keep(array),
                    reads,
                    is_given=view_chain(node)[0].op == "placeholder",
                )
                self.values.append(computed)
                self._by_form[array.size, array.dtype.name].append(computed)
        self._by_node[node] = self.values[first:]

    def _keep(self, array: Array) -> Callable[[], Array]:
        self._bytes += array.nbytes
        flat = array.flatten()
        if self._bytes <= _BYTES_IN_MEMORY:
            return lambda: flat
        return functools.partial(self._spill.read, self._spill.write(flat))
