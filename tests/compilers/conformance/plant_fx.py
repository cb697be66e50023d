import contextlib

import pytest
import torch
from compilers.conformance.models import out_of_sines
from torch._dynamo.output_graph import OutputGraph


def sin(x):
    return torch.sin(x) * 1.01


@contextlib.contextmanager
def wrong_sine():
    """Dynamo captures another function than the one that was called."""
    call_backend = OutputGraph.call_user_compiler

    def tamper(self, module, *args, **kwargs):
        for node in module.graph.find_nodes(op="call_function", target=torch.sin):
            node.target = sin
        module.recompile()
        return call_backend(self, module, *args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(OutputGraph, "call_user_compiler", tamper)
        yield {}


@contextlib.contextmanager
def crashing_sine():
    create = OutputGraph.create_proxy

    def refuse(self, kind, target, *args, **kwargs):
        return (out_of_sines if target is torch.sin else create)(
            self, kind, target, *args, **kwargs
        )

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(OutputGraph, "create_proxy", refuse)
        yield
