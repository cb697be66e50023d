"""A TVM module pass that shows every binding of a Relax function to a callback."""

from tensortap._core import registry as _frameworks

_frameworks.require("tvm")

from tensortap._compilers.tvm.inject import InjectDebugCallback  # noqa: E402

__all__ = ["InjectDebugCallback"]
