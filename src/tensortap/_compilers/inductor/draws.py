"""Inductor's own random numbers: drawing them again from their seeds, and recording a run's."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch._inductor import compile_fx, config, decomposition, inductor_prims
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _python_dispatch as dispatch

from tensortap._core.graph import Graph, Kernel
from tensortap._core.observer import Observer, Tap
from tensortap._core.records import Value
from tensortap._models.pytorch import generators, traits
from tensortap._models.pytorch.code import kind_of
from tensortap._models.pytorch.draws import Draw, Draws, GraphDraws, RandomCall, Repeatable
from tensortap._models.pytorch.evaluation import REFERENCE, example_of
from tensortap._models.pytorch.generators import RandomState
from tensortap._models.pytorch.origins import own_lines_of, phase_of
from tensortap._models.pytorch.translation import Translation

_TYPICAL_LENGTH = 1 << 16  # what the kernel that only draws is tuned for


class Law(NamedTuple):
    """How a node draws."""

    name: str  # "rand", "randn" or "randint"
    bounds: tuple[int, ...] = ()
    # For a dropout in a half type: that type, its rate, and whether kernels keep their casts.
    threshold: tuple[torch.dtype, float, bool] | None = None


def give_references(graph: torch.fx.Graph, draw: Callable[[Law, Any, Sequence[int]], Any]) -> None:
    """Make a graph's draws runnable as `draw(law, seed, shape)`. In eager they ignore the seed."""

    def real(law: Law, shape: Sequence[int], seed: Any, _: str) -> Any:
        return draw(law, seed, shape)

    def whole(low: int, high: int, shape: Sequence[int], seed: Any) -> Any:
        return draw(Law("randint", (low, high)), seed, shape)

    for node in filter(_is_seeded_by_inductor, graph.nodes):
        law = _law(node)
        node.meta[REFERENCE] = whole if law.bounds else functools.partial(real, law)


