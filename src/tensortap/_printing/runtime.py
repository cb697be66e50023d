"""The operators that carry out a print while the compiled graph runs.

Each run of a graph has a handle: a scalar tensor, passed as an input, that stands for the graph's
output sites and for the Python objects that they need. The graph holds only the position of a
site, so code from a compiler's cache always meets the text of the program that is running now.
"""

import collections
import dataclasses
import itertools
import weakref
from typing import Any

import torch

from tensortap._printing.recipe import Recipe, Unknown, evaluate
from tensortap._torch import compat


@dataclasses.dataclass(frozen=True)
class OutputCall:
    """One output call of the traced program."""

    action: Recipe
    conditions: tuple[tuple[Recipe, bool], ...]
    tensors: tuple[Unknown, ...]
    objects: dict[Unknown, int]
    grad_enabled: bool

    def perform(self, tensors: list[Any], lent: list[Any]) -> None:
        known: dict[Recipe, Any] = dict(zip(self.tensors, tensors, strict=True))
        known.update((part, lent[position]) for part, position in self.objects.items())
        with torch.set_grad_enabled(self.grad_enabled):
            if all(bool(evaluate(test, known)) == wanted for test, wanted in self.conditions):
                evaluate(self.action, known)


@dataclasses.dataclass(frozen=True)
class Flush:
    """Performs what the sites at these positions have queued inside a `cond` or a loop."""

    positions: range


@dataclasses.dataclass
class _Run:
    lent: list[Any] = dataclasses.field(default_factory=list)
    queued: dict[int, list[list[Any]]] = dataclasses.field(
        default_factory=lambda: collections.defaultdict(list)
    )

    @property
    def sites(self) -> Any:
        return self.lent[0]


_runs: dict[int, _Run] = {}
_numbers = itertools.count()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def open_handle() -> Any:
    number = next(_numbers)
    with compat.outside_transforms():
        handle = torch.tensor(number, device="cpu")
    _runs[number] = _Run()
    # The storage lives as long as a backward pass may still need the handle.
    weakref.finalize(handle.untyped_storage(), _runs.pop, number)
    return handle


@torch.compiler.disable  # type: ignore[untyped-decorator]
def lend(handle: Any, value: Any) -> None:
    """Make a Python object available to this run. The first is the list of sites."""
    _runs[int(handle)].lent.append(value)


def _emit(handle: Any, position: int, tensors: list[Any]) -> None:
    run = _runs[int(handle)]
    site = run.sites[position]
    if isinstance(site, OutputCall):
        site.perform(tensors, run.lent)
        return
    # A site runs at most once per turn of a loop, so this is the program's order.
    queues = [[(each, item) for item in run.queued.pop(each, [])] for each in site.positions]
    for turn in itertools.zip_longest(*queues):
        for each, queued_tensors in filter(None, turn):
            run.sites[each].perform(queued_tensors, run.lent)


def _enqueue(handle: Any, position: int, tensors: list[Any]) -> None:
    _runs[int(handle)].queued[position].append([tensor.clone() for tensor in tensors])


_library = torch.library.Library("tensortap", "FRAGMENT")


def _define(name: str, kernel: Any) -> Any:
    schema = f"{name}(Tensor handle, int position, Tensor[] tensors) -> ()"
    _library.define(schema, tags=(torch.Tag.cudagraph_unsafe,))
    operator = getattr(torch.ops.tensortap, name).default

    def batched(info: Any, dims: Any, *args: Any) -> tuple[None, None]:
        operator(*args)  # once, with the whole batch, as in eager
        return None, None

    _library.impl(name, torch.compiler.disable(kernel), "CompositeExplicitAutograd")
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(operator, lambda *args: None, lib=_library)
    torch.library.register_vmap(operator, batched, lib=_library)
    torch.fx.node.has_side_effect(operator)
    return operator


emit = _define("emit", _emit)
compat.register_effect(emit, compat.ORDERED)
# The tokens that order effects do not enter control-flow operators.
enqueue = _define("enqueue", _enqueue)
