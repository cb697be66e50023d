"""A call of a running program, made again in eager on copies, where that is harmless."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd import forward_ad

from tensortap._core import arrays, lines
from tensortap._core.errors import first_line
from tensortap._core.precision import operand_roundoff
from tensortap._core.results import Fact, NoReference, Results
from tensortap._core.subject import Call
from tensortap._effects import places, process
from tensortap._effects.guard import Effect
from tensortap._models.pytorch import control_flow, facts, gradients, objects, origins
from tensortap._models.pytorch.apart import TorchGuard
from tensortap._models.pytorch.copies import Aliases, CopyOnWrite
from tensortap._models.pytorch.draws import Draws
from tensortap._models.pytorch.flags import Modes
from tensortap._models.pytorch.generators import RandomState
from tensortap._models.pytorch.jitter import Jitter
from tensortap._models.pytorch.originals import Originals, ProgramTensor, is_dense, unobserved
from tensortap._models.pytorch.precise import model_in_float64
from tensortap._models.pytorch.reference import Around, EagerReference, sharing_draws
from tensortap._models.pytorch.run import Run
from tensortap._models.pytorch.survey import Surveyed, coarsest_of

# Makes what runs in the function's place, given its arguments.
Compile = Callable[[Sequence[Any]], Callable[..., Any]]


class FailsInEager(NoReference):
    """The function raises, as the program may well expect."""


@dataclass(frozen=True)
class Derivative:
    """What a backward pass asks of a call: given the gradients of outputs, those of inputs."""

    given: Mapping[str, torch.Tensor]
    wanted: Collection[ProgramTensor]
    keeps_graph: bool
    creates_graph: bool


def gradient_name(original: ProgramTensor) -> str:
    return f"the gradient of {original.name}"


class EagerCall(ABC):
    """A function and its arguments, from just before the program's call of its compiled form.

    `rehearse` must come before that call, unless the function is known to change nothing.
    """

    trains: bool  # it may update weights, and run a backward pass of its own

    def __init__(self, function: Callable[..., Any], call: Call, names: Mapping[int, str]) -> None:
        self.function, self.originals = function, Originals(names)
        self.modes, self.record = Modes(), Draws()
        self.before: places.State = {}  # what the call overwrites in Python objects
        self.run: EagerRun | None = None  # the one that stands for the call, with its graph
        self.derivative: Derivative | None = None  # once gradients are the results
        self._call = _mapped(self.held, call)
        self._is_choosing = False
        self._reference: EagerReference

    @abstractmethod
    def held(self, argument: Any) -> Any:
        """An argument as it is kept: a `ProgramTensor` for one that is to be given as an alias."""

    @abstractmethod
    def outputs_in(self, returned: Any, run: EagerRun) -> dict[str, Any]:
        """The tensors and numbers that `run`, or the real call like it, has returned or stored."""

    @abstractmethod
    def facts_of(self, returned: Any, run: EagerRun) -> Results: ...

    def around(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def arguments(self, aliases: Aliases) -> Call:
        return _mapped(
            lambda x: aliases.alias(x) if isinstance(x, ProgramTensor) else x, self._call
        )

    def rehearse(self) -> EagerRun:
        """Run with eager's own random numbers, and learn what the call changes."""
        self.run = run = EagerRun(self)
        self.before = run.before
        if run.memory.generator.has_drawn:  # it will have to run again, with the real call's
            self.run = None
        return run

    def compared(self, returned: Any) -> tuple[Results, dict[str, Any], EagerReference]:
        """The real call has returned: its results, its outputs, and their reference."""
        # Other threads may have drawn meanwhile.
        self.record.end = self.record.start if self.run else RandomState()
        real = {x: tensor for x in self.originals.all if (tensor := x.tensor()) is not None}
        changed = {x.name: real[x] for x in real if x.has_changed}
        self.originals.settle()
        self._is_choosing = True
        found = sharing_draws(self.results, self.record, self.run.results if self.run else None)
        self._is_choosing, run = False, self.run
        assert run is not None
        self._reference = dataclasses.replace(
            found,
            results={},
            jittered=functools.partial(_jittered, found.sharing, self.results),
            coarsest=coarsest_of(run.memory.dtypes),
            reduced=operand_roundoff(run.memory.declared),
        )
        unwritten = Surveyed.by(found.run_inside).unwritten if run.aliases.has_fresh_memory else {}
        changed |= {x.name: real.get(x, x.data) for x in run.changed}
        outputs = {**changed, **self.outputs_in(returned, run)}
        given = {x.name: x.data for x in run.aliases.of}
        actual = {**_results_of(outputs, given), **self.facts_of(returned, run)}
        lost = (name for name in run.roots if not getattr(outputs.get(name), "requires_grad", True))
        actual |= {history_name(name): Fact("cut off from autograd", name) for name in lost}
        reference = dataclasses.replace(self._reference, results=run.results, unwritten=unwritten)
        return actual, outputs, reference

    def results(
        self, precise: bool, around: Sequence[Around], compile: Compile | None = None
    ) -> Run:
        """Those of one more run."""
        if overwritten := self.originals.overwritten():
            raise NoReference(f"needs {overwritten[0].name}, which the program has since changed")
        run = EagerRun(self, precise, around, compile)
        if self._is_choosing:
            self.run, self._is_choosing = run, False
        return run.results

    def reference_for(self, derivative: Derivative) -> EagerReference:
        self.derivative, kept = derivative, self._reference
        if self.run and not any(graph.is_backward for graph in self.record.graphs):
            return dataclasses.replace(kept, results=self.run.gradients(derivative), warnings=[])
        found = sharing_draws(self.results, self.record)
        return dataclasses.replace(
            found,
            jittered=functools.partial(_jittered, found.sharing, self.results),
            coarsest=kept.coarsest,
            reduced=kept.reduced,
        )

    def release(self) -> None:
        vars(self).clear()  # its reference refers back to it


