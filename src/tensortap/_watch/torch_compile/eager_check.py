"""Holding a call to its eager form: its results, and the derivatives that the program takes."""

from __future__ import annotations

import contextlib
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from typing import TYPE_CHECKING, Any

import torch

from tensortap._compilers.dynamo import redirect
from tensortap._core.records import Phase
from tensortap._core.results import Fact, NoReference, Reference, Results
from tensortap._effects import process
from tensortap._models.pytorch import gradients
from tensortap._models.pytorch.eager_call import (
    Derivative,
    EagerCall,
    gradients_as_results,
)
from tensortap._watch.judging import Judging
from tensortap._watch.torch_compile import backward
from tensortap._watch.torch_compile.boundary import Boundary, Gradients

if TYPE_CHECKING:
    from tensortap._watch.torch_compile.compiled_call import CompiledCall

_MANY_ELEMENTS = 1 << 24


class EagerCheck(ABC):
    """The check of one call, of a captured graph or of the program's Python. It raises nothing."""

    def __init__(self, call: CompiledCall, judging: Judging) -> None:
        self.call, self.judging = call, judging
        self.eager: EagerCall | None = None  # until there is no reference, or no more use for it
        self.phase: Phase = "forward"
        self.has_returned = False
        self.reason: str | None = None  # why it has no reference, until it has returned
        self._first = torch.autograd._get_sequence_nr()
        self._is_differentiated_twice = False

    @abstractmethod
    def judge(self, actual: Results, reference: Reference) -> bool:
        """Returns whether the backward pass is to be judged too."""

    @abstractmethod
    def leave_out(self, reason: str) -> None:
        """There is no reference for `phase`. The reason completes "..., since it"."""

    def hooks_hold(self) -> Any:
        """What the hooks of the call's autograd nodes talk to."""
        return self

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        with self.judging.guarded(), redirect.suspended():
            try:
                yield
            except NoReference as reason:
                self.leave_out(str(reason))
                self.release()
            except BaseException:
                self.release()
                raise

    def release(self) -> None:
        if self.eager:
            self.eager.release()
        self.eager = None

    def returned(self, returned: Any) -> None:
        self.has_returned = True
        with self.working():
            if self.reason:
                raise NoReference(self.reason)
            if (eager := self.eager) is None:
                return
            actual, outputs, reference = eager.compared(returned)
            assert eager.run is not None
            roots = {name: outputs[name] for name in eager.run.roots if name in outputs}
            if not (self.judge(actual, reference) and roots):
                self.release()
                return
            self.phase, eager.run.results = "backward", eager.run.results.emptied()
            if torch._dynamo.config.compiled_autograd or _is_compiling_autograd():
                raise NoReference("is differentiated by compiled autograd")
            boundary = Boundary(eager.originals.all, roots, self._first, self.hooks_hold())
            weakref.finalize(boundary, _release, weakref.ref(self)).atexit = False
            self.call.awaits_backward |= boundary.is_hooked
            if gradients.is_inside_checkpoint():  # which is there to save that memory
                eager.run = None

    def entering(self) -> Callable[[Callable[[], None]], object] | None:
        if self.eager is None or not self.call.scope.watch.is_open:
            return None
        return backward.current_pass().joined_by(self.call)

    def crossed(self, derivative: Derivative, found: Gradients) -> None:
        with self.working():
            if self.eager is None:
                return
            if self._is_differentiated_twice:
                raise NoReference("is differentiated twice")
            actual = gradients_as_results(found)
            if sum(x.data.numel() for x in found) > _MANY_ELEMENTS:
                process.return_free_memory()
            reference = self.eager.reference_for(derivative)
            # A history that eager has no need of is harmless.
            surplus = {name for name, x in actual.items() if isinstance(x, Fact)}
            self._is_differentiated_twice = bool(surplus)
            surplus -= reference.results.keys()
            self.judge({name: x for name, x in actual.items() if name not in surplus}, reference)
            if derivative.keeps_graph and self.eager:
                self.eager.derivative = None
            else:
                self.release()

    def failed(self, derivative: Derivative, error: BaseException) -> None:
        self.release()

    def asked_for(self, output: str, through: Collection[str]) -> None:  # noqa: B027
        pass


def _release(check: weakref.ref[EagerCheck]) -> None:
    if found := check():
        found.release()


def _is_compiling_autograd() -> bool:
    return bool(torch._dynamo.compiled_autograd.compiled_autograd_enabled)
