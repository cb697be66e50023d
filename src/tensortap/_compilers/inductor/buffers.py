"""Which buffer holds which value of the graph, after which of Inductor's operations."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import sympy
from torch._inductor import ir
from torch._inductor.utils import sympy_index_symbol
from torch.fx import Node
from torch.utils import _pytree as pytree

from tensortap._models.pytorch.translation import Translation, view_chain


@dataclass
class LoweredValue:
    """What lowering made of one value, and how many operations existed by then."""

    name: str
    node: Node
    result: Any
    time: int


@dataclass(frozen=True, eq=False)
class HeldValue:
    """A value in memory: after `writer`, `name` is the view `result` of the buffer `memory`."""

    name: str
    memory: str
    writer: str
    result: Any


class LoweredValues:
    """What the lowering of one graph has made of its values so far."""

    def __init__(self, lowering: Any, translation: Translation) -> None:
        self._lowering = lowering
        self._translation = translation
        self._seen: list[LoweredValue] = []
        self._by_result: dict[int, LoweredValue] = {}

    def before(self, node: Node) -> None:
        """Lowering a write may repoint the boxes of earlier values at the new one."""
        bases = self._translation.written.get(node, {})
        for seen in self._seen if bases else ():
            if view_chain(seen.node)[0] in bases:
                inner = _unboxed(seen.result)
                seen.result = inner if isinstance(inner, ir.Buffer) else None

    def after(self, node: Node, result: Any) -> None:
        operation = self._translation.operations.get(node)
        if node.op == "placeholder":
            self._add(self._translation.name_of_input[node], node, result)
        if operation is None or operation.kind.startswith("empty"):
            return
        written = self._translation.written.get(node, {})
        for base, name in written.items():
            self._add(name, base, self._lowering.env.get(base))
        names = operation.outputs[len(written) :]
        results = pytree.tree_leaves(result)
        if len(results) == len(names):
            for name, leaf in zip(names, results, strict=True):
                self._add(name, node, leaf)

    def copied(self, original: Any, copy: Any) -> None:
        """A value is copied into the layout that a library kernel needs."""
        seen = self._by_result.get(id(original))
        if seen and _unboxed(seen.result) is _unboxed(original):
            self._add(seen.name, seen.node, copy)

    def _add(self, name: str, node: Node, result: Any) -> None:
        if isinstance(result, ir.IRNode):
            seen = LoweredValue(name, node, result, len(self._lowering.operations))
            self._seen.append(seen)
            self._by_result[id(result)] = seen
            if isinstance(result, ir.TensorBox):
                self._by_result[id(result.data)] = seen

    def held_values(self, real_names: dict[str, str]) -> dict[str, list[HeldValue]]:
        """By the name of the operation after which they hold. Call once lowering is over."""
        writes: dict[str, list[tuple[int, str]]] = collections.defaultdict(list)
        for time, operation in enumerate(self._lowering.operations):
            for memory in memories_written(operation, real_names):
                writes[memory].append((time, operation.get_operation_name()))
        found: dict[str, list[HeldValue]] = collections.defaultdict(list)
        for seen in self._seen:
            buffer = _buffer_under(seen.result)
            if buffer is None or buffer.get_mutation_names():
                continue
            memory = buffer.get_name()
            earlier = [writer for time, writer in writes[memory] if time < seen.time]
            if not earlier and not isinstance(buffer, ir.InputBuffer):  # it was realized later
                earlier = [writer for _, writer in writes[memory][:1]]
            if earlier:
                found[earlier[-1]].append(HeldValue(seen.name, memory, earlier[-1], seen.result))
        return found


def memories_written(operation: Any, real_names: dict[str, str]) -> Iterator[str]:
    for buffer in operation.get_outputs():
        for name in buffer.get_mutation_names() or [buffer.get_name()]:
            yield real_names.get(name, name)


def expression(held: HeldValue, variable: str, lowering: Any) -> str | None:
    """Python for the value in the wrapper code, where `variable` is its buffer."""
    view = _unboxed(held.result)
    if isinstance(view, ir.Buffer):
        return variable
    sizes = list(view.get_size())
    if view.get_dtype() != _buffer_under(view).get_dtype():
        return None
    index = [sympy_index_symbol(f"tap{axis}") for axis in range(len(sizes))]
    ranges = dict(zip(index, sizes, strict=True))
    position = sympy.sympify(view.make_indexer()([0 if n == 1 else i for i, n in ranges.items()]))
    position = sympy.expand(lowering.sizevars.simplify_with_ranges(position, ranges))
    strides = [position.coeff(symbol) for symbol in index]
    offset = sympy.expand(position - sum(s * i for s, i in zip(strides, index, strict=True)))
    if any(term.free_symbols & set(index) for term in (*strides, offset)):
        return None  # no strides describe it
    wrapper = lowering.wrapper_code
    shape, steps = map(wrapper.codegen_python_shape_tuple, (sizes, strides))
    start = wrapper.codegen_python_sizevar(offset)
    return f"reinterpret_tensor({variable}, {shape}, {steps}, {start})"


def _unboxed(result: Any) -> Any:
    while isinstance(result, ir.MutableBox):
        result = result.data
    return result


def _buffer_under(result: Any) -> Any:
    while isinstance(result, ir.MutableBox | ir.BaseView):
        result = result.data
    is_tensor = isinstance(result, ir.Buffer) and isinstance(result.get_output_spec(), ir.Layout)
    return result if is_tensor else None
