"""What the judge needs to know about a PyTorch operation."""

from __future__ import annotations

from typing import Literal

import torch
from torch.fx import Node

from tensortap._core.graph import Nature
from tensortap._models.pytorch.code import kind_of
from tensortap._models.pytorch.origins import phase_of

# Words in an operator's name, so that backward and private variants are covered too.
_SUMMING_WORDS: dict[Literal["reduction", "product", "axis"], set[str]] = {
    "product": {
        *("mm", "bmm", "addmm", "baddbmm", "addbmm", "mv", "addmv", "dot", "matmul", "linear"),
        *("einsum", "convolution", "conv1d", "conv2d", "conv3d"),
    },
    "axis": {"softmax", "cumsum", "cumprod", "logcumsumexp", "norm", "attention", "fft", "linalg"},
    "reduction": {
        *("sum", "nansum", "mean", "prod", "var", "std", "logsumexp", "avg", "loss", "embedding"),
        *("put", "scatter"),
    },
}
_NOT_TO_REPEAT = {"with_effects", "print", "set_", "resize_"}
_RANDOM_PRIMITIVES = ("inductor_seed", "inductor_rand_eager", "philox")
# The results in which an operator notes its draws for the backward pass, by their schema's names.
_GENERATOR_STATE = {"philox_seed", "philox_offset", "rng_state", "unused"}
_SATURATING = {"gelu", "log_sigmoid", "mish", "sigmoid", "silu", "softplus"}


def sums(kind: str) -> Literal["reduction", "product", "axis"] | None:
    words = set(kind.lower().split("_"))
    return next((how for how, known in _SUMMING_WORDS.items() if words & known), None)


def nature(node: Node) -> Nature | None:
    kind = kind_of(node)
    if not is_repeatable(node.target) or _has_effects_inside(node):
        return "opaque"
    has_generator = node.kwargs.get("generator") is not None
    if kind.startswith(_RANDOM_PRIMITIVES) or has_generator or draws_as_eager(node):
        return "random"
    if kind.startswith(("quantize", "fake_quantize")):
        return "quantizes"
    if kind in _SATURATING:
        return "saturates"
    # A gradient formula finds the element that a maximum chose by comparing the two exactly.
    return "pinned" if phase_of(node) == "backward" and kind in ("eq", "ne") else None


def draws_as_eager(node: Node) -> bool:
    """Whether it is a draw of Inductor's that reads the generator's state in place of a seed."""
    return "align_dtype" in node.kwargs


def may_draw(target: object) -> bool:
    """Whether only running it tells if it uses random numbers."""
    if not isinstance(target, torch._ops.OpOverload) or target.namespace not in ("aten", "prims"):
        return True
    return is_seeded(target)


def declares_its_writes(target: object) -> bool:
    """A norm updates its running statistics without a word in its schema."""
    if not isinstance(target, torch._ops.OpOverload):
        return False
    names = {argument.name for argument in target._schema.arguments}
    return not ("running_mean" in names and names & {"training", "use_input_stats"})


def is_allocating(kind: str) -> bool:
    return kind.startswith(("empty", "new_empty"))


def unwritten(node: Node) -> tuple[int, ...]:
    """As in `Operation`. A replay that draws has no results at all."""
    return (0,) if is_allocating(kind_of(node)) else generator_state(node.target)


def generator_state(target: object) -> tuple[int, ...]:
    """The positions of the results that an operator writes only if it draws."""
    results = target._schema.returns if isinstance(target, torch._ops.OpOverload) else ()
    return tuple(at for at, result in enumerate(results) if result.name in _GENERATOR_STATE)


def is_seeded(target: object) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(target, "tags", ())


def is_repeatable(target: object) -> bool:
    name = str(getattr(target, "__name__", target)).partition(".")[0]
    return name not in _NOT_TO_REPEAT and not has_effects(target)


def is_collective(target: object) -> bool:
    namespace = getattr(target, "namespace", "")
    return "c10d" in namespace or namespace in ("_dtensor", "symm_mem", "fsdp")


def subgraphs(node: Node) -> list[torch.fx.Graph]:
    """The graphs that a node calls, like the branches of a `cond`."""
    owner = node.graph.owning_module
    given = (x for x in node.all_input_nodes if x.op == "get_attr" and owner is not None)
    graphs = (getattr(getattr(owner, x.target, None), "graph", None) for x in given)
    return [graph for graph in graphs if isinstance(graph, torch.fx.Graph)]


def _has_effects_inside(node: Node) -> bool:
    return any(nature(x) == "opaque" for graph in subgraphs(node) for x in graph.nodes)


def has_effects(target: object) -> bool:
    if not isinstance(target, torch._ops.OpOverload):
        return False
    from torch._higher_order_ops import effects

    # Running a collective again would pair it with another rank's next one.
    return is_collective(target) or (
        target.namespace != "aten" and bool(effects.has_effects(target))
    )
