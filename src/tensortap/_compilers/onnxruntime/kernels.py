"""Declaring the nodes of the optimized graph as kernels of the original one."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tensortap._compilers.onnxruntime import narrow_products
from tensortap._compilers.onnxruntime.blocks import Blocked
from tensortap._compilers.onnxruntime.buffer_map import BufferMap
from tensortap._compilers.onnxruntime.layouts import PLAIN, BufferLayout, Meaning
from tensortap._core.graph import Kernel, Operation, UnusedNames
from tensortap._core.observer import LazyValues
from tensortap._core.records import Value
from tensortap._models.onnx import nodes
from tensortap._models.onnx.nodes import Node
from tensortap._numerics.pairing import Pairing


@dataclass(frozen=True)
class Placed:
    """A kernel, with the buffer and the layout of each value that it holds."""

    node: Node
    kernel: Kernel
    buffers: Mapping[str, tuple[str, BufferLayout]]

    def values(self, live: Mapping[str, Value]) -> Mapping[str, Value]:
        def restore(name: str) -> Value:
            buffer, layout = self.buffers[name]
            return live[buffer] if layout is PLAIN else layout.restore(live[buffer])

        return LazyValues(self.kernel.holds, restore)


def place(buffer_map: BufferMap, types: Mapping[str, str]) -> list[Placed]:
    """`types` has the type of each buffer, as a session spells it."""
    placer = _Placer(buffer_map, types)
    return [placer.place(node) for node in buffer_map.optimized.model.nodes]


class _Placer:
    def __init__(self, buffer_map: BufferMap, types: Mapping[str, str]) -> None:
        original = buffer_map.original.model
        self._types = types
        self._original = original.source
        self._optimized = buffer_map.optimized.model
        self._buffer_map = buffer_map
        self._unused = UnusedNames(buffer_map.original.names, second=2).unused
        inputs = {value.name for value in original.proto.graph.input}
        self._pairing = Pairing(self._original, inputs - self._original.producers.keys())
        # Values of float16 that the next kernels read before they are rounded.
        self._unrounded: set[str] = set()
        # The name under which a buffer was shown, if it was shown as it is.
        self._as_is = {name: name for name in self._pairing.paired}

    def place(self, node: Node) -> Placed:
        buffers: dict[str, tuple[str, BufferLayout]] = {}
        first, copies = [], []
        for buffer in nodes.yields(node):
            meaning = self._buffer_map.found.get(buffer)
            layout = self._buffer_map.layout_of(buffer)
            output = Blocked(buffer).unblocked if layout.blocked else buffer
            if not self._types[output].startswith("tensor"):
                continue  # a sequence or a map is judged through the tensors taken from it
            layout = PLAIN if layout == PLAIN else layout  # so that a run can tell by identity
            if meaning is None:
                name = self._unused(buffer)
            elif meaning.name in self._pairing.paired or meaning.name in buffers:
                name = self._unused(f"{meaning.name}/{node.op_type}")
                copies.append(self._copy(node, meaning, name))
            else:
                name = meaning.name
                first.append(name)
            buffers[name] = output, layout
            if layout is PLAIN:
                self._as_is[buffer] = name
        operations = [*map(self._as_run, self._pairing.pair(first)), *copies]
        self._unrounded.update(name for name in first if buffers[name][1].widened)
        operations = narrow_products.as_run(node, operations) or self._on_its_own(
            node, list(buffers)
        )
        describe = functools.partial(nodes.code, node) if not (first or copies) else None
        label = node.op_type if buffers else self._unused(f"{node.output[0]}/{node.op_type}")
        kernel = Kernel(tuple(buffers), tuple(operations), label=label, describe=describe)
        return Placed(node, kernel, buffers)

    def _as_run(self, op: Operation) -> Operation:
        if op.nature in (None, "saturates") and not self._unrounded.isdisjoint(op.inputs):
            return dataclasses.replace(op, nature="unrounded")
        return op

    def _copy(self, node: Node, meaning: Meaning, name: str) -> Operation:
        """A node that only changes the layout or the dtype of a value that is already there."""
        origin = self._original.producers.get(meaning.name)
        return Operation(
            node.op_type,
            (meaning.name,),
            (name,),
            lambda inputs, precise: inputs,
            lambda: f"{name} = {node.op_type}({meaning.name})",
            origin.lines if origin else (),
            origin.module if origin else None,
            internal=True,
        )

    def _on_its_own(self, node: Node, names: Sequence[str]) -> list[Operation]:
        """A standard node that the runtime added is held to the specification as it stands."""
        source = self._optimized.source
        op = source.producers[nodes.yields(node)[0]]
        stored = [
            source.producers[name]
            for name in op.inputs
            if name in source.producers and name not in self._optimized.producers
        ]
        spelled = {constant.outputs[0]: constant.outputs[0] for constant in stored}
        inputs = [spelled.get(name) or self._as_is.get(name) for name in op.inputs]
        if not nodes.has_schema(node) or None in inputs or len(names) < len(op.outputs):
            return []
        read = tuple(filter(None, inputs))
        origin = next(filter(None, map(self._original.producers.get, read)), op)
        own = dataclasses.replace(
            op,
            inputs=read,
            outputs=tuple(names),
            lines=origin.lines,
            module=origin.module,
            internal=True,
        )
        return [*dict.fromkeys(stored), own]
