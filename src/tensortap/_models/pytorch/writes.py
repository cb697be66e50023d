"""What a model that was handed to us writes to, as its first run in eager shows."""

from __future__ import annotations

import io
import sys
from collections.abc import Callable
from typing import Any

from tensortap._core import lines
from tensortap._core.errors import Unrepeatable
from tensortap._effects import stack, tracing
from tensortap._effects.guard import Effect
from tensortap._effects.natives import NativeCall
from tensortap._models.pytorch.apart import TorchGuard

_LASTING_PACKAGES = {"posixsubprocess", "queue", "socket", "sqlite3", "ssl"}
_LASTING = {
    *("PyTorchFileWriter", "remove", "rename", "replace", "rmdir", "system", "tofile", "unlink"),
    *("read", "readline", "truncate", "write", "writelines"),
}


class Writes(TorchGuard):
    """A guard that lets the run do nearly anything, since the caller has asked for it to be run.

    It refuses only what the model's own code does to an iterator, a file or a connection.
    """

    def __init__(self) -> None:
        super().__init__()
        self.may_write = True
        self.uses_numpys_generators = False
        self.draws = False  # from PyTorch's generator

    def following(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            return (
                self.call(function, *args, **kwargs)
                if stack.IS_READABLE
                else function(*args, **kwargs)
            )
        except Effect as effect:
            raise Unrepeatable(str(effect)) from None

    def refuse(self, action: str, is_lasting: bool = False) -> None:
        files = (frame.f_code.co_filename for frame, _ in tracing.model_frames())
        own = next((file for file in files if not lines.is_plumbing(file)), None)
        if is_lasting and own and lines.is_users(own):
            super().refuse(action)

    def allows(self, native: NativeCall) -> bool:
        self.uses_numpys_generators |= native.module.startswith("numpy.random")
        first, mode = (*native.arguments, None, None)[:2]
        if native.package == "io" and native.name == "open":
            return not (isinstance(mode, str) and set(mode) & set("wax+"))
        if native.package == "io" and native.is_method:
            is_terminal = first in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
            is_fresh = self.is_own(first) or not isinstance(first, io.IOBase)
            return is_terminal or is_fresh or native.name not in _LASTING
        is_lasting = native.package in ("numpy", "posix", "nt", "torch") and native.name in _LASTING
        return not (is_lasting or native.package in _LASTING_PACKAGES)