class EagerRun:
    """One run of such a call. The program's objects are as before once it is made."""

    def __init__(
        self,
        call: EagerCall,
        precise: bool = False,
        around: Sequence[Around] = (),
        compile: Compile | None = None,
    ) -> None:
        self.memory = CopyOnWrite(call.originals, call.record.start, call.trains)
        self.aliases = Aliases(call.originals, self.memory, call.trains)
        self.guard = None if compile else TorchGuard()
        if compile:
            self.memory.given = {memory for x in call.originals.all for memory in x.memories()}
        self.before: places.State = {}
        self._state, self._precise, self._around = call.before, precise, around
        self._outer = call.around
        given, record = call.arguments(self.aliases), Draws(start=call.record.start)
        with _explained("in eager PyTorch" if compile is None else "in another compile"):
            with call.modes.entered():
                function = compile(given.args) if compile else call.function
            with self._on_copies():
                with call.modes.entered(with_autocast=not precise):
                    returned = self._guarded(function, *given.args, **given.kwargs)
                record.end = RandomState()
                with unobserved():
                    self._collect(call, returned, record)
                del returned
                if call.derivative:
                    self.results = self._backward(call.derivative)

        # Then it must run after the real call, and need not also run before.
        self.only_draws = self.memory.generator.has_drawn and not (self.before or self.changed)

    def _guarded(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return (
            self.guard.call(function, *args, **kwargs) if self.guard else function(*args, **kwargs)
        )

    @contextlib.contextmanager
    def _on_copies(self) -> Iterator[None]:
        if self._state and not process.is_alone():
            raise Effect("changes Python objects while other threads could see that")
        contexts = [
            self._outer(),
            places.revisited(self._state),
            gradients.apart_from_checkpoints(),
        ]
        contexts += [origins.model_called_from(sys._getframe(2)), self.memory]
        if self.guard:  # what a compiler has made is not the program's Python, and gets aliases
            contexts += [control_flow.as_plain_python(), self.aliases, *self._around]
        with contextlib.ExitStack() as stack:
            for context in (*contexts, *[model_in_float64()] * self._precise):
                stack.enter_context(context)
            try:
                yield
            finally:
                if self.guard:
                    self.before, self.guard.before = self.guard.before, {}
                    self._state = places.state_of({**self._state, **self.before})
                    places.restore(self.before)

    def _collect(self, call: EagerCall, returned: Any, record: Draws) -> None:
        aliases, written = self.aliases, call.originals.written()
        self.changed = [x for x, twin in aliases.of.items() if x in written or _is_changed(twin)]
        outputs = {x.name: aliases.of[x] for x in self.changed} | call.outputs_in(returned, self)
        tensors = {name: x for name, x in outputs.items() if isinstance(x, torch.Tensor)}
        if self.guard:  # Python may return any tensor of the program's, and compiled code may not
            outputs |= {name: aliases.alias(x) for name, x in tensors.items()}
        # The outputs that a backward pass may start from.
        self.roots = {name: outputs[name] for name in tensors if outputs[name].requires_grad}
        given = {x.name: self.memory.current(twin) for x, twin in aliases.of.items()}
        found = _results_of(outputs, given, self.memory.current)
        self.results = Run({**found, **call.facts_of(returned, self)}, record, found)

    def drop_graph(self) -> None:
        self.roots = {name: root.data for name, root in self.roots.items()}

    def bypassed(self) -> list[ProgramTensor]:
        """The tensors that the run gave to an autograd function as they are, and not as aliases."""
        ends = {x.edge: x for x in self.aliases.of if x.edge}
        leaves = {id(x.tensor()): x for x in self.aliases.of}
        nodes = gradients.nodes_behind(
            ((x.grad_fn, x.output_nr) for x in self.roots.values()), ends
        )
        edges = [edge for node in nodes for edge in node.next_functions]
        found = (ends.get(x) or leaves.get(id(getattr(x[0], "variable", self))) for x in edges)
        return list(dict.fromkeys(filter(None, found)))

    def gradients(self, derivative: Derivative) -> Run:
        with _explained("in eager PyTorch"), self._on_copies():
            return self._backward(derivative)

    def _backward(self, derivative: Derivative) -> Run:
        leaves = {x: self.aliases.leaves[x] for x in derivative.wanted if x in self.aliases.leaves}
        roots = {name: self.roots[name] for name in derivative.given if name in self.roots}
        for tensor in (*self.roots.values(), *self.aliases.of.values()):
            with unobserved():  # the real gradients have been through these, or are yet to be
                (tensor._backward_hooks or {}).clear()
        found: Sequence[Any] = [None] * len(leaves)
        if leaves and roots:
            with unobserved():
                given = [derivative.given[name].detach().to(x.dtype) for name, x in roots.items()]
                edges = gradients.edges(roots.values()), gradients.edges(leaves.values())
            options = derivative.keeps_graph, derivative.creates_graph
            with torch.autograd.set_multithreading_enabled(False):
                found = self._guarded(gradients.along, *edges, given, *options)
        computed = dict(zip(leaves, found, strict=True))
        results = gradients_as_results({x: computed.get(x) for x in derivative.wanted})
        return Run(results, self.results.draws, results)


def gradients_as_results(found: Mapping[ProgramTensor, torch.Tensor | None]) -> Results:
    """Whether a gradient of zero is computed or left out is the compiler's choice."""
    with unobserved():
        named = {
            gradient_name(x): gradients.zeros_like(x.data) if gradient is None else gradient
            for x, gradient in found.items()
        }
        parts = {name: _plain(x) for each in named.items() for name, x in objects.parts_of(*each)}
        recorded = (name for name, gradient in named.items() if gradient.requires_grad)
        return parts | {history_name(name): Fact("recorded", name) for name in recorded}


def history_name(result: str) -> str:
    return f"the history of {result}"


def _results_of(
    outputs: Mapping[str, Any],
    given: Mapping[str, torch.Tensor],
    current: Callable[[torch.Tensor], torch.Tensor] = lambda tensor: tensor,
) -> dict[str, Any]:
    with unobserved():
        tensors = {name: x for name, x in outputs.items() if isinstance(x, torch.Tensor)}
        tangents = ((name, forward_ad.unpack_dual(x).tangent) for name, x in tensors.items())
        named = {**outputs, **{f"the tangent of {k}": x for k, x in tangents if x is not None}}
        parts = (part for each in named.items() for part in objects.parts_of(*each))
        found = {k: _plain(current(x)) if arrays.is_tensor(x) else arrays.copy(x) for k, x in parts}
        dense = {name: x for name, x in given.items() if is_dense(x)}
        made = {
            name: found[name] for name, x in tensors.items() if is_dense(x) and name not in given
        }
        return found | dict(facts.of_memory(dense, {}, made))


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    """Without a history, and without a class whose code would see it being compared."""
    return tensor.data.as_subclass(torch.Tensor) if is_dense(tensor) else tensor.detach()


def _jittered(sharing: Callable[[], Around | None], run: Callable[..., Run], trial: int) -> Results:
    process.return_free_memory()
    try:
        return run(False, [*filter(None, [sharing()]), Jitter(trial)])
    except NoReference:  # the run in float64 then says why
        return {}


def _is_changed(alias: torch.Tensor) -> bool:
    return not alias.is_inference() and bool(alias._version)


def _mapped(function: Callable[[Any], Any], call: Call) -> Call:
    return Call(tuple(map(function, call.args)), {k: function(x) for k, x in call.kwargs.items()})


@contextlib.contextmanager
def _explained(how: str) -> Iterator[None]:
    try:
        yield
    except Effect as effect:
        raise NoReference(str(effect)) from None
    except (Exception, SystemExit) as error:
        if isinstance(error, NoReference):
            raise
        place = "".join(f", at {line}" for line in filter(None, [lines.raised_at(error)]))
        raise FailsInEager(f"fails {how}{place} ({first_line(error)})") from error
