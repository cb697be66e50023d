"""The protocols of the pipeline: a model, a compiler, and what one makes of the other."""

from __future__ import annotations

import contextlib
import textwrap
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tensortap._core.crashes import Crash, native
from tensortap._core.experiments import Code, Scope, UntriedWorkaround
from tensortap._core.findings import Audit, Finding
from tensortap._core.graph import Operation
from tensortap._core.observer import Observer
from tensortap._core.precision import ReducedPrecision
from tensortap._core.records import Stage, Value
from tensortap._core.registry import Format
from tensortap._core.results import Reference, Results
from tensortap._core.subject import Call

# The inputs and the outputs of one call, under the names of the model that the compiler got.
Feed: TypeAlias = Mapping[str, Value]
Outputs: TypeAlias = Mapping[str, Value]


@dataclass(frozen=True)
class Fragment:
    """Some operations, cut out as a model of their own, such as a user could give."""

    model: object
    call: Call
    given: Mapping[str, Value]  # all that the operations read from outside
    expected: Mapping[str, Value]  # in the order of the model's outputs
    # Surrounds the code that runs the model with its definition, and the list `expected`.
    code: Callable[[Code], Code]


@dataclass(frozen=True)
class Cutter:
    """A program that fragments can be cut from. `suspects` are the operations to try first."""

    operations: Sequence[Operation]
    suspects: Sequence[Operation]
    cut: Callable[[Sequence[Operation]], Fragment]
    reference_name: str
    # A negation that `cut` takes in an operation's place, if that has an input like its result.
    negation_for: Callable[[Operation], Operation | None] = lambda op: None


class Model(ABC):
    """A user's model with its example inputs, and its reference.

    A conversion is a model whose `converted` is another one, in the compiler's format. It is still
    called like the original, and held to the original's reference.
    """

    format: Format  # that of `converted`
    options: Collection[str] = ()  # those of the user's that its conversion takes, as keywords
    reference_name: str
    feed: Feed  # the example inputs
    samples: Mapping[str, Value] = {}  # some elements of each value of the last `reference`

    @property
    def converted(self) -> Model:
        """The model that the compiler gets."""
        return self

    @property
    def crash(self) -> Crash | None:
        """How the conversion fails, if it does. There is then no `converted`, and no `feed`."""
        return None

    def blank(self) -> Model:
        """A trivial model with the same conversion. It shows a compiler's code after a `crash`."""
        raise NotImplementedError

    @property
    def notes(self) -> Sequence[str]:
        return ()

    def fits(self, call: Call) -> bool:
        """False if the model must be converted again for a call, as for other shapes."""
        return True

    def turn_to(self, call: Call) -> bool:
        """Make a call the example. False if the model must be opened again for that."""
        return False

    @abstractmethod
    def feed_of(self, call: Call) -> Feed: ...

    @abstractmethod
    def returned(self, outputs: Outputs) -> object:
        """The outputs in the structure that the user's model returns."""

    @abstractmethod
    def results(self, outputs: Outputs) -> Results:
        """The outputs for the example inputs, named like the reference's."""

    @abstractmethod
    def reference(self, precise: bool = False) -> Results: ...

    def noting_draws(self, observer: Observer) -> Observer:
        """An observer that also keeps the random numbers of the run, for `reference_for`."""
        return observer

    def reference_for(self, own: Results, keeps_draws: bool) -> Reference:
        """As in `Subject`. `keeps_draws` is that of the executable."""
        return Reference(self.reference_name, own, self.reference)

    def refuse_if_invalid(self, crash: Crash) -> None:  # noqa: B027
        """Raise `Error` if a compiler has crashed on something that the format forbids."""

    def audits(self) -> Iterable[Audit]:
        """Judge the conversion. Each finding has the `source` that its suspects belong to."""
        return ()

    def cutters(self, finding: Finding) -> Iterable[Cutter]:
        """The forms of the model in which to look for a failing fragment, best first."""
        return ()

    def workarounds(self, finding: Finding, executable: Executable) -> Iterable[UntriedWorkaround]:
        """Changes to the model or its conversion that suit any compiler, narrowest first."""
        return ()

    def code(self, compiling: Code) -> Code:
        """Surround the compiler's part of a reproducer with the conversion."""
        return compiling

    def close(self) -> None:  # noqa: B027
        """Remove temporary files."""


