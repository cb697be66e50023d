"""Turning each launch in Inductor's wrapper code into a kernel, and a line that reports it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from torch._inductor import ir

from tensortap._compilers.inductor import buffers
from tensortap._compilers.inductor.buffers import HeldValue, LoweredValues
from tensortap._compilers.inductor.generated import WrapperCode
from tensortap._core.graph import Graph, Kernel, Operation
from tensortap._core.records import Phase
from tensortap._models.pytorch import flags
from tensortap._models.pytorch.translation import Translation, view_chain


class Steps:
    """The kernels of one graph, collected as its wrapper code is written."""

    def __init__(
        self, lowering: Any, translation: Translation, lowered_values: LoweredValues
    ) -> None:
        self.kernels: list[Kernel] = []
        self._lowering = lowering
        self._translation = translation
        self._source = translation.source
        self._real_names = lowering.scheduler.mutation_real_name
        self._held_values = lowered_values.held_values(self._real_names)
        self._held: dict[str, str] = {}  # the buffer in which each value was first seen
        self._taken: dict[str, list[Any]] = {}
        for operation in lowering.operations:
            if isinstance(operation, ir.MultiOutput):
                self._taken.setdefault(operation.inputs[0].get_name(), []).append(operation)

    def add(self, nodes: Sequence[Any]) -> list[str] | None:
        """Note a launch of the scheduler's `nodes`. Returns Python for each value that it holds."""
        # Taking one result of a call is not a kernel, and was reported with the call.
        operations = [node.node for node in nodes if not isinstance(node.node, ir.MultiOutput)]
        found = dict(self._values(operations))
        if not found and all(operation.is_no_op() for operation in operations):
            return None
        label = self._label(operations[-1])
        if not found:
            unknown = dict(self._live_memories(operations))
            name = f"{label}.{len(self.kernels)}"
            self.kernels.append(Kernel((name,) if unknown else (), (), label=name))
            return [variable for variable, _ in unknown.values()][-1:]

        reads = {self._real_names.get(d.name, d.name) for x in nodes for d in x.read_writes.reads}
        known = _Known(self._held, reads, self._lowering)
        inputs = self._translation.inputs
        again = [h.name for h in found if h.name in self._held or h.name in inputs]
        fresh = [held.name for held in found if held.name not in again]
        behind = self._source.behind(fresh, known)
        copies = {name: self._copy(name) for name in again}
        code = {
            copies[h.name].outputs[0] if h.name in copies else h.name: x for h, x in found.items()
        }
        self._held.update((h.name, h.memory) for h in found if h.name in fresh)
        self.kernels.append(_kernel([*copies.values(), *behind], list(code), label))
        return [code[name] for name in self.kernels[-1].holds]

    def graph(self, overwritten: frozenset[str]) -> Graph:
        """The kernels, with each output that is only a view of a buffer added to its writer."""
        holder = {name: at for at, kernel in enumerate(self.kernels) for name in kernel.holds}
        returned = set()
        for name in filter(None, self._translation.outputs):
            views = () if name in self._held else self._source.behind([name], self._held)
            nodes = [self._translation.nodes[op] for op in views]
            if all(len(view_chain(node)) > 1 for node in nodes):
                returned.add(name)
            at = max((holder.get(read, -1) for op in views for read in op.inputs), default=-1)
            if at >= 0:
                kernel = self.kernels[at]
                extra = tuple(op for op in views if op not in kernel.operations)
                self.kernels[at] = dataclasses.replace(kernel, operations=kernel.operations + extra)
        # Read now, since Inductor may have written it to a cache that does not last.
        if (path := getattr(self._lowering, "cache_path", None) or "").endswith(".py"):
            code = WrapperCode(Path(path).read_text(encoding="utf-8"))
            self.kernels = [
                dataclasses.replace(kernel, generated=functools.partial(code.of_step, at))
                for at, kernel in enumerate(self.kernels)
            ]
        phase: Phase = "backward" if self._lowering.is_backward else "forward"
        return Graph(tuple(self.kernels), phase, overwritten, flags.precision, frozenset(returned))

    def _values(self, operations: Sequence[Any]) -> Iterator[tuple[HeldValue, str]]:
        """For each buffer, its first value, and the first that the user has a name for."""
        seen = set()
        for memory, (variable, writer) in dict(self._live_memories(operations)).items():
            taken = 0
            for held in self._held_values.get(writer, ()):
                producer = self._source.producers.get(held.name)
                is_named = producer is not None and not producer.internal
                if held.memory != memory or held.name in seen or (taken and not is_named):
                    continue
                if code := buffers.expression(held, variable, self._lowering):
                    seen.add(held.name)
                    taken += 1
                    yield held, code
                    if is_named:
                        break

    def _live_memories(self, operations: Sequence[Any]) -> Iterator[tuple[str, tuple[str, str]]]:
        """Each buffer that was really written, with its variable and the writing operation."""
        lowering = self._lowering
        gone = (lowering.removed_buffers, lowering.inplaced_to_remove, lowering.wrapper_code.freed)
        for operation in operations:
            # A collective goes on writing until its wait, which has no buffer of its own.
            is_wait = isinstance(operation, ir._WaitKernel)
            if isinstance(operation, ir._CollectiveKernel) and not is_wait:
                continue
            own = [] if is_wait else operation.get_outputs()[:1]
            for memory in buffers.memories_written(operation, self._real_names):
                names = (memory, *(buffer.get_name() for buffer in own))
                if not any(name in names_gone for name in names for names_gone in gone):
                    yield from self._parts(memory, memory, operation)

    def _parts(self, memory: str, code: str, writer: Any) -> Iterator[tuple[str, tuple[str, str]]]:
        buffer = self._lowering.try_get_buffer(memory)
        if buffer is not None and isinstance(buffer.get_output_spec(), ir.Layout):
            yield memory, (code, writer.get_operation_name())
        if getattr(writer, "name", None) == memory:
            for part in self._taken.get(memory, ()):
                if all(issubclass(kind, list | tuple) for kind, _ in part.indices):
                    path = "".join(f"[{index}]" for _, index in part.indices)
                    yield from self._parts(part.get_name(), code + path, part)

    def _copy(self, name: str) -> Operation:
        copy = f"{name}.copy{len(self.kernels)}"
        operation = Operation(
            "copy",
            (name,),
            (copy,),
            lambda x, _: x,
            lambda: f"{copy} = copy({name})",
            internal=True,
        )
        original = self._source.producers.get(name, operation)
        return dataclasses.replace(operation, lines=original.lines, module=original.module)

    @staticmethod
    def _label(operation: Any) -> str:
        name = getattr(operation, "python_kernel_name", None) or "kernel"
        return str(name).removesuffix(".default").rpartition(".")[2]


class _Known:
    """The earlier values that a kernel loads, rather than computes again and leaves unrounded."""

    def __init__(self, held: dict[str, str], reads: set[str], lowering: Any) -> None:
        self._held = held
        self._reads = reads
        self._lowering = lowering

    def __contains__(self, name: object) -> bool:
        memory = self._held.get(name)  # type: ignore[call-overload]
        if memory is None or memory in self._reads:
            return memory is not None
        buffer = self._lowering.try_get_buffer(memory)
        is_cheap = isinstance(buffer, ir.ComputedBuffer) and isinstance(buffer.data, ir.Pointwise)
        return not (is_cheap and set(buffer.get_read_names()) <= self._reads)


def _kernel(operations: Sequence[Operation], names: Sequence[str], label: str) -> Kernel:
    producers = {name: op for op in operations for name in op.outputs}
    held = [name for name in producers if name in names]
    computed = [name for name in held if producers[name].kind != "copy"]
    shown = [name for name in held if not producers[name].internal] or computed or held
    hidden = [name for name in held if name not in shown]
    return Kernel(tuple(shown), tuple(operations), tuple(hidden), label)
