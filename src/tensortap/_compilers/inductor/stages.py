"""Inductor's pipeline, stopped after each of its stages."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor import compile_fx
from torch._inductor.virtualized import V
from torch.fx.passes.graph_transform_observer import GraphTransformObserver

from tensortap._compilers.dynamo.redirect import Backend
from tensortap._compilers.dynamo.stages.pool import runner
from tensortap._compilers.dynamo.stages.search import DYNAMO, StageBackend
from tensortap._compilers.inductor import draws, patterns
from tensortap._compilers.inductor.compiler import IN_PYTHON, PlainInductor, without_autograd_cache
from tensortap._torch import compat

# Settings that switch off more than `disabled_passes` can, narrowest first.
GROUPS_OF_PASSES = {
    "pattern_matcher": "pattern_matcher",
    "use_post_grad_passes": "post_grad_passes",
    "use_joint_graph_passes": "joint_graph_passes",
    "use_pre_grad_passes": "pre_grad_passes",
}


def _traced(settings: Mapping[str, Any]) -> Backend:
    trace = aot_autograd(
        fw_compiler=lambda module, examples: runner(module),
        partition_fn=min_cut_rematerialization_partition,
        keep_inference_input_mutations=True,
    )

    def backend(module: torch.fx.GraphModule, examples: Sequence[Any]) -> Any:
        with without_autograd_cache():
            return trace(module, examples)

    return backend


def _optimized(changes: Mapping[str, Any], settings: Mapping[str, Any]) -> Backend:
    inductor = PlainInductor({**settings, **changes, **IN_PYTHON})

    def run_passes(module: torch.fx.GraphModule, examples: Sequence[Any], **keywords: Any) -> Any:
        compile_fx.view_to_reshape(module)
        with torch.no_grad():
            fake_mode = compile_fx.fake_tensor_prop(module, examples)
        with V.set_fake_mode(fake_mode), patterns.left_alone():
            compile_fx._recursive_post_grad_passes(module, keywords.get("is_inference", False))
        draws.give_references(module.graph, draws.as_eager_draws)
        return runner(module)

    return lambda module, examples: inductor.compile(module, examples, run_passes)


def after_passes(changes: Mapping[str, Any]) -> StageBackend:
    return StageBackend("graph-pass", functools.partial(_optimized, changes))


STAGES = (
    DYNAMO,
    StageBackend("autograd", _traced),
    StageBackend(
        "decomposition", functools.partial(_optimized, dict.fromkeys(GROUPS_OF_PASSES, False))
    ),
    after_passes({}),
)


@contextlib.contextmanager
def passes_that_act() -> Iterator[list[str]]:
    """The names of the passes that change a graph in this block, or raise, in order."""
    names: list[str] = []

    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        def apply(observer: Any, function: Callable[..., Any]) -> Any:
            before = _fingerprint(observer.gm.graph)
            try:
                result = original(observer, function)
            except Exception:
                names.append(observer.passname)
                raise
            if _fingerprint(observer.gm.graph) != before:
                names.append(observer.passname)
            return result

        return apply

    with (
        compat.patched(GraphTransformObserver, "apply_graph_pass", wrap),
        compat.patched(GraphTransformObserver, "apply_gm_pass", wrap),
    ):
        yield names


def _fingerprint(graph: torch.fx.Graph) -> list[tuple[Any, ...]]:
    return [(node.name, node.target, str(node.args), str(node.kwargs)) for node in graph.nodes]
