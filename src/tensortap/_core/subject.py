"""The back-end protocol: a model under one compiler."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, TypeAlias

from tensortap._core.errors import Error
from tensortap._core.findings import Audit, Finding, Mismatch
from tensortap._core.graph import Operation
from tensortap._core.observer import Observer
from tensortap._core.progress import Budget
from tensortap._core.records import Stage
from tensortap._core.results import Reference, Results

Scope: TypeAlias = Literal["pass", "operation", "function", "backend"]


@dataclass(frozen=True)
class Call:
    """The arguments of one call of a model."""

    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)

    @staticmethod
    def of(inputs: Any, kwargs: Mapping[str, Any] | None) -> Call:
        """Read `inputs` as users give it: a tuple or list, a mapping by name, or one array."""
        if kwargs is not None and not isinstance(kwargs, Mapping):
            raise Error(f"kwargs must be a mapping by name, not {type(kwargs).__name__}.")
        named = dict(kwargs or {})
        if isinstance(inputs, Mapping):
            if twice := sorted(named.keys() & inputs.keys()):
                raise Error(f"{twice[0]!r} is in both inputs and kwargs. Give it once.")
            return Call((), {**inputs, **named})
        if inputs is None:
            return Call((), named)
        return Call(tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), named)


@dataclass(frozen=True)
class Script:
    """A reproducer. It prints MISMATCH and exits 1 while the bug is there, and else exits 0."""

    text: str
    # Files beside it by suffix: ".data.npz" is `Path(__file__).with_suffix(".data.npz")`.
    data: Mapping[str, bytes] = field(default_factory=dict)


class Fragments(Protocol):
    """Compiles any subset of a program's operations alone, on the reference's values."""

    @property
    def operations(self) -> Sequence[Operation]:
        """The whole program, in order."""

    @property
    def suspects(self) -> Sequence[Operation]:
        """Those of `operations` to try first, likeliest first."""

    def probe(self, operations: Sequence[Operation]) -> Mismatch | None:
        """How the compiled subset goes wrong, if it does."""

    def script(self, operations: Sequence[Operation], mismatch: Mismatch) -> Script:
        """A reproducer for a subset that went wrong."""


@dataclass(frozen=True)
class Remedy:
    """A candidate workaround, and a run of the model with it."""

    scope: Scope
    text: str
    run: Callable[[], Results]


class Subject(ABC):
    """A model, its example inputs and a compiler. A failure of any of them raises `Error`.

    Only `run` may change the model's state. The other methods work on copies of the example
    inputs, start from the same random state, and leave everything as they found it.
    """

    name: str
    reference_name: str  # as in "eager PyTorch"
    # What the user should know about this check, such as a weakness of the reference.
    notes: Sequence[str] = ()
    # Whose fault a wrong kernel is. None where it may be a pass's, until `blame` has told.
    kernel_stage: Stage | None = None
    # Set by `observed` where the compiler took none of the model. Completes "..., since".
    why_uncompiled: str | None = None

    @abstractmethod
    def run(self, call: Call | None, observer: Observer) -> Any:
        """Run the compiled model, on the example inputs by default, and return its outputs."""

    def preserving(self, call: Call | None) -> contextlib.AbstractContextManager[Call | None]:
        """Give a call to `run` in place of this one, and afterwards undo what the run changed."""
        return contextlib.nullcontext(call)

    @abstractmethod
    def reference(self, precise: bool = False) -> Results:
        """The right results; with `precise`, computed in float64."""

    def reference_for(self, compiled: Results, own: Results) -> Reference:
        """What to hold a run to. `own` are the results of `reference`, with its own draws."""
        return Reference(self.reference_name, own, self.reference)

    @abstractmethod
    def plain(self) -> Results:
        """The results of the model compiled as the user would, with nothing observing it."""

    @abstractmethod
    def observed(self, observer: Observer) -> Results:
        """The results of a run that `observer` follows."""

    def earlier_stages(self, reference: Reference, wrong: Collection[str]) -> Iterable[Audit]:
        """Judge what the compiler did before the operations that its kernels are held to.

        Earliest first. Asked for only when some results, those in `wrong`, differ from the
        reference by more than its own rounding.
        """
        return ()

    def blame(self, finding: Finding, budget: Budget) -> Finding:
        """Settle the stage of a finding and name its pass, by experiment."""
        return finding

    def fragments(self, finding: Finding) -> Iterable[Fragments]:
        """Ways to cut the fault out of the model, best first."""
        return ()

    def remedies(self, finding: Finding) -> Iterable[Remedy]:
        """Workarounds to try, narrowest first."""
        return ()

    def close(self) -> None:  # noqa: B027
        """Release compiled code and temporary files."""
