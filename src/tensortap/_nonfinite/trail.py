"""Where a NaN or an infinity was born, and what happened to it since."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from tensortap._core.graph import Operation
from tensortap._core.outline import Moment
from tensortap._core.records import Line, Phase
from tensortap._nonfinite.kinds import Kind


class Origin(enum.Enum):
    OPERATION = enum.auto()  # it makes one from these operands without the compiler too
    KERNEL = enum.auto()  # its operations make none from the operands that it saw
    OPAQUE = enum.auto()  # a step that cannot be replayed
    RECEIVED = enum.auto()  # from another rank
    UNINITIALIZED = enum.auto()
    ARGUMENT = enum.auto()
    GRADIENT = enum.auto()
    SAVED = enum.auto()
    ELSEWHERE = enum.auto()  # no observed step made it


@dataclass(eq=False)
class Birth:
    """The place where a NaN or an infinity first appeared."""

    origin: Origin
    kind: Kind
    moment: Moment
    phase: Phase
    step: int | None = None
    # Likeliest first. For a value that came in, the first operation that read it.
    suspects: tuple[Operation, ...] = ()
    lines: tuple[Line, ...] = ()  # to name before those of the suspects
    subject: str = ""  # what came in, or the element that went wrong
    operands: tuple[str, ...] = ()
    is_mask: bool = False  # a -inf that the model asked for
    is_eager: bool = False  # it is in no compiled graph
    is_optimizers: bool = False
    # Whether the graph's results are finite without the compiler. None if that is not known.
    finite_in_eager: bool | None = None


@dataclass(frozen=True)
class Trail:
    """A birth, and what became of that value on its way here."""

    birth: Birth
    turned_nan_at: Operation | None = None
    # It sits in a buffer that nobody has filled yet, and no operation has computed with it.
    is_unused: bool = False
    # It passed through code that we do not see, so it may be another one.
    is_guess: bool = False
