"""A graph that Dynamo captured, as the reference for what a back end made of it."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch.fx import Node

from tensortap._compilers.dynamo.captured import Captured
from tensortap._compilers.dynamo.compiled import MakeBackend
from tensortap._compilers.dynamo.stages.search import StageSearch
from tensortap._compilers.inductor.compiler import IN_PYTHON, ObservedInductor
from tensortap._compilers.inductor.stages import STAGES
from tensortap._core.findings import Audit, Drift, Finding
from tensortap._core.observer import Observer
from tensortap._core.records import Phase
from tensortap._core.results import NoReference, Reference, Results
from tensortap._core.subject import Call
from tensortap._models.pytorch import generators, objects
from tensortap._models.pytorch.copies import Aliases, CopyOnWrite
from tensortap._models.pytorch.draws import recording
from tensortap._models.pytorch.eager_call import EagerCall, EagerRun
from tensortap._models.pytorch.interpreter import interpret
from tensortap._models.pytorch.reference import EagerReference
from tensortap._models.pytorch.translation import Labelling, Translation
from tensortap._numerics import results
from tensortap._numerics.comparison import Comparison
from tensortap._numerics.judge import judge
from tensortap._numerics.usual import Usual
from tensortap._watch.torch_compile.kept import KeptCall, MakeSubject, fresh_copy

_observer: ContextVar[Observer | None] = ContextVar("observer", default=None)


class CapturedGraph:
    """A captured graph, with what its judged runs have taught us.

    `settings` are Inductor's, and None for another back end. Unless it `is_observed`, its steps
    can be seen only in a stand-in.
    """

    def __init__(
        self, captured: Captured, settings: Mapping[str, Any] | None, is_observed: bool
    ) -> None:
        self.settings, self.usual = settings, Usual()
        self.is_inductors = settings is not None
        self.has_stand_in = self.is_inductors and not is_observed
        self.only_draws = False  # it draws random numbers, and writes to none of its inputs
        self.plain: Callable[..., Any] | None = None  # as the program would have compiled it
        self.undisturbed: dict[Phase, bool | None] = {}  # whether that has given the same bits
        self._captured = captured
        self._compiled: dict[MakeBackend, tuple[list[Any], Any]] = {}
        # The weights that it holds as attributes, as a compiled optimizer does, become inputs.
        self.graph = graph = captured.module.graph
        state = dict(captured.module.named_parameters(remove_duplicate=False))
        state |= captured.module.named_buffers(remove_duplicate=False)
        lifted = [node for node in graph.find_nodes(op="get_attr") if node.target in state]
        self._state = [operator.attrgetter(node.target)(captured.module) for node in lifted]
        self._inputs = [*captured.inputs, *lifted]
        for before, node in zip([graph._root, *self._inputs], self._inputs, strict=False):
            if node in lifted:
                before.append(node)
                node.op, node.target = "placeholder", node.name
        outputs = graph.output_node().args[0]
        self.outputs: list[Node | None] = [x if isinstance(x, Node) else None for x in outputs]
        self.name = captured.name

    @property
    def has_state(self) -> bool:
        """Whether its compiled code changes tensors that are not its arguments."""
        return bool(self._state)

    def call_on(self, arguments: Sequence[Any]) -> GraphCall:
        if any(isinstance(argument, list) for argument in arguments):
            raise NoReference("is a backward graph of compiled autograd")
        given = (*arguments, *self._state)
        names = {id(x): self.name(node) for node, x in zip(self._inputs, given, strict=True)}
        return GraphCall(self, Call(given), names)

    def earliest_stage(
        self, call: GraphCall, reference: Reference, wrong: Collection[str]
    ) -> Audit:
        """The reference is the captured graph itself, so Dynamo's stage would show nothing."""
        assert isinstance(reference, EagerReference)
        run_with = functools.partial(self._run_with, call)
        search = StageSearch(reference, run_with, self._captured.paths, wrong)
        return search.earliest(STAGES[1 : None if self.is_inductors else 2])

    def run_stand_in(self, call: GraphCall, observer: Observer) -> None:
        tokens = _observer.set(observer), recording.set(call.record)
        try:
            self._run_with(call, _observed)
        finally:
            _observer.reset(tokens[0])
            recording.reset(tokens[1])

    def _run_with(self, call: GraphCall, make: MakeBackend) -> Results:
        return call.results(False, (), functools.partial(self._compile, make))

    def _compile(self, make: MakeBackend, given: Sequence[Any]) -> Any:
        """A run may need a stage at each judged call, so it is kept for inputs of the same form."""
        form = [
            (x.shape, x.stride(), x.requires_grad) if isinstance(x, torch.Tensor) else x
            for x in given
        ]
        if make not in self._compiled or self._compiled[make][0] != form:
            module = fresh_copy(self._captured.module)
            at_once = torch._functorch.config.patch(force_non_lazy_backward_lowering=True)
            with generators.compiling(), at_once:
                self._compiled[make] = form, make(self.settings or {})(module, list(given))
        return self._compiled[make][1]

    def as_one_step(self, call: GraphCall, comparison: Comparison, has_agreed: bool) -> Audit:
        """For a back end whose steps cannot be seen. `has_agreed` says so of the forward pass."""
        audit, far = Audit(), comparison.far
        if call.derivative:  # no tie explains a gradient of results that were right
            for found in far[: has_agreed and comparison.is_gross and not comparison.doubt]:
                mismatch = comparison.mismatch(found)
                audit.findings.append(Finding(None, mismatch, (), "backward", result=found.name))
            return audit
        translation = Translation(self.graph, self.labelling(), follow_writes=False)
        inputs = dict(zip(translation.inputs, call.copied_arguments(), strict=True))
        observed = {x.name: comparison.actual[x.name] for x in far if x.name in comparison.actual}
        judgement = judge(translation.source.operations, inputs, observed)
        for found in (x for x in far if x.name in judgement.deviations and x.as_whole):
            deviation = judgement.deviations[found.name]
            # A replay does not follow what the graph changes in place.
            if not results.agree(
                judgement.native.values[found.name], comparison.expected[found.name]
            ):
                continue
            if deviation.mismatch and deviation.is_wrong:
                suspects = tuple(reversed(translation.source.behind([found.name])))
                audit.findings.append(Finding(None, deviation.mismatch, suspects))
            elif found.as_whole:
                audit.drifts.append(Drift(*found.as_whole))
        return audit

    def labelling(self) -> Labelling:
        return self._captured.labelling()

    def keep(self, call: GraphCall, subject: MakeSubject | None = None) -> KeptCall:
        assert self.settings is not None
        arguments = call.copied_arguments()
        return KeptCall(self._captured.module, arguments, self.settings, call.modes, subject)

    def keep_for(self, examples: Sequence[Any]) -> KeptCall:
        """With the inputs that it was to be compiled for."""
        sizes = (x.node.hint if isinstance(x, torch.SymInt) else x for x in examples)
        return self.keep(self.call_on(list(sizes)))


