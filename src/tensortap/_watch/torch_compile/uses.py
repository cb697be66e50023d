"""What a program does around a call that makes its derivative wrong, as a function `use`.

The text of that function is both what is probed and what a reproducer has.
"""

from __future__ import annotations

import dataclasses
import textwrap
from abc import abstractmethod
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import torch

from tensortap._compilers.dynamo.compiled import run_once
from tensortap._compilers.dynamo.fragments import graphs
from tensortap._compilers.dynamo.history import History
from tensortap._core import arrays
from tensortap._core.experiments import Fragments, UntriedWorkaround
from tensortap._core.findings import Audit, Finding
from tensortap._core.results import Reference, Results
from tensortap._models.pytorch.model import TorchModel
from tensortap._watch.torch_compile.kept import GraphSubject

_OVERWRITING = '''\
def use(function, *inputs):
    """The gradients, with an input overwritten after the forward pass. To refuse is right too."""

    def gradients(overwrites):
        torch.manual_seed(0)
        output = function(*inputs)
        if overwrites:
            inputs[{}].detach().zero_()
        roots = [x for x in output if torch.is_tensor(x) and x.requires_grad]
        leaves = [x for x in inputs if torch.is_tensor(x) and x.requires_grad]
        loss = sum(x.real.sin().sum() for x in roots)
        return torch.autograd.grad(loss, leaves, materialize_grads=True) if roots else ()

    undisturbed = gradients(False)
    try:
        return gradients(True)
    except RuntimeError:
        return undisturbed'''
_AT_OUTPUTS = '''\
def use(function, *inputs):
    """The gradients at the function's own outputs."""
    output = function(*inputs)
    roots = [x for x in output if torch.is_tensor(x) and x.requires_grad]
    return torch.autograd.grad(sum(x.real.sin().sum() for x in roots), {}) if roots else ()'''
_SAVING_COPIES = """\
# Around the compiled call. Its backward pass then reads copies, which take memory:
with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda copy: copy):"""


class _UsedGraph(GraphSubject):
    """A kept graph whose every run is made by `use`. What is wrong with it is known already."""

    def __init__(self, finding: Finding, model: TorchModel, keywords: dict[str, Any]) -> None:
        super().__init__(model, keywords)
        self._finding = finding
        model.use = self.text_for(model.call.args)

    @abstractmethod
    def text_for(self, inputs: Sequence[Any]) -> str | None:
        """None if these inputs cannot show the fault."""

    def earlier_stages(self, reference: Reference, wrong: Collection[str]) -> Iterator[Audit]:
        yield Audit(findings=[self._finding])

    def fragments(self, finding: Finding) -> Iterable[Fragments]:
        runner = dataclasses.replace(self.runner_for(finding), use_for=self.text_for)
        return (x.with_all_outputs() for x in graphs.of_finding(self.history, finding, runner))


class AskedAtOutputs(_UsedGraph):
    """The program asks for the gradient at an output from which another is computed."""

    def __init__(self, position: int | None, *arguments: Any) -> None:
        super().__init__(*arguments)
        if position is not None:  # a workaround need not mend the others
            self.model.use = _AT_OUTPUTS.format(f"output[{position}]")

    def text_for(self, inputs: Sequence[Any]) -> str:
        return _AT_OUTPUTS.format("roots")

    def workarounds(self, finding: Finding) -> Iterable[UntriedWorkaround]:
        # The line that asks is outside the graph, and stays the first.
        edits = self.leaving_to_eager(dataclasses.replace(finding, lines=()))
        return (dataclasses.replace(x, replaces=lambda lines: False) for x in edits)


class Overwritten(_UsedGraph):
    """The program overwrites an input before the backward pass. `value` is a copy of that."""

    def __init__(self, value: torch.Tensor, *arguments: Any) -> None:
        self._value = value
        super().__init__(*arguments)

    def text_for(self, inputs: Sequence[Any]) -> str | None:
        """A fragment has other names and positions, so the input is known by its numbers."""
        tensors = ((at, x) for at, x in enumerate(inputs) if torch.is_tensor(x))
        found = (at for at, x in tensors if arrays.same_bits(x, self._value))
        return next(map(_OVERWRITING.format, found), None)

    def workarounds(self, finding: Finding) -> Iterable[UntriedWorkaround]:
        yield UntriedWorkaround("function", _SAVING_COPIES, self._saving_copies)

    def _saving_copies(self) -> Results:
        model, call = self.twin(self.model.function), "output = function(*inputs)"
        inside = textwrap.indent(f"{_SAVING_COPIES}\n    {call}", " " * 8).lstrip()
        model.use = str(model.use).replace(call, inside)
        return run_once(History(model), self.keywords, self.recording_backend)
