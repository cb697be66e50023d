"""Faults planted in each stage of torch.compile. Each makes one ATen operator 5% too large."""

import contextlib

import pytest
import torch
from torch._dynamo.output_graph import OutputGraph
from torch._functorch._aot_autograd import graph_compile
from torch._inductor import compile_fx, config, lowering
from torch._inductor.virtualized import V

ERROR = 1.05


def in_module(node, module):
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
    return module is None or any(key.partition("@")[0] == str(id(module)) for key in stack)


def is_chosen(node, name, module, phase):
    is_backward = node.meta.get("partitioner_tag") == "is_backward"
    is_it = getattr(node.target, "__name__", "").partition(".")[0] == name
    return is_it and is_backward == (phase == "backward") and in_module(node, module)


def scale(graph, multiply, *choice):
    for node in [node for node in graph.nodes if is_chosen(node, *choice)]:
        with graph.inserting_after(node):
            scaled = graph.call_function(multiply, (node, ERROR))
        scaled.meta = dict(node.meta)
        node.replace_all_uses_with(scaled, lambda user, scaled=scaled: user is not scaled)
    graph.owning_module.recompile()


@contextlib.contextmanager
def planted(stage, name, module=None, phase="forward"):
    """`name` is the operator as that stage sees it. With `module`, only there."""
    choice, multiply = (name, module, phase), torch.ops.aten.mul.Tensor
    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
        if stage == "dynamo":
            call_backend = OutputGraph.call_user_compiler

            def captured(self, graph_module, *args, **kwargs):
                scale(graph_module.graph, torch.mul, *choice)
                return call_backend(self, graph_module, *args, **kwargs)

            patch.setattr(OutputGraph, "call_user_compiler", captured)
        elif stage in ("autograd", "decomposition"):
            _plant_in_trace(patch, stage, lambda graph: scale(graph, multiply, *choice))
        elif stage == "graph-pass":
            tamper = {"post_grad_custom_post_pass": lambda graph: scale(graph, multiply, *choice)}
            stack.enter_context(config.patch(tamper))
        else:
            _plant_in_lowering(patch, choice)
        yield


def _plant_in_trace(patch, stage, tamper):
    if stage == "decomposition":  # only the graphs that were traced with Inductor's table
        run_passes = compile_fx._recursive_joint_graph_passes

        def decomposed(graph_module, *args, **kwargs):
            tamper(graph_module.graph)
            return run_passes(graph_module, *args, **kwargs)

        patch.setattr(compile_fx, "_recursive_joint_graph_passes", decomposed)
        return
    for function in ("aot_dispatch_base_graph", "aot_dispatch_autograd_graph"):

        def traced(*args, trace=getattr(graph_compile, function), **kwargs):  # noqa: B008
            result = trace(*args, **kwargs)
            tamper(result[0].graph)
            return result

        patch.setattr(graph_compile, function, traced)


def _plant_in_lowering(patch, choice):
    packet = getattr(torch.ops.aten, choice[0])
    times = lowering.lowerings[torch.ops.aten.mul.Tensor]
    for overload in (getattr(packet, name) for name in packet.overloads()):
        if overload in lowering.lowerings:

            def lower(*args, original=lowering.lowerings[overload], **kwargs):
                result = original(*args, **kwargs)
                return times(result, ERROR) if is_chosen(V.graph.current_node, *choice) else result

            patch.setitem(lowering.lowerings, overload, lower)
