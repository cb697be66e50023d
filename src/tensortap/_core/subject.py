"""A model under one compiler, as every feature sees it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from tensortap._core.errors import Error
from tensortap._core.experiments import Fragments, Passes, UntriedWorkaround
from tensortap._core.findings import Audit, Finding
from tensortap._core.observer import Observer
from tensortap._core.records import Stage, Value
from tensortap._core.results import Reference, Results


@dataclass(frozen=True)
class Call:
    """The arguments of one call of a model."""

    args: tuple[Value, ...] = ()
    kwargs: Mapping[str, Value] = field(default_factory=dict)

    @staticmethod
    def of(inputs: object, kwargs: Mapping[str, object] | None) -> Call:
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


class Subject(ABC):
    """A model, its example inputs and a compiler. A failure of any of them raises `Error`.

    Only `run` may change the model's state. The other methods work on copies of the example
    inputs, start from the same random state, and leave everything as they found it.
    """

    name: str
    reference_name: str  # as in "eager PyTorch"
    # Whose fault a wrong kernel is. None where it may be a pass's, until the pass search has told.
    kernel_stage: Stage | None = None
    # Set by `observed` where the compiler took none of the model. Completes "..., since".
    why_uncompiled: str | None = None

    @property
    def notes(self) -> Sequence[str]:
        """What the user should know about this check, such as a weakness of the reference."""
        return ()

    @abstractmethod
    def run(self, call: Call | None, observer: Observer) -> object:
        """Run the compiled model, on the example inputs by default, and return its outputs."""

    @abstractmethod
    def trial(self, call: Call | None, observer: Observer) -> None:
        """Like `run`, but nothing that it changes outlasts it."""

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

    def attributed(self, finding: Finding) -> Finding:
        """Put a fault in a step that the compiler added down to operations of the model."""
        return finding

    def passes(self, finding: Finding) -> Iterable[Passes]:
        """The passes that may have caused a finding, stage by stage."""
        return ()

    def fragments(self, finding: Finding) -> Iterable[Fragments]:
        """Ways to cut the fault out of the model, best first."""
        return ()

    def workarounds(self, finding: Finding) -> Iterable[UntriedWorkaround]:
        """Workarounds to try, narrowest first."""
        return ()

    def close(self) -> None:  # noqa: B027
        """Release compiled code and temporary files."""
