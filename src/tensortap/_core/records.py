"""The public records that describe a run."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

# A NumPy array or a torch tensor. Between the operations of a replay, also a plain number.
Value: TypeAlias = Any
Phase: TypeAlias = Literal["forward", "backward"]
Stage: TypeAlias = Literal[
    "dynamo", "autograd", "decomposition", "conversion", "graph-pass", "codegen"
]


@dataclass(frozen=True)
class Line:
    """A line of source code."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{Path(self.file).name}:{self.line}"


class Generated(NamedTuple):
    """A piece of the code that a compiler wrote for a step."""

    title: str
    text: str


@dataclass(frozen=True)
class Anatomy:
    """How a step is wired into its graph, and what it is made of."""

    reads: tuple[str, ...] = ()
    hidden: tuple[str, ...] = ()  # what it holds for later steps, beside its values
    operations: tuple[tuple[str, Line | None], ...] = ()  # the code and the line of each
    generated: Callable[[], Iterable[Generated]] | None = None


@dataclass(frozen=True)
class Step:
    """One kernel or node that the compiled program runs. `str(step)` is its code."""

    index: int
    name: str
    values: tuple[str, ...]
    ops: tuple[str, ...]
    lines: tuple[Line, ...] = ()
    module: str | None = None
    phase: Phase = "forward"
    # A function, so that code which nobody reads is never formatted.
    _code: str | Callable[[], str] = field(default="", repr=False, compare=False)
    _anatomy: Callable[[], Anatomy] = field(default=Anatomy, repr=False, compare=False)

    def __str__(self) -> str:
        return self._code if isinstance(self._code, str) else self._code()


def step_with(code: str | Callable[[], str], anatomy: Callable[[], Anatomy], **fields: Any) -> Step:
    return Step(**fields, _code=code, _anatomy=anatomy)


def anatomy_of(step: Step) -> Anatomy:
    """It is private to users, and so not an attribute."""
    return step._anatomy()


@dataclass(frozen=True)
class Event:
    """A value and where it came from. `lines` and `module` are the value's own, not its step's."""

    name: str
    value: Value
    step: Step
    call: int = 0
    rank: int = 0
    recomputed: bool = False
    lines: tuple[Line, ...] = ()
    module: str | None = None