def as_inductor_draws(law: Law, seed: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """The numbers of a seed. Each depends only on the seed and on its position."""
    with dispatch._disable_current_modes(), torch._C.DisableTorchFunction():
        length = torch.empty(torch.Size(shape).numel(), 0, device=seed.device)
        numbers, *kept = _generator(law, seed.device)(length, seed.clone())
        if law.threshold:
            # Eager and a kernel round differently, so each number moves clear of the rate.
            dtype, rate, _ = law.threshold
            gap = 2 * torch.finfo(dtype).eps * rate
            numbers = numbers.clamp(min=rate + gap).where(kept[0], numbers.clamp(max=rate - gap))
        return numbers.view(list(shape))


def as_eager_draws(law: Law, seed: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Numbers for `Sharing` to replace. By the generator's state it knows a seed that recurs."""
    generators.seed(int(seed))
    dtype = torch.int64 if law.bounds else torch.float32
    return getattr(torch, law.name)(*law.bounds, shape, device=seed.device, dtype=dtype)


@functools.cache
def _generator(law: Law, device: torch.device) -> Callable[..., Any]:
    """A kernel that only draws, for any length. Each device has its own way to draw."""

    def draw(length: torch.Tensor, seed: torch.Tensor) -> tuple[torch.Tensor, ...]:
        if law.bounds:
            return (inductor_prims.randint(*law.bounds, [length.shape[0]], seed),)
        numbers = inductor_prims.random([length.shape[0]], seed, law.name)
        if law.threshold:
            return numbers, numbers.to(law.threshold[0]) > law.threshold[1]
        return (numbers,)

    seed = torch.zeros((), dtype=torch.int64, device=device)
    keeps_casts = bool(law.threshold and law.threshold[2])
    with (
        generators.compiling(),
        torch.no_grad(),
        config.patch(fallback_random=False, emulate_precision_casts=keeps_casts),
        config.patch({"fx_graph_cache": False, "triton.cudagraphs": False}),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        length = torch.empty(_TYPICAL_LENGTH, 0, device=device)
        module = make_fx(draw, tracing_mode="symbolic")(length, seed)
        examples = [example_of(node) for node in module.graph.find_nodes(op="placeholder")]
        with torch._guards.tracing(torch._guards.TracingContext(examples[0].fake_mode)):
            compiled: Callable[..., Any] = compile_fx.compile_fx(module, examples)
    return compiled


@dataclass(eq=False)
class _Seeded(Draw):
    """A draw inside one of Inductor's kernels."""

    law: Law
    is_dropout: bool
    axes: Sequence[int] | None  # the permutation from the order of drawing to the user's
    shape: Sequence[int | None]  # as it was drawn, with None for a symbolic length
    seed: torch.Tensor

    def serve(self, call: RandomCall) -> bool:
        if not self.is_dropout or call.kind == self.law.name:
            with _Supplying(self) as supplying:
                result = call.op(*call.args, **call.kwargs)
            if supplying.uses == 1:
                call.adopt(result)
            return bool(supplying.uses == 1)
        if (rate := call.dropout_rate) is not None:
            call.drop(self.numbers_like(call.outputs[0]) > rate)
        return rate is not None

    def numbers_like(self, tensor: torch.Tensor) -> torch.Tensor:
        """As for `rand_like`, which draws in the order of its input's memory."""
        orders = [np.argsort(self.axes).tolist()] if self.axes else []
        if not self.is_dropout:  # a pass drops a permutation that the model goes on to undo
            orders.append(tensor.dim_order())
        for order in (order for order in orders if len(order) == tensor.dim()):
            shape = [tensor.shape[axis] for axis in order]
            if all(
                drawn in (length, None) for drawn, length in zip(self.shape, shape, strict=False)
            ):
                numbers = as_inductor_draws(self.law, self.seed, shape)
                return numbers.permute(np.argsort(order).tolist())
        return as_inductor_draws(self.law, self.seed, tensor.shape)


class _Supplying(dispatch.TorchDispatchMode):  # type: ignore[misc]
    """Takes a random operator apart as Inductor does, and supplies the plain numbers in it."""

    def __init__(self, draw: _Seeded) -> None:
        super().__init__()
        self.uses = 0
        self._draw = draw

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kind, kwargs = op.__name__.partition(".")[0], kwargs or {}
        if kind.removesuffix("_like") == self._draw.law.name:
            self.uses += 1
            own, draw = op(*args, **kwargs), self._draw
            if kind.endswith("_like"):
                return own.copy_(draw.numbers_like(own))
            return own.copy_(as_inductor_draws(draw.law, draw.seed, own.shape))
        if traits.is_seeded(op) and (parts := decomposition.fast_random_decomps().get(op)):
            with self:
                result = parts(*args, **kwargs)
            if result is not NotImplemented:
                return result
        return op(*args, **kwargs)


class DrawingNodes:
    """The nodes of one graph that draw."""

    def __init__(self, graph: Graph, translation: Translation) -> None:
        self._is_backward = graph.phase == "backward"
        # What a backward graph recomputes is not a new draw, even if it draws anew.
        own = {
            op: node
            for op, node in translation.nodes.items()
            if not self._is_backward or phase_of(node) == "backward"
        }
        self.by_eager = {op: node for op, node in own.items() if _may_draw_in_eager(node)}
        # Seeds are numbered in the order of the program, which passes do not keep.
        seeded = sorted(filter(_is_seeded_by_inductor, own.values()), key=lambda x: _seed(x)[1])
        names = {node: op.outputs[0] for node, op in translation.operations.items() if op.outputs}
        names.update(translation.name_of_input)
        laws = {node: _law(node) for node in seeded}
        self._seeded = [
            (names[_seed(node)[0]], _seed(node)[1], _without_seed(node, law))
            for node, law in laws.items()
            if all(isinstance(bound, int) for bound in law.bounds)
        ]
        self.seeds = {name for name, _, _ in self._seeded}

    def __bool__(self) -> bool:
        return bool(self.by_eager or self.seeds)

    @contextlib.contextmanager
    def recorded(self, record: Draws) -> Iterator[Observer]:
        """An observer for one run of the graph, whose draws are then added to `record`."""
        before, recorder = RandomState(), _Recorder(self)
        yield recorder
        seeds = recorder.seeds
        seeded = (make(seeds[x].flatten()[at]) for x, at, make in self._seeded if x in seeds)
        draws = [*recorder.draws, *seeded]
        record.add(GraphDraws(draws, before, RandomState(), self._is_backward))


class _Recorder(Observer, Tap):
    def __init__(self, sites: DrawingNodes) -> None:
        self.seeds: dict[str, torch.Tensor] = {}
        self.draws: list[Draw] = []
        self._sites = sites
        self._state = RandomState()

    def enter(self, graph: Graph, inputs: Mapping[str, Value]) -> Tap:
        self._keep_seeds(inputs)
        return self

    def _keep_seeds(self, values: Mapping[str, Value]) -> None:
        self.seeds.update((name, values[name].clone()) for name in self._sites.seeds & {*values})

    def step(self, kernel: Kernel, values: Mapping[str, Value], seconds: float | None) -> None:
        self._keep_seeds(values)
        if not (self._sites.by_eager and self._state.has_moved()):
            return
        before, self._state = self._state, RandomState()
        for op in [op for op in kernel.operations if op in self._sites.by_eager][-1:]:
            value = next((values[name].clone() for name in op.outputs if name in values), None)
            node = self._sites.by_eager[op]
            self.draws.append(
                Repeatable(own_lines_of(node), _size(node), before, self._state, value)
            )


def _is_seeded_by_inductor(node: Node) -> bool:
    if node.op != "call_function" or kind_of(node) not in ("inductor_random", "inductor_randint"):
        return False
    return not traits.draws_as_eager(node)


def _may_draw_in_eager(node: Node) -> bool:
    is_operator = isinstance(node.target, torch._ops.OpOverload)
    return is_operator and traits.may_draw(node.target) and not kind_of(node).startswith("inductor")


def _law(node: Node) -> Law:
    if kind_of(node) == "inductor_randint":
        return Law("randint", tuple(node.args[:2]))
    last = [node, *_parts(node)][-1]
    dtype, test = example_of(last).dtype, next(iter(last.users))
    is_rounded = dtype.itemsize < 4 and kind_of(test) == "gt" and isinstance(test.args[1], float)
    threshold = (dtype, test.args[1], bool(config.emulate_precision_casts)) if is_rounded else None
    return Law(node.args[2], threshold=threshold)


def _without_seed(node: Node, law: Law) -> Callable[[torch.Tensor], Draw]:
    axes = next((x.args[1] for x in _parts(node) if kind_of(x) == "permute"), None)
    is_dropout = _origin(node).startswith("aten.native_dropout")
    shape = [length if isinstance(length, int) else None for length in example_of(node).shape]
    return functools.partial(_Seeded, own_lines_of(node), _size(node), law, is_dropout, axes, shape)


def _seed(node: Node) -> tuple[Node, int]:
    """The node with a draw's seed, and the seed's position in it."""
    seed = node.args[1 if kind_of(node) == "inductor_random" else 3]
    return tuple(seed.args) if seed.op == "call_function" else (seed, 0)


def _origin(node: Node) -> str:
    """The operator that a node is a part of."""
    return str(node.meta.get("original_aten"))


def _parts(node: Node) -> Iterator[Node]:
    """The casts and permutations that a draw goes through within its own operator."""
    origin = _origin(node)
    while len(node.users) == 1:
        (node,) = node.users
        is_part = node.op == "call_function" and _origin(node) == origin
        if not (is_part and kind_of(node) in ("convert_element_type", "permute", "clone")):
            return
        yield node


def _size(node: Node) -> int | None:
    example = example_of(node)
    size = example.numel() if isinstance(example, torch.Tensor) else None
    return size if isinstance(size, int) else None
