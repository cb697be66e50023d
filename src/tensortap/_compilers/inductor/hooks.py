"""The patches through which we follow Inductor's code generation, without changing a kernel."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.graph import GraphLowering
from torch._inductor.scheduler import BaseSchedulerNode, Scheduler
from torch._inductor.virtualized import V

from tensortap._compilers.inductor import draws, patterns, runtime
from tensortap._compilers.inductor.buffers import LoweredValues
from tensortap._compilers.inductor.naming import Provenance
from tensortap._compilers.inductor.steps import Steps
from tensortap._core.graph import Graph
from tensortap._models.pytorch import traits
from tensortap._models.pytorch.translation import Translation
from tensortap._torch import compat


class Instrumentation:
    """The hooks that add a line after each launch in the wrapper code of one graph.

    A subgraph, as of `torch.cond`, is part of the step that calls it.
    """

    def __init__(self, provenance: Provenance) -> None:
        self._provenance = provenance
        self._thread = threading.get_ident()
        self._lowering: Any = None
        self._steps: Steps | None = None
        self._launched: list[Any] = []
        self._inside_call = False
        self._failure: Exception | None = None
        self.translation: Translation
        self._lowered_values: LoweredValues

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with (
            patterns.remembering_originals(),
            compat.patched(GraphLowering, "run_node", self._run_node),
            compat.patched(ir.ExternKernel, "copy_input", self._copy_input),
            compat.patched(BaseSchedulerNode, "mark_run", self._mark_run),
            compat.patched(Scheduler, "codegen_extern_call", self._write_call),
            compat.patched(Scheduler, "free_buffers", self._free_buffers),
        ):
            yield

    @contextlib.contextmanager
    def _aside(self) -> Iterator[None]:
        """A failure of ours ends the following, and not the compile. `graph` raises it."""
        try:
            yield
        except Exception as error:
            self._failure = error

    def graph(self) -> Graph:
        if self._failure:
            raise self._failure
        if self._lowering is None:
            raise compat.unsupported("it generated code without going through tensortap's hooks")
        if self._steps is None or self._launched:
            if self._launched or self._lowering.scheduler.nodes:
                raise compat.unsupported(
                    "it launches kernels without going through tensortap's hooks"
                )
            return Graph(())
        originals = self._lowering.graph_inputs_original
        overwritten = frozenset(
            name
            for node, name in self.translation.name_of_input.items()
            if node.target in self._lowering.mutated_inputs
            or node.target in self._lowering.mutated_buffers
            or isinstance(originals.get(node.target), ir.DonatedBuffer)
            # A subgraph takes the positions of the graph's donated buffers for its own.
            or (self._lowering.is_backward and any(map(traits.subgraphs, node.users)))
        )
        return self._steps.graph(overwritten)

    def _is_ours(self) -> bool:
        return self._lowering is not None and V.graph is self._lowering and not self._failure

    def _run_node(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def run_node(lowering: Any, node: torch.fx.Node) -> Any:
            if self._lowering is None and self._is_top_level(lowering):
                self._lowering = lowering
                with self._aside():
                    draws.give_references(node.graph, draws.as_inductor_draws)
                    labelling = self._provenance.labelling(node.graph)
                    self.translation = Translation(node.graph, labelling)
                    self._lowered_values = LoweredValues(lowering, self.translation)
            if lowering is not self._lowering or self._failure:
                return original(lowering, node)
            with self._aside():
                self._lowered_values.before(node)
            result = original(lowering, node)
            with self._aside():
                self._lowered_values.after(node, result)
            return result

        return run_node

    def _is_top_level(self, lowering: Any) -> bool:
        is_plain = type(lowering) is GraphLowering and not lowering.is_const_graph
        return is_plain and threading.get_ident() == self._thread

    def _copy_input(self, original: Callable[..., Any]) -> Any:
        def copy_input(value: Any) -> Any:
            copy = original(value)
            if self._is_ours():
                with self._aside():
                    self._lowered_values.copied(value, copy)
            return copy

        return staticmethod(copy_input)

    def _mark_run(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def mark_run(node: Any) -> None:
            if self._is_ours() and node not in self._launched:
                self._launched.append(node)
            original(node)

        return mark_run

    def _write_call(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def write(codegen: Callable[[Any], None], wrapper: Any) -> None:
            # The call of a subgraph frees its arguments before it is written.
            outer, self._inside_call = self._inside_call, True
            try:
                codegen(wrapper)
            finally:
                self._inside_call = outer

        def codegen_extern_call(scheduler: Any, node: Any) -> None:
            fields = vars(node.node) if node.node else {}  # a fused node has no call of its own
            if fields:
                fields["codegen"] = functools.partial(write, node.node.codegen)
            try:
                original(scheduler, node)
            finally:
                fields.pop("codegen", None)

        return codegen_extern_call

    def _free_buffers(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def free_buffers(scheduler: Any) -> None:
            is_pending = self._inside_call or _has_unlaunched_kernel(scheduler)
            if self._is_ours() and self._launched and not is_pending:
                with self._aside():
                    self._report()
            original(scheduler)

        return free_buffers

    def _report(self) -> None:
        wrapper = self._lowering.wrapper_code
        if self._steps is None:
            self._steps = Steps(self._lowering, self.translation, self._lowered_values)
            wrapper.header.writeline(runtime.IMPORT)
        launched, self._launched = self._launched, []
        values = self._steps.add(launched)
        if values is not None:
            wrapper.writeline(runtime.report_line(len(self._steps.kernels) - 1, values))


def _has_unlaunched_kernel(scheduler: Any) -> bool:
    """The C++ back end gathers several loop nests into one function before it calls it."""
    groups = (getattr(backend, "kernel_group", None) for backend in scheduler.backends.values())
    return any(group.scheduled_nodes for group in groups if group is not None)
