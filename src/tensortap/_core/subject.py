"""A model under one compiler, as every feature sees it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from tensortap._core.crashes import Crash
from tensortap._core.errors import Error
from tensortap._core.experiments import Failure, Fragments, Passes, UntriedWorkaround
from tensortap._core.findings import Audit, Finding
from tensortap._core.lazy import Mapped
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
            raise Error(
                f"kwargs must be a mapping from names to values, not {type(kwargs).__name__}."
            )
        if isinstance(inputs, Calls):
            raise Error("Only check and compare accept Calls. Give the inputs of one call.")
        if isinstance(inputs, Call):
            return inputs
        named = dict(kwargs or {})
        if isinstance(inputs, Mapping):
            if twice := sorted(named.keys() & inputs.keys()):
                raise Error(f"{twice[0]!r} is in both inputs and kwargs. Give it once.")
            return Call((), {**inputs, **named})
        if inputs is None:
            return Call((), named)
        return Call(tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), named)


class Calls:
    """Several calls in order, to give in place of `inputs`. Each is given as `inputs` is.

    >>> calls = tt.Calls(torch.ones(2, 4), torch.ones(5, 4))
    >>> tt.check(torch.nn.Linear(4, 2), calls, backend="fx").calls
    2
    """

    def __init__(self, *inputs: object) -> None:
        if not inputs:
            raise Error("Calls needs the inputs of at least one call.")
        self._inputs: Sequence[object] = inputs


def in_turn(calls: Sequence[Call]) -> Calls:
    """`Calls` that takes each from `calls` only when it is made."""
    given = Calls(None)
    given._inputs = calls
    return given


def calls_of(inputs: object, kwargs: Mapping[str, object] | None) -> Sequence[Call]:
    each = inputs._inputs if isinstance(inputs, Calls) else (inputs,)
    calls = Mapped(lambda one: Call.of(one, kwargs), each)
    return list(calls) if isinstance(each, tuple) else calls  # a mistake shows before any work


class Subject(ABC):
    """A model, its example inputs and a compiler. A failure of any of them raises `Error`.

    Only `run` and `turn_to` may change the model's state. The other methods work on copies of the
    example inputs, start from the same random state, and leave everything as they found it.
    """

    name: str
    reference_name: str  # as in "eager PyTorch"
    # Whose fault a wrong kernel is. None where it may be a pass's, until the pass search has told.
    kernel_stage: Stage | None = None
    # Set by `observed` where the compiler took none of the model. Completes "..., since".
    why_uncompiled: str | None = None

    @property
    def stand_in(self) -> str | None:
        """What is observed in place of a closed program, as in "a copy with more outputs"."""
        return None

    @property
    def kernels_can_wait(self) -> bool:
        """Whether `reference_for` and `earlier_stages` may come before an observed run."""
        return False

    @property
    def notes(self) -> Sequence[str]:
        """What the user should know about this check, such as a weakness of the reference."""
        return ()

    @property
    def samples(self) -> Mapping[str, Value]:
        """Some elements of each value of `reference`, if the kernels are held to its operations."""
        return {}

    @abstractmethod
    def run(self, call: Call | None, observer: Observer) -> object:
        """Run the compiled model, on the example inputs by default, and return its outputs."""

    @abstractmethod
    def trial(self, call: Call | None, observer: Observer) -> None:
        """Like `run`, but nothing that it changes outlasts it."""

    @abstractmethod
    def turn_to(self, call: Call) -> None:
        """Carry out the example call, and make this the example. `close` puts the state back."""

    def without_earlier_calls(self) -> Results | None:
        """The results of a fresh compile for this call. None if it can make no difference."""
        return None

    def forget_earlier_calls(self) -> None:  # noqa: B027
        """From now on, experiments need not make them first."""

    @abstractmethod
    def reference(self, precise: bool = False) -> Results:
        """The right results; with `precise`, computed in float64."""

    def reference_for(self, compiled: Results, own: Results) -> Reference:
        """What to hold a run to. `own` are the results of `reference`, with its own draws."""
        return Reference(self.reference_name, own, self.reference)

    @abstractmethod
    def plain(self) -> Results:
        """The results of the model compiled as the user would, with nothing observing it.

        Raises `Crash` where the compiler or its code fails.
        """

    @abstractmethod
    def observed(self, observer: Observer) -> Results:
        """The results of a run that `observer` follows."""

    def as_one_step(self, observer: Observer) -> None:  # noqa: B027
        """Report a run of the closed program itself, if its operations are known."""

    def earlier_stages(self, reference: Reference, wrong: Collection[str]) -> Iterable[Audit]:
        """Judge what the compiler did before the operations that its kernels are held to.

        Earliest first. Asked for only when some results, those in `wrong`, differ from the
        reference by more than its own rounding.
        """
        return ()

    def stage_of(self, crash: Crash) -> Stage | None:
        """The stage that crashes, as far as that can be told without the pass search."""
        return crash.stage

    def attributed(self, finding: Finding) -> Finding:
        """Put a fault in a step that the compiler added down to operations of the model."""
        return finding

    def passes(self, finding: Finding, failure: Failure | None) -> Iterable[Passes]:
        """The passes that may have caused a finding, stage by stage.

        They are tried on `failure`, which came from `fragments`, and else on the whole model.
        """
        return ()

    def fragments(self, finding: Finding) -> Iterable[Fragments]:
        """Ways to cut the fault out of the model, best first."""
        return ()

    def workarounds(self, finding: Finding) -> Iterable[UntriedWorkaround]:
        """Workarounds to try, narrowest first."""
        return ()

    def close(self) -> None:  # noqa: B027
        """Release compiled code and temporary files."""
