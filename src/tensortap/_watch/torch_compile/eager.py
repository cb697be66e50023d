"""The results of a compiled graph, computed by the captured graph in eager PyTorch."""

from __future__ import annotations

import contextlib
import operator
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._dynamo import convert_frame
from torch.utils import _pytree as pytree

from tensortap._compilers.dynamo.captured import Captured
from tensortap._compilers.dynamo.compiled import MakeBackend
from tensortap._core.errors import first_line
from tensortap._core.results import Fact
from tensortap._models.pytorch import control_flow, facts, flags, origins
from tensortap._models.pytorch.draws import Draws
from tensortap._models.pytorch.interpreter import interpret
from tensortap._models.pytorch.precise import model_in_float64
from tensortap._models.pytorch.reference import Around
from tensortap._models.pytorch.run import Run
from tensortap._models.pytorch.state import RandomState
from tensortap._watch.execution import NoReference
from tensortap._watch.torch_compile.kept import KeptCall, fresh_copy
from tensortap._watch.torch_compile.memory import exact_copy, is_readable
from tensortap._watch.torch_compile.wiring import Wiring, kind_of

NOT_TWICE = "a collective or another effect must not be run twice"

Inputs = Mapping[str, Any]
_UNMATCHED = "the compiled graph takes its tensors apart, as it does with a DTensor"


@dataclass(frozen=True)
class GraphInputs:
    """What one of Inductor's graphs ran on: its inputs, and the random numbers that it drew."""

    wiring: Wiring
    inputs: Inputs
    draws: Draws


class Eager:
    """A captured graph as a reference. Make it inside a Dynamo back end, to see its autocast."""

    def __init__(self, captured: Captured, settings: Mapping[str, Any]) -> None:
        self.paths = captured.paths
        self._module = captured.module
        self._settings = settings
        self._stages: dict[MakeBackend, tuple[list[Any], Any]] = {}
        self._names = [captured.name(node) for node in captured.inputs]
        self._autocast = flags.autocasts()

    def results(
        self,
        forward: GraphInputs,
        backward: GraphInputs | None,
        precise: bool,
        around: Sequence[Around],
        make: MakeBackend | None = None,
    ) -> Run:
        """Those of the backward graph, if one is given. With `make`, that back end runs them."""
        wiring, arguments = forward.wiring, self._arguments(forward)
        wanted = _wanted(wiring, backward) if backward else {}
        leaves = {name: arguments[name].detach().requires_grad_() for name in wanted}
        with _as_reference(forward.draws) as (record, end_forward), contextlib.ExitStack() as stack:
            stack.enter_context(origins.model_called_from(sys._getframe()))
            # Whether it records gradients decides what the compiler makes of a graph.
            stack.enter_context(torch.set_grad_enabled(wiring.is_differentiated))
            arguments |= leaves
            arguments |= {x: _writable(arguments[x]) for x in wiring.changed if x in arguments}
            modes = [] if make else [control_flow.as_plain_python()]
            for context in (*modes, *around, *[model_in_float64()] * precise):
                stack.enter_context(context)
            outputs = self._run(wiring, arguments, precise, make)
            end_forward()

            def value_of(meaning: Any) -> Any:
                return _output(meaning, wiring, arguments, outputs)

            if backward:
                found = dict(
                    zip(wanted.values(), _gradients(backward, value_of, leaves), strict=True)
                )
            else:
                found = {given: arguments[given] for given in wiring.outline.mutated.values()}
                found |= {wiring.outline.title(x.name): value_of(x.meaning) for x in wiring.outputs}
        tensors = {name: x.detach() for name, x in found.items() if isinstance(x, torch.Tensor)}
        shared = {} if backward else memory_facts(wiring, arguments, tensors)
        return Run({**tensors, **shared}, record, tensors)

    def keep(self, forward: GraphInputs) -> KeptCall:
        arguments, backward = self._arguments(forward), forward.wiring.is_differentiated
        given = [arguments[name] for name in self._names]
        return KeptCall(self._module, given, self._settings, self._autocast, backward)

    def _arguments(self, given: GraphInputs) -> dict[str, Any]:
        wiring, inputs = given.wiring, given.inputs
        if not wiring.outline.repeatable:
            raise NoReference(NOT_TWICE)
        # An input that we cannot hand over would be the program's own tensor, and might be changed.
        if inputs.keys() != {*self._names, *_attributes(wiring).values()}:
            raise NoReference(_UNMATCHED)
        if not all(map(is_readable, inputs.values())):
            raise NoReference("the memory of an input has been released")
        return {
            name: _alias(value, name in wiring.need_gradients) for name, value in inputs.items()
        }

    def _run(
        self, wiring: Wiring, arguments: Inputs, precise: bool, make: MakeBackend | None
    ) -> list[Any]:
        given = [arguments[name] for name in self._names]
        attributes = {target: arguments[name] for target, name in _attributes(wiring).items()}
        with contextlib.ExitStack() as stack:
            for device in flags.autocasts():
                stack.enter_context(torch.autocast(device, enabled=False))
            for device, dtype in self._autocast.items():
                stack.enter_context(torch.autocast(device, dtype, not precise, cache_enabled=False))
            if make is None:
                outputs = interpret(self._module.graph, given, attributes=attributes)
            else:
                outputs = self._stage(make, given, attributes)(*given)
        return list(pytree.tree_leaves(outputs))

    def _stage(self, make: MakeBackend, given: list[Any], attributes: Inputs) -> Any:
        """A run may need a stage at each judged call, so it is kept for inputs of the same form."""
        if attributes:  # these are built into it
            return self._compiled(make, given, attributes)
        form = [
            (x.shape, x.stride(), x.requires_grad) if isinstance(x, torch.Tensor) else x
            for x in given
        ]
        if make not in self._stages or self._stages[make][0] != form:
            self._stages[make] = form, self._compiled(make, given, {})
        return self._stages[make][1]

    def _compiled(self, make: MakeBackend, given: list[Any], attributes: Inputs) -> Any:
        module = fresh_copy(self._module)
        for target, value in attributes.items():
            owner, _, name = target.rpartition(".")
            is_parameter = isinstance(operator.attrgetter(target)(module), torch.nn.Parameter)
            twin = torch.nn.Parameter(value, value.requires_grad) if is_parameter else value
            setattr(module.get_submodule(owner), name, twin)
        state = RandomState()
        with convert_frame.compile_lock, torch.utils._python_dispatch._disable_current_modes():
            compiled = make(self._settings)(module, given)
        state.restore()
        return compiled


