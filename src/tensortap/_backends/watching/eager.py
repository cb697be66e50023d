"""The results of a compiled graph, computed by the captured graph in eager PyTorch."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils import _pytree as pytree

from tensortap._backends.dynamo.captured import Captured
from tensortap._backends.pytorch.precise import InFloat64
from tensortap._backends.pytorch.state import RandomState
from tensortap._backends.watching.memory import exact_copy, is_readable
from tensortap._backends.watching.wiring import Output, Wiring, kind_of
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
            outputs = self._run(arguments, precise)
        results = {name: arguments[given] for name, given in wiring.outline.mutated.items()}
        for output in wiring.outputs:
            if kind_of(output.meaning) == "PlainAOTOutput":
                results[output.name] = outputs[output.meaning.idx]
            elif kind_of(output.meaning) == "InputMutationAOTOutput":
                results[output.name] = arguments[self._name(output.meaning.mutated_input)]
            elif kind_of(output.meaning) != "IntermediateBaseAOTOutput":  # its views are outputs
                raise NoReference(_UNMATCHED)
        return {name: x.detach() for name, x in results.items() if isinstance(x, torch.Tensor)}

    def backward(
        self, forward: tuple[Wiring, Inputs], wiring: Wiring, inputs: Inputs, precise: bool
    ) -> dict[str, Value]:
        arguments = self._arguments(*forward)
        wanted = {self._gradient_of(output): output.name for output in wiring.outputs}
        tangents = {
            _output_index(meaning): inputs[name]
            for name, meaning in wiring.meanings.items()
            if wiring.outline.inputs[name].role == "gradient"
        }
        with _as_reference(precise), torch.enable_grad():
            leaves = {name: arguments[name].detach().requires_grad_() for name in wanted}
            written = forward[0].outline.graph.overwritten  # which a leaf must not be
            given = {name: x.clone() if name in written else x for name, x in leaves.items()}
            outputs = self._run(arguments | given, precise)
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
        if any(name not in inputs for name in self._names):
            raise NoReference(_UNMATCHED)
        if not all(map(is_readable, inputs.values())):
            raise NoReference("the memory of an input has been released")
        written = wiring.outline.graph.overwritten
        return {x: exact_copy(inputs[x]) if x in written else inputs[x] for x in self._names}

    def _run(self, arguments: Inputs, precise: bool) -> list[Any]:
        with contextlib.ExitStack() as stack:
            for device, dtype in self._autocast.items():
                stack.enter_context(torch.autocast(device, dtype, not precise, cache_enabled=False))
            return list(pytree.tree_leaves(self._module(*arguments.values())))

    def _name(self, meaning: Any) -> str:
        if kind_of(meaning) != "PlainAOTInput":
            raise NoReference(_UNMATCHED)
        return self._names[int(meaning.idx)]

    def _gradient_of(self, output: Output) -> str:
        return self._name(getattr(output.meaning, "grad_of", None))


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
        with as_they_are, InFloat64() if precise else contextlib.nullcontext():
            yield
    except Exception as error:
        raise NoReference(f"the graph fails in eager PyTorch ({first_line(error)})") from error
    finally:
        has_drawn = state.has_moved()
        if has_drawn:
            state.restore()
    if has_drawn:
        raise NoReference(NoReference.RANDOM)
