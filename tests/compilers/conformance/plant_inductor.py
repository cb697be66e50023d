import contextlib

import pytest
import torch
from compilers.conformance.models import out_of_sines
from compilers.dynamo.faults import planted
from gpu.support import wrong_in_triton
from torch._inductor import lowering
from torch._inductor.codegen import cpp


@contextlib.contextmanager
def wrong_sine():
    with pytest.MonkeyPatch.context() as patch, wrong_in_triton("sin", 1.01):
        scalar = staticmethod(lambda x: f"(std::sin({x}) * 1.01f)")
        vector = staticmethod(lambda x: f"({x}.sin() * decltype({x})(1.01f))")
        patch.setattr(cpp.CppOverrides, "sin", scalar)
        patch.setattr(cpp.CppVecOverrides, "sin", vector)
        yield {}


@contextlib.contextmanager
def wrong_pass():
    with planted("graph-pass", "sin"):
        yield {}, "post_grad_custom_post_pass"


@contextlib.contextmanager
def crashing_sine():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(lowering.lowerings, torch.ops.aten.sin.default, out_of_sines)
        yield
