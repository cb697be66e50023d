import contextlib

import pytest
from torch._inductor.codegen import cpp


@contextlib.contextmanager
def wrong_sine():
    with pytest.MonkeyPatch.context() as patch:
        scalar = staticmethod(lambda x: f"(std::sin({x}) * 1.01f)")
        vector = staticmethod(lambda x: f"({x}.sin() * decltype({x})(1.01f))")
        patch.setattr(cpp.CppOverrides, "sin", scalar)
        patch.setattr(cpp.CppVecOverrides, "sin", vector)
        yield {}
