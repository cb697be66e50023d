"""The results of a compiled graph, computed by the captured graph in eager PyTorch."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import _pytree as pytree

from tensortap._compilers.dynamo.captured import Captured
from tensortap._core.errors import first_line
from tensortap._core.results import NoReference, Results
from tensortap._models.pytorch import control_flow, gradients, origins
from tensortap._models.pytorch.apart import Apart, effects_as_errors
from tensortap._models.pytorch.draws import Draws
from tensortap._models.pytorch.flags import Modes
from tensortap._models.pytorch.interpreter import interpret
from tensortap._models.pytorch.reference import Around
from tensortap._watch.torch_compile.memory import exact_copy, is_readable
from tensortap._watch.torch_compile.wiring import Wiring, kind_of

NOT_TWICE = "has a collective or another effect, which must not be run twice"

Inputs = Mapping[str, Any]
_UNMATCHED = "is given tensors that the compiler takes apart, like a DTensor"


@dataclass(frozen=True)
class GraphInputs:
    """What one of Inductor's graphs ran on: its inputs, and the random numbers that it drew."""

    wiring: Wiring
    inputs: Inputs
    draws: Draws


class Eager:
    """A captured graph, which tells whether a NaN is the compiler's. Make it inside a back end."""

    def __init__(self, captured: Captured, settings: Mapping[str, Any]) -> None:
        self.settings = settings  # Inductor's
        self._module = captured.module
        self._names = [captured.name(node) for node in captured.inputs]
        self._modes = Modes()

    def results(self, forward: GraphInputs, backward: GraphInputs | None, draws: Around) -> Results:
        """Those of the backward graph, if one is given."""
        wiring, arguments = forward.wiring, self._arguments(forward)
        wanted = _wanted(wiring, backward) if backward else {}
        leaves = {name: arguments[name].detach().requires_grad_() for name in wanted}
        with (
            _as_reference(forward.draws),
            origins.model_called_from(sys._getframe()),
            self._modes.entered(),
            torch.set_grad_enabled(wiring.is_differentiated),
        ):
            arguments |= leaves
            arguments |= {x: _writable(arguments[x]) for x in wiring.changed if x in arguments}
            attributes = {target: arguments[name] for target, name in _attributes(wiring).items()}
            with control_flow.as_plain_python(), draws:
                given = [arguments[name] for name in self._names]
                outputs = pytree.tree_leaves(
                    interpret(self._module.graph, given, attributes=attributes)
                )

                def value_of(meaning: Any) -> Any:
                    return _output(meaning, wiring, arguments, outputs)

                if backward:
                    found = _gradients(backward, value_of, leaves)
                    return dict(zip(wanted.values(), found, strict=True))
            changed = {given: arguments[given] for given in wiring.outline.mutated.values()}
            return changed | {
                wiring.outline.title(x.name): value_of(x.meaning) for x in wiring.outputs
            }

    def _arguments(self, given: GraphInputs) -> dict[str, Any]:
        wiring, inputs = given.wiring, given.inputs
        if not wiring.outline.repeatable:
            raise NoReference(NOT_TWICE)
        # An input that we cannot hand over would be the program's own tensor, and might be changed.
        if inputs.keys() != {*self._names, *_attributes(wiring).values()}:
            raise NoReference(_UNMATCHED)
        if not all(map(is_readable, inputs.values())):
            raise NoReference("has an input whose memory is released")
        return {
            name: _alias(value, name in wiring.need_gradients) for name, value in inputs.items()
        }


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
    found: Sequence[Any] = torch.autograd.grad(
        [roots[name] for name in used],
        list(leaves.values()),
        [backward.inputs[name] for name in used],
        materialize_grads=True,
    )
    return found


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
def _as_reference(draws: Draws) -> Iterator[None]:
    try:
        with effects_as_errors(), gradients.apart_from_checkpoints(), Apart(draws.start):
            yield
    except NoReference:
        raise
    except Exception as error:
        raise NoReference(f"fails in eager PyTorch ({first_line(error)})") from error