def _observed(settings: Mapping[str, Any]) -> Callable[..., Any]:
    return ObservedInductor({**settings, **IN_PYTHON}, _observer.get, lambda: None)


class GraphCall(EagerCall):
    """One run of a captured graph. Its outputs go by the names of their nodes."""

    trains = True

    def __init__(self, graph: CapturedGraph, call: Call, names: Mapping[int, str]) -> None:
        self.graph = graph
        # The nodes of the last run, each with the number of the next node of autograd after it.
        self.numbered: list[tuple[int, Node]] = []
        super().__init__(self._interpret, call, names)

    def _interpret(self, *arguments: Any) -> Any:
        def note(node: Node, _: Any) -> None:
            self.numbered.append((torch.autograd._get_sequence_nr(), node))

        return interpret(self.graph.graph, arguments, note)

    def held(self, argument: Any) -> Any:
        return self.originals.of(argument) if isinstance(argument, torch.Tensor) else argument

    def outputs_in(self, returned: Any, run: EagerRun) -> dict[str, Any]:
        named = zip(self.graph.outputs, returned, strict=True)
        values = ((self.graph.name(node), x) for node, x in named if node)
        kept = (each for each in values if isinstance(each[1], torch.Tensor | int | float))
        return dict(leaf for name, x in kept for leaf in objects.named_leaves(x, name))

    def facts_of(self, returned: Any, run: EagerRun) -> Results:
        return {}

    def copied_arguments(self) -> Sequence[Any]:
        """As they were before the call. Those that it leaves alone share the program's memory."""
        memory = CopyOnWrite(self.originals, self.record.start, self.trains)
        return self.arguments(Aliases(self.originals, memory, self.trains)).args