class Compiler(ABC):
    """A compiler with the user's options."""

    name: str

    def precision(self, op: Operation, inputs: Sequence[Value]) -> ReducedPrecision | None:
        """As in `Graph`."""
        return None

    @abstractmethod
    def compile(self, model: Model, feed: Feed) -> Executable:
        """`model` is in a format that it accepts. A `Crash` must wait for the first run."""

    def without(self, passes: Sequence[str]) -> Compiler:
        """With some of `Executable.passes` off."""
        raise NotImplementedError

    def unoptimized(self) -> Compiler:
        """With all graph passes off, those that have no name too."""
        raise NotImplementedError

    def title_of(self, passes: Sequence[str]) -> str:
        return " + ".join(passes)

    def own_model(self, model: object, call: Call) -> Model:
        """The `Model` for a model in a format that is this compiler's alone, if it has one."""
        raise NotImplementedError

    def as_workaround(
        self, scope: Scope, text: str, model: Model, cause: str | None = None
    ) -> UntriedWorkaround:
        """`text` spells the options in which this compiler differs from the user's."""
        return UntriedWorkaround(scope, text, lambda: self.run(model), cause=cause, compiler=self)

    def run(self, model: Model) -> Outputs:
        """Compile a model, and run it once on its example inputs."""
        with contextlib.closing(self.executable_of(model)) as executable:
            return native.run(lambda: executable.plain(model.feed))

    def executable_of(self, model: Model) -> Executable:
        """Convert a model, and compile it for its example inputs."""
        if model.crash:
            raise model.crash
        return self.compile(model.converted, model.feed)


class Executable(ABC):
    """A compiled model."""

    compiler: Compiler
    notes: Sequence[str] = ()
    keeps_draws = True  # an observed run draws the random numbers that a plain one does
    imports = True  # its kernels are held to another form of the model than the one that it got

    @property
    def stand_in(self) -> str | None:
        """As in `Subject`."""
        return None

    def fits(self, feed: Feed) -> bool:
        """False if the model must be compiled again for a feed."""
        return True

    @abstractmethod
    def plain(self, feed: Feed) -> Outputs:
        """A run as a user would make it."""

    @abstractmethod
    def observed(self, feed: Feed, observer: Observer) -> Outputs:
        """The same run, with its kernels reported."""

    def trial(self, feed: Feed, observer: Observer) -> Outputs:
        """Like `observed`, for a loaded program, which may spend memory to run again soon."""
        return self.observed(feed, observer)

    def resumed(self, feed: Feed, observer: Observer) -> Outputs:
        """Like `trial`, but random operations go on from where the last such run left them."""
        return self.observed(feed, observer)

    def as_one_step(self, feed: Feed, observer: Observer) -> None:  # noqa: B027
        """As in `Subject`."""

    def audits(self, feed: Feed) -> Iterable[Audit]:
        """Judge what no kernel shows, such as the import or folded constants."""
        return ()

    def attributed(self, finding: Finding) -> Finding:
        """Put a fault in a step that the compiler added down to operations of the model."""
        return finding

    def passes(self) -> Mapping[Stage, Sequence[str]]:
        """What `Compiler.without` can turn off, by stage and in the order in which it runs."""
        return {}

    @abstractmethod
    def workarounds(self, faults: Sequence[Finding]) -> Iterable[UntriedWorkaround]:
        """For the first of `faults`, narrowest first. Their runs give `Outputs`."""

    def code(self) -> tuple[Code, Code]:
        """The lines of a script that compile `model`, and those that run `feed` into `outputs`.

        It is asked for only where the model has `cutters`.
        """
        raise NotImplementedError

    def code_as_function(self) -> str:
        """Python that defines `compiled(model)`, which gives a function from feed to outputs."""
        compiling, running = self.code()
        inner = textwrap.indent("\n".join([*running.lines, "return outputs"]), "    ")
        body = "\n".join([*compiling.lines, "def run(feed):", inner, "return run"])
        head = [*(compiling + running).imports, "", "def compiled(model):"]
        return "\n".join([*head, textwrap.indent(body, "    ")])

    def close(self) -> None:  # noqa: B027
        """Release compiled code and temporary files."""
