import contextlib

import pytest
from compilers.dynamo.faults import planted
from torch._inductor.codegen import cpp


@contextlib.contextmanager
def wrong_sine():
    with pytest.MonkeyPatch.context() as patch:
        scalar = staticmethod(lambda x: f"(std::sin({x}) * 1.01f)")
        vector = staticmethod(lambda x: f"({x}.sin() * decltype({x})(1.01f))")
        patch.setattr(cpp.CppOverrides, "sin", scalar)
        patch.setattr(cpp.CppVecOverrides, "sin", vector)
        yield {}


@contextlib.contextmanager
def wrong_pass():
    with planted("graph-pass", "sin"):
        yield {}, "post_grad_custom_post_pass"