def memory_facts(wiring: Wiring, inputs: Inputs, results: Mapping[str, Any]) -> dict[str, Fact]:
    """Which outputs share memory with an input. The inputs that are written to are left out."""
    unchanged = {name: x for name, x in inputs.items() if name not in wiring.changed}
    plain = (x for x in wiring.outputs if kind_of(x.meaning) == "PlainAOTOutput")
    titles = [wiring.outline.title(output.name) for output in plain]
    found = facts.of_memory(unchanged, {}, {x: results[x] for x in titles if x in results})
    return {name: fact for name, fact in found if not fact.is_minor}


def _wanted(forward: Wiring, backward: GraphInputs) -> dict[str, str]:
    """The inputs that get a gradient, each with the title of that gradient."""
    return {
        _name(forward, getattr(output.meaning, "grad_of", None)): backward.wiring.outline.title(
            output.name
        )
        for output in backward.wiring.outputs
    }


def _gradients(
    backward: GraphInputs, value_of: Callable[[Any], Any], leaves: Inputs
) -> Sequence[Any]:
    wiring = backward.wiring
    tangents = [x for x in wiring.meanings if wiring.outline.inputs[x].role == "gradient"]
    roots = {name: value_of(getattr(wiring.meanings[name], "output", None)) for name in tangents}
    used = [name for name, root in roots.items() if root.requires_grad]
    gradients: Sequence[Any] = torch.autograd.grad(
        [roots[name] for name in used],
        list(leaves.values()),
        [backward.inputs[name] for name in used],
        materialize_grads=True,
    )
    return gradients


def _output(meaning: Any, wiring: Wiring, arguments: Inputs, outputs: Sequence[Any]) -> Any:
    """The value that AOTAutograd describes so."""
    if kind_of(meaning) == "PlainAOTOutput":
        return outputs[meaning.idx]
    if kind_of(meaning) == "InputMutationAOTOutput":
        return arguments[_name(wiring, meaning.mutated_input)]
    if kind_of(meaning) == "IntermediateBaseAOTOutput":
        view = _output(meaning.base_of, wiring, arguments, outputs)
        return view if view._base is None else view._base
    raise NoReference(_UNMATCHED)


def _writable(value: Any) -> Any:
    """A copy with the same strides that may be written to, which a leaf must not."""
    if not (isinstance(value, torch.Tensor) and value.requires_grad and torch.is_grad_enabled()):
        return exact_copy(value)
    return value.clone()


def _alias(value: Any, needs_gradient: bool) -> Any:
    """A graph may change the shape of an input in place, or put a hook on it."""
    if not isinstance(value, torch.Tensor) or value.is_inference():
        return value
    return value.detach().requires_grad_(needs_gradient)


def _attributes(wiring: Wiring) -> dict[str, str]:
    """The inputs that the captured graph reads as its own attributes, like an optimizer's state."""
    return {
        meaning.target: name
        for name, meaning in wiring.meanings.items()
        if kind_of(meaning) in ("ParamAOTInput", "BufferAOTInput")
    }


def _name(wiring: Wiring, meaning: Any) -> str:
    if meaning not in wiring.names:
        raise NoReference(_UNMATCHED)
    return wiring.names[meaning]


@contextlib.contextmanager
def _as_reference(draws: Draws) -> Iterator[tuple[Draws, Callable[[], None]]]:
    """Start from the random state of a graph's run, and leave the program's as it is."""
    state = RandomState()
    draws.start.restore()
    record = Draws()
    # The hooks of a checkpoint around the call must not count the tensors that we save.
    as_they_are = torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach(), lambda x: x)
    try:
        with as_they_are, record.recorded() as end_forward:
            yield record, end_forward
    except NoReference:
        raise
    except Exception as error:
        raise NoReference(f"the graph fails in eager PyTorch ({first_line(error)})") from error
    finally:
        state.restore()
