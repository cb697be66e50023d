"""What a back end declares about a compiled program: its kernels, and what each should compute."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, TypeAlias

from tensortap._core import lines
from tensortap._core.precision import ReducedPrecision
from tensortap._core.records import Generated, Line, Phase, Value

Evaluate: TypeAlias = Callable[[Sequence[Value], bool], Sequence[Value]]
Nature: TypeAlias = Literal["random", "opaque", "quantizes", "pinned", "unrounded", "saturates"]
# How precisely a compiler's kernels compute an operation, given its inputs.
Precision: TypeAlias = Callable[["Operation", Sequence[Value]], ReducedPrecision | None]


@dataclass(frozen=True, eq=False)
class Operation:
    """One operation of the program that the compiler was given, with a reference for it.

    `evaluate(inputs, precise)` returns the outputs and changes no input. When `precise` is true
    its floating inputs are float64 and it computes in float64, whatever dtype its attributes name.
    It raises where it has no answer. A constant is an operation without inputs.
    """

    kind: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    evaluate: Evaluate
    code: Callable[[], str]
    lines: tuple[Line, ...] = ()
    module: str | None = None
    # Its outputs mean nothing to the user, like a constant or a piece of a decomposition.
    internal: bool = False
    # How it adds up many terms: over the axes that it removes, like a matrix product or a
    # convolution, or along an axis that it keeps, like a softmax or a running total.
    sums: Literal["reduction", "product", "axis"] | None = None
    # "random": it draws numbers. "opaque": it must not run twice, or its result is arbitrary.
    # "quantizes": it rounds onto a grid, and may do so either way near the middle.
    # "pinned": it tests rounded values for equality, as the gradient of any maximum does. Values
    # that are equal in their own dtype need not be in float64, so that cannot stand in for it.
    # "unrounded": its kernel reads inputs with more bits than the dtype in which they are shown.
    # "saturates": far below zero, as in a sigmoid, it is accurate only beside its input's size.
    nature: Nature | None = None
    # A compiler may move a part of a gradient into the forward pass.
    phase: Phase = "forward"
    # The positions of outputs that are fresh memory, with no right value. They are 0 in a replay.
    unwritten: tuple[int, ...] = ()
    # The inputs that configure it, like the scales of a resize. They are taken exactly as given.
    settings: tuple[str, ...] = ()
    # The axes, counted from -1, along which each position of its outputs needs only that position
    # of its inputs, broadcast. It can be run on a few such positions, with whole settings.
    free_axes: tuple[int, ...] = ()
    # It only copies or views elements, and so rounds none.
    moves: bool = False
    # Where the model's own code has it, whoever calls that: its innermost line, or its node.
    site: Hashable = None
    # For each input of a product: its own axis for each of the free axes that it has a part in.
    operand_axes: tuple[Mapping[int, int], ...] = ()


def as_operation(kind: str, lines: tuple[Line, ...], module: str | None = None) -> Operation:
    """An operation that can be blamed, but not run."""

    def evaluate(inputs: Sequence[Value], precise: bool) -> Sequence[Value]:
        raise NotImplementedError

    return Operation(kind, (), (kind,), evaluate, lambda: kind, lines, module)


def full_precision(op: Operation, inputs: Sequence[Value]) -> ReducedPrecision | None:
    """All the bits of the dtype, and float32 for the partial sums of a half type."""
    return None


@dataclass(frozen=True, eq=False)
class Kernel:
    """One step of the compiled program.

    `operations` lead, in order, from values that earlier kernels hold (or the graph's inputs) to
    the values that this one holds. `values` are those shown to the user; `hidden` ones are there
    for later kernels to read. A value that no operation yields cannot be judged here, and the
    operations behind it belong to the next kernel that holds a known value.
    """

    values: tuple[str, ...]
    operations: tuple[Operation, ...]
    hidden: tuple[str, ...] = ()
    # The compiler's own word for it. It names a step that has no value or no operation.
    label: str = ""
    # Its code, where that of its operations would not do.
    describe: Callable[[], str] | None = None
    # The operation that it computes a part of, which lends it its lines and module.
    part_of: Operation | None = None
    # What the compiler wrote for it. Only a page asks.
    generated: Callable[[], Iterable[Generated]] | None = None

    @cached_property
    def holds(self) -> tuple[str, ...]:
        return (*self.hidden, *self.values)

    @cached_property
    def producers(self) -> Mapping[str, Operation]:
        return producers_of(self.operations)

    @cached_property
    def reads(self) -> tuple[str, ...]:
        return outside_inputs(self.operations)

    @cached_property
    def shown_operations(self) -> tuple[Operation, ...]:
        """The operations that a user would say this kernel covers."""
        computing = tuple(op for op in self.operations if op.inputs)
        return computing or self.operations

    @cached_property
    def lines(self) -> tuple[Line, ...]:
        return lines.merge(op.lines for op in self._last_first)

    @cached_property
    def module(self) -> str | None:
        return next((op.module for op in self._last_first), None)

    @cached_property
    def _last_first(self) -> tuple[Operation, ...]:
        last = self.producers.get(self.values[-1]) if self.values else None
        last = last or self.part_of
        return (*([last] if last else []), *reversed(self.shown_operations))

    def code(self) -> str:
        if self.describe:
            return self.describe()
        if not self.operations:
            return f"{', '.join(self.values) or '_'} = {self.label}(...)"
        return "; ".join(dict.fromkeys(op.code() for op in self.shown_operations))


@dataclass(frozen=True, eq=False)
class Graph:
    """The kernels of one compiled graph, in the order in which they run."""

    kernels: tuple[Kernel, ...]
    phase: Phase = "forward"
    # The inputs whose memory the run may write to, and which must be copied to be replayed.
    overwritten: frozenset[str] = frozenset()
    precision: Precision = full_precision
    # The values that it must return just as a kernel left them, or as views of such.
    returned: frozenset[str] = frozenset()

    @cached_property
    def fused(self) -> Mapping[Kernel, tuple[str, ...]]:
        """The user's values that no kernel shows, each under the first kernel that covers it."""
        seen = {name for kernel in self.kernels for name in kernel.values}
        fused = {}
        for kernel in self.kernels:
            covered = (name for op in kernel.operations if not op.internal for name in op.outputs)
            fused[kernel] = tuple(name for name in covered if name not in seen)
            seen.update(fused[kernel])
        return fused

    @cached_property
    def names(self) -> tuple[str, ...]:
        """Every name that a user can meet in this graph."""
        return tuple(
            name
            for kernel in self.kernels
            for name in (*self.fused[kernel], *(kernel.values or [kernel.label]))
        )


def producers_of(operations: Iterable[Operation]) -> dict[str, Operation]:
    return {name: op for op in operations for name in op.outputs}


def outside_inputs(operations: Sequence[Operation]) -> tuple[str, ...]:
    """What a run of operations reads and does not compute itself."""
    made = producers_of(operations)
    return tuple(dict.fromkeys(name for op in operations for name in op.inputs if name not in made))


class Source:
    """The operations of a whole program, for cutting out those behind some of its values."""

    def __init__(self, operations: Iterable[Operation]) -> None:
        self.operations = tuple(operations)
        self.producers = producers_of(self.operations)
        self._position = {op: position for position, op in enumerate(self.operations)}

    def behind(self, names: Iterable[str], known: Container[str] = ()) -> tuple[Operation, ...]:
        """The operations, in order, that compute `names` from `known` values and the inputs."""
        found: set[Operation] = set()
        pending = list(names)
        while pending:
            op = self.producers.get(pending.pop())
            if op is not None and op not in found:
                found.add(op)
                pending.extend(name for name in op.inputs if name not in known)
        return self.ordered(found)

    def counterparts(self, operations: Iterable[Operation]) -> list[Operation]:
        """Its own operations that yield the same values as these, in their order."""
        own = (self.producers.get(name) for op in operations for name in op.outputs)
        return list(dict.fromkeys(filter(None, own)))

    def ordered(self, operations: Iterable[Operation]) -> tuple[Operation, ...]:
        return tuple(sorted(operations, key=self._position.__getitem__))


class UnusedNames:
    """A source of names for the values that a compiler adds. The second `x` is `x_{second}`."""

    def __init__(self, taken: Iterable[str], second: int = 1) -> None:
        self._taken = set(taken)
        self._uses: Counter[str] = Counter()
        self._second = second

    def unused(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            name = f"{stem}_{self._second + self._uses[stem]}"
            self._uses[stem] += 1
        self._taken.add(name)
        return name
