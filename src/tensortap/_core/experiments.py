"""What a subject offers to the searches that follow a fault: passes, fragments, workarounds."""

from __future__ import annotations

import dataclasses
import textwrap
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from tensortap._core.crashes import Crash
from tensortap._core.findings import Mismatch
from tensortap._core.graph import Operation
from tensortap._core.records import Line, Stage, Value
from tensortap._core.results import Results

Scope: TypeAlias = Literal["pass", "operation", "function", "backend"]  # narrowest first


@dataclass(frozen=True)
class Passes:
    """The passes of one stage that can be turned off, in the order in which they run.

    `cures(names)` tells whether the fault is gone without those passes, or given None, without
    any pass of the stage. It raises `Error` where the model does not run that way.
    """

    stage: Stage
    names: Sequence[str]
    cures: Callable[[Sequence[str] | None], bool]
    title: Callable[[Sequence[str]], str] = " + ".join


@dataclass(frozen=True)
class Code:
    """Lines of a script, with the imports, the versions and the files that they need."""

    lines: Sequence[str] = ()
    imports: Sequence[str] = ()
    versions: Sequence[str] = ()  # as in "onnxruntime 1.32.0"
    # Files beside it by suffix: ".data.npz" is `Path(__file__).with_suffix(".data.npz")`.
    data: Mapping[str, bytes] = field(default_factory=dict)

    def __add__(self, other: Code) -> Code:
        return Code(
            [*self.lines, *other.lines],
            [*dict.fromkeys([*self.imports, *other.imports])],
            [*dict.fromkeys([*self.versions, *other.versions])],
            {**self.data, **other.data},
        )

    def expecting(self, crash: Crash | None) -> Code:
        """These lines, made to report it if they raise."""
        if crash is None or crash.is_native:
            return self
        body = textwrap.indent("\n".join(self.lines), "    ")
        return dataclasses.replace(self, lines=["try:", body]) + _REPORTING


_REPORTING = Code(
    [
        "except Exception:",
        '    print("MISMATCH", traceback.format_exc())',
        "    raise SystemExit(1)",
    ],
    ["import traceback"],
)


@dataclass(frozen=True)
class WrongResult:
    """A result that a fragment gets wrong when it is compiled alone, or its crash."""

    mismatch: Mismatch
    actual: Value
    expected: Value
    claim: str  # the first sentence of its reproducer
    code: Callable[[], Code]  # it computes the two values, as `actual` and `expected`
    crash: Crash | None = None
    # Where it was found with a stand-in for the compiler: the same probe with the real one.
    preferred: Callable[[], WrongResult | None] = lambda: None

    @staticmethod
    def of_crash(crash: Crash, compiler: str, code: Callable[[], Code]) -> WrongResult:
        claim = f"{compiler} fails on this model, which its reference runs:\n\n    {crash.reason}"
        return WrongResult(Mismatch(crash.reason), None, None, claim, code, crash)


@dataclass(frozen=True)
class Change:
    """A small change to one operation of a failing fragment, which leaves the others as they are.

    `cures` raises `Error` where the fragment does not run with it.
    """

    operation: Operation
    text: str  # completes "It is gone if ..."
    cures: Callable[[], bool]


class Fragments(ABC):
    """A program of which any subset can be compiled alone, on the reference's values."""

    operations: Sequence[Operation]  # the whole program, in order
    suspects: Sequence[Operation]  # those to try first, likeliest first

    @abstractmethod
    def probe(self, operations: Sequence[Operation]) -> WrongResult | None:
        """What the compiled subset gets wrong, if anything."""

    def inside(self, operations: Sequence[Operation]) -> Iterable[Fragments]:
        """The programs that a crashing subset calls, such as the branches of a `cond`."""
        return ()

    def changes(self, operations: Sequence[Operation]) -> Iterable[Change]:
        """Those that may tell which operation of a failing subset is to blame."""
        return ()

    def fails_with_another(self, op: Operation, operations: Sequence[Operation]) -> bool:
        """Whether a failing subset is seen to fail with a negation in the place of `op` too."""
        return False


@dataclass(frozen=True)
class Failure:
    """A subset of the operations that goes wrong when it is compiled alone."""

    fragments: Fragments
    operations: Sequence[Operation]
    wrong: WrongResult


@dataclass(frozen=True)
class UntriedWorkaround:
    """The text of a workaround, and a run of the model with it."""

    scope: Scope
    text: str
    run: Callable[[], Results]
    # Tries it on a fragment, which is much cheaper, where that can be done.
    may_cure: Callable[[Failure], bool] = lambda failure: True
    # For a setting that does one thing to the kernels: what is wrong with them, if it cures.
    cause: str | None = None
    # For a setting: the `Compiler` with it, and what opens the model under that as a `Subject`.
    compiler: Any = None
    subject: Callable[[], Any] | None = None
    # For an edit of the source: whether an operation with these lines is in what it replaces.
    replaces: Callable[[Sequence[Line]], bool] = lambda lines: False

    def then(self, convert: Callable[[Results], Results]) -> UntriedWorkaround:
        return dataclasses.replace(self, run=lambda: convert(self.run()))


def execute(text: str, **names: object) -> dict[str, Value]:
    """Run the text of a workaround, so that what is verified is just what the user gets."""
    exec(text, names)
    return names
