"""One backward pass. Its results are the gradients that arrive at leaves."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch

from tensortap._watch.judging import JudgedKernels
from tensortap._watch.torch_compile.compiled_call import CompiledCall
from tensortap._watch.torch_compile.memory import local_parts

if TYPE_CHECKING:  # Inductor must not be imported early
    from tensortap._watch.torch_compile.graph_run import GraphRun

# The engine holds each pass through its callback, and lets go even if the pass fails.
_passes: weakref.WeakValueDictionary[int, Pass] = weakref.WeakValueDictionary()


def current_pass() -> Pass:
    task = torch._C._current_graph_task_id()
    found = _passes.get(task)
    if found is None:
        found = _passes[task] = Pass(task)
        torch.autograd.Variable._execution_engine.queue_callback(found.finish)
    return found


class Pass:
    def __init__(self, task: int) -> None:
        self._task = task
        self._calls: dict[CompiledCall, None] = {}
        self._suspect: tuple[CompiledCall, Mapping[str, Any]] | None = None  # the first such graph
        self._endings: list[Callable[[], None]] = []
        self._visited: set[Any] = set()
        self._has_reached_leaf = False
        self._hooks = contextlib.ExitStack()
        self._remove_hooks = weakref.finalize(self, self._hooks.close)

    def joined_by(self, call: CompiledCall) -> Callable[[Callable[[], None]], object]:
        """Report on a call at the end. What this returns takes functions to run before that."""
        self._calls[call] = None
        return self._endings.append

    def run(
        self,
        call: CompiledCall,
        run: GraphRun,
        steps: JudgedKernels | None,
        forward_inputs: Mapping[str, Any],
    ) -> None:
        self._calls[call] = None
        if self._suspect:
            call.watched.continue_from(self._suspect[0].watched)
        if not call.run(run, steps, is_differentiated=False):
            return
        # The backward pass of an earlier graph may still clean it, as that of `where` does.
        self._suspect = self._suspect or (call, _titled(run))
        names = {id(value): name for name, value in forward_inputs.items()}
        for leaf in self._new_leaves(torch._C._current_autograd_node()):
            name = names.get(id(leaf), f"a leaf of shape {list(leaf.shape)}")
            hook = functools.partial(_at_leaf, weakref.ref(self), f"the gradient of {name}")
            self._hooks.callback(leaf.register_hook(hook).remove)

    def _new_leaves(self, start: Any) -> Iterator[torch.Tensor]:
        pending = [start]
        while pending:
            node = pending.pop()
            if node is not None and node not in self._visited:
                self._visited.add(node)
                pending.extend(following for following, _ in node.next_functions)
                if hasattr(node, "variable") and node.variable.requires_grad:
                    yield node.variable

    def reach(self, name: str, gradient: Any) -> None:
        if self._suspect and torch._C._current_graph_task_id() == self._task:
            self._has_reached_leaf = True
            self._require_finite(self._suspect[0], dict.fromkeys([name], gradient))

    def _require_finite(self, call: CompiledCall, gradients: Mapping[str, Any]) -> None:
        parts = {name: part for name, x in gradients.items() for part in local_parts(x)}
        if report := call.watched.alarm_for(parts, "backward"):
            self._remove_hooks()
            self._publish()
            call.stop(report)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def finish(self) -> None:
        self._remove_hooks()
        while self._endings:
            self._endings.pop(0)()
        if self._suspect and not self._has_reached_leaf:  # as with `autograd.grad`
            self._require_finite(*self._suspect)
        self._publish()

    def _publish(self) -> None:
        for call in self._calls:
            call.awaits_backward = False
            if not call.is_running:
                call.publish()


def _titled(run: GraphRun) -> dict[str, Any]:
    return {run.outline.title(name): value for name, value in run.results.items()}


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _at_leaf(owner: weakref.ref[Pass], name: str, gradient: Any) -> None:
    if found := owner():
        found.reach(name, gradient)
