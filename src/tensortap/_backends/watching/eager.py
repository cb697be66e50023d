"""The results of a compiled graph, computed by the captured graph in eager PyTorch."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils import _pytree as pytree

from tensortap._backends.dynamo.captured import Captured
from tensortap._backends.pytorch.interpreter import interpret
from tensortap._backends.pytorch.precise import model_in_float64
from tensortap._backends.pytorch.state import RandomState
from tensortap._backends.watching.memory import exact_copy, is_readable
from tensortap._backends.watching.wiring import Wiring, kind_of
from tensortap._core.errors import first_line
from tensortap._core.records import Value
from tensortap._watch.execution import NoReference

Inputs = Mapping[str, Any]
_UNMATCHED = "the compiled graph takes its tensors apart, as it does with a DTensor"
_AUTOCAST_DEVICES = ("cpu", "cuda", "xpu", "mps")


class Eager:
    """Make this inside a Dynamo back end, where autocast is as the graph will find it."""

    def __init__(self, captured: Captured) -> None:
        self._module = captured.module
        self._names = [captured.name(node) for node in captured.inputs]
        enabled = filter(torch.is_autocast_enabled, _AUTOCAST_DEVICES)
        self._autocast = {device: torch.get_autocast_dtype(device) for device in enabled}

    def forward(self, wiring: Wiring, inputs: Inputs, precise: bool) -> dict[str, Value]:
        arguments = self._arguments(wiring, inputs)
        with _as_reference(precise), torch.no_grad():
            outputs = self._run(wiring, arguments, precise)
        results = {name: arguments[given] for name, given in wiring.outline.mutated.items()}
        for output in wiring.outputs:
            if kind_of(output.meaning) == "PlainAOTOutput":
                results[output.name] = outputs[output.meaning.idx]
            elif kind_of(output.meaning) == "InputMutationAOTOutput":
                results[output.name] = arguments[_name(wiring, output.meaning.mutated_input)]
            elif kind_of(output.meaning) != "IntermediateBaseAOTOutput":  # its views are outputs
                raise NoReference(_UNMATCHED)
        return {name: x.detach() for name, x in results.items() if isinstance(x, torch.Tensor)}

    def backward(
        self, forward: tuple[Wiring, Inputs], wiring: Wiring, inputs: Inputs, precise: bool
    ) -> dict[str, Value]:
        arguments = self._arguments(*forward)
        wanted = {
            _name(forward[0], getattr(output.meaning, "grad_of", None)): output.name
            for output in wiring.outputs
        }
        tangents = {
            _output_index(meaning): inputs[name]
            for name, meaning in wiring.meanings.items()
            if wiring.outline.inputs[name].role == "gradient"
        }
        with _as_reference(precise), torch.enable_grad():
            leaves = {name: arguments[name].detach().requires_grad_() for name in wanted}
            written = forward[0].changed  # which a leaf must not be
            given = {name: x.clone() if name in written else x for name, x in leaves.items()}
            outputs = self._run(forward[0], arguments | given, precise)
            used = [index for index in tangents if outputs[index].requires_grad]
            gradients = torch.autograd.grad(
                [outputs[index] for index in used],
                list(leaves.values()),
                [tangents[index] for index in used],
                materialize_grads=True,
            )
        return dict(zip(wanted.values(), gradients, strict=True))

    def _arguments(self, wiring: Wiring, inputs: Inputs) -> dict[str, Any]:
        if not wiring.outline.repeatable:
            raise NoReference("a collective or another effect must not be run twice")
        # An input that we cannot hand over would be the program's own tensor, and might be changed.
        if inputs.keys() != {*self._names, *_attributes(wiring).values()}:
            raise NoReference(_UNMATCHED)
        if not all(map(is_readable, inputs.values())):
            raise NoReference("the memory of an input has been released")
        return {x: (exact_copy if x in wiring.changed else _alias)(inputs[x]) for x in inputs}

    def _run(self, wiring: Wiring, arguments: Inputs, precise: bool) -> list[Any]:
        given = [arguments[name] for name in self._names]
        attributes = {target: arguments[name] for target, name in _attributes(wiring).items()}
        with contextlib.ExitStack() as stack:
            for device, dtype in self._autocast.items():
                stack.enter_context(torch.autocast(device, dtype, not precise, cache_enabled=False))
            outputs = interpret(self._module.graph, given, attributes=attributes)
        return list(pytree.tree_leaves(outputs))


def _alias(value: Any) -> Any:
    """A graph may change the shape of an input in place, or put a hook on it."""
    if not isinstance(value, torch.Tensor) or value.is_inference():
        return value
    return value.detach().requires_grad_(value.requires_grad)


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


def _output_index(tangent: Any) -> int:
    output = getattr(tangent, "output", None)
    if output is None or kind_of(output) != "PlainAOTOutput":
        raise NoReference("a gradient arrives for a view or for an input that was changed in place")
    return int(output.idx)


@contextlib.contextmanager
def _as_reference(precise: bool) -> Iterator[None]:
    state = RandomState()
    # The hooks of a checkpoint around the call must not count the tensors that we save.
    as_they_are = torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach(), lambda x: x)
    try:
        with as_they_are, model_in_float64() if precise else contextlib.nullcontext():
            yield
    except Exception as error:
        raise NoReference(f"the graph fails in eager PyTorch ({first_line(error)})") from error
    finally:
        has_drawn = state.has_moved()
        if has_drawn:
            state.restore()
    if has_drawn:
        raise NoReference(NoReference.RANDOM)
