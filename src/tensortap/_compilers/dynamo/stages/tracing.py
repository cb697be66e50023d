"""Following eager PyTorch operator by operator, forward and backward, with source lines."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from tensortap._core import lines
from tensortap._effects.tracing import paused
from tensortap._models.pytorch import origins, traits
from tensortap._models.pytorch.origins import CallSite, ModulePaths
from tensortap._models.pytorch.precise import written_arguments


@dataclass(frozen=True)
class Executed:
    """An operator that has just run. `arguments` are as they were before it wrote to any."""

    op: Any
    arguments: tuple[Any, dict[str, Any]]
    operands: list[torch.Tensor]
    results: list[torch.Tensor]
    is_write: bool
    place: CallSite

    @property
    def kind(self) -> str:
        return str(self.op.__name__).partition(".")[0]

    def run_again(self, operands: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        given = iter(operands)
        args, kwargs = pytree.tree_map_only(
            torch.Tensor, lambda _: next(given).clone(), self.arguments
        )
        return _results(self.op, args, kwargs, self.op(*args, **kwargs))


class _Tracer(TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    def __init__(self, visit: Callable[[Executed], None], paths: ModulePaths) -> None:
        super().__init__()
        self._visit = visit
        self._paths = paths
        self._forward: dict[int, CallSite] = {}  # by the sequence number of its autograd node
        self.hook_place: CallSite | None = None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        place = self._place()
        is_operator = isinstance(op, torch._ops.OpOverload)
        written = written_arguments(op, args, kwargs) if is_operator else []
        before = pytree.tree_map_only(
            torch.Tensor, lambda x: x.clone() if any(x is w for w in written) else x, (args, kwargs)
        )
        result = op(*args, **kwargs)
        if not (is_operator and (op.is_view or torch.Tag.inplace_view in op.tags)):
            operands = _tensors((args, kwargs))
            results = _results(op, args, kwargs, result)
            with paused():
                self._visit(Executed(op, before, operands, results, bool(written), place))
        return result

    def _place(self) -> CallSite:
        node = origins.autograd_node()
        here = self.here()
        if node is None:
            self._forward.setdefault(torch.autograd._get_sequence_nr() - 1, here)
            return here
        origin = self.hook_place or self._forward.get(node._sequence_nr(), CallSite())
        own = (line for line in here.lines if not lines.is_plumbing(line.file))
        return CallSite((*origin.lines, *own), origin.module, "backward")

    def here(self) -> CallSite:
        return origins.here(self._paths)


class _Hooks(TorchFunctionMode):  # type: ignore[misc]
    """The mode that puts what a gradient hook computes down to the line that registered it.

    Dynamo traces a hook where it is registered, so that is its place in every stage's graph.
    """

    def __init__(self, tracer: _Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.Tensor.register_hook or len(args) != 2:
            return func(*args, **(kwargs or {}))
        tracer, (tensor, hook) = self._tracer, args
        place = tracer.here()

        def placed(gradient: Any) -> Any:
            tracer.hook_place = place
            try:
                return hook(gradient)
            finally:
                tracer.hook_place = None

        return func(tensor, placed)


@contextlib.contextmanager
def traced(visit: Callable[[Executed], None], paths: ModulePaths) -> Iterator[None]:
    """Call `visit` after each operator that computes something. It may change the results."""
    tracer = _Tracer(visit, paths)
    with _Hooks(tracer), tracer:
        yield


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _results(op: Any, args: Any, kwargs: Any, result: Any) -> list[torch.Tensor]:
    is_operator = isinstance(op, torch._ops.OpOverload)
    written = written_arguments(op, args, kwargs) if is_operator else []
    if state := traits.generator_state(op):
        result = [x for position, x in enumerate(result) if position not in state]
    return list({id(tensor): tensor for tensor in [*written, *_tensors(result)]}.values())
