"""What follows the eager operations of a program."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import torch

from tensortap._models.pytorch.origins import CallSite
from tensortap._watch.eager.operators import Dispatched

Named: TypeAlias = Mapping[str, torch.Tensor]


class CallbackFailed(Exception):
    """The program's own callback has raised. That error is the cause, and must reach it."""


class Follower:
    """This base class ignores everything. Tensors are lent, and nothing here is dispatched to us.

    A *stretch* ends with an optimizer's step, or after many calls without a backward pass.
    """

    wants_outputs = False  # of the outermost module that is being called

    def before(self, call: Dispatched, is_optimizers: bool) -> object:
        """An operator is about to run, perhaps in one of PyTorch's optimizers."""
        return None

    def after(self, call: Dispatched, noted: object) -> None:
        """It has run. `noted` is what `before` returned."""

    def viewed(self, call: Dispatched) -> None:
        """An operator has made a view, or fresh memory."""

    def learned(self, state: Named, place: CallSite) -> None:
        """More parameters and buffers have a name."""

    def returned(self, outputs: Named, place: CallSite) -> None:
        """The outermost module has returned."""

    def differentiated(self, loss: torch.Tensor, place: CallSite) -> None:
        """A backward pass starts."""

    def accumulated(self, leaves: Sequence[torch.Tensor], place: CallSite) -> None:
        """A backward pass has ended, and has added to the gradients of these."""

    def stepping(self, optimizer: torch.optim.Optimizer, place: CallSite) -> None:
        """An optimizer is about to use the gradients. After each run of a closure it is again."""

    def stepped(self, optimizer: torch.optim.Optimizer, place: CallSite) -> None:
        """It is done."""

    def ended(self, has_step: bool) -> None:
        """A stretch is over."""

    def closing(self) -> None:
        """The watch is about to end."""


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [x for group in optimizer.param_groups for x in group["params"]]
