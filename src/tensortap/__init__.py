"""A debugger that names the line at which two computations that should agree first part.

    check       a compiled model against its reference
    compare     two models, such as an original and its export or its quantized copy
    invariance  a sample alone against the same in a batch, with padding or with the cache
    watch       a real run, to record it or to find where a NaN is born
    diff        two recorded runs
    load        any value inside a compiled model
    compile     `torch.compile`, with `print` kept in the graph

The examples in the docstrings assume `import torch` and `import tensortap as tt`.
"""

import importlib
from typing import TYPE_CHECKING, Any

from tensortap._api import check, compare, invariance, load
from tensortap._core import registry as _frameworks
from tensortap._core.errors import Error
from tensortap._core.records import Event, Line, Step
from tensortap._core.subject import Calls
from tensortap._diff.diff import diff
from tensortap._program import Program
from tensortap._recording.reader import open_recording
from tensortap._report.content import Culprit
from tensortap._report.report import CompileError, Report
from tensortap._watch.api import NonFiniteError, watch

if TYPE_CHECKING:
    from tensortap._printing.compile import compile
    from tensortap._printing.comptime import comptime_print, debug_repr

__all__ = [
    "Calls",
    "CompileError",
    "Culprit",
    "Error",
    "Event",
    "Line",
    "NonFiniteError",
    "Program",
    "Report",
    "Step",
    "check",
    "compare",
    "compile",
    "comptime_print",
    "debug_repr",
    "diff",
    "invariance",
    "load",
    "open_recording",
    "watch",
]

# These need torch, which `import tensortap` must not load.
_ON_FIRST_USE = {
    "compile": "tensortap._printing.compile",
    "comptime_print": "tensortap._printing.comptime",
    "debug_repr": "tensortap._printing.comptime",
}


def __getattr__(name: str) -> Any:
    if name not in _ON_FIRST_USE:
        raise AttributeError(f"module 'tensortap' has no attribute {name!r}")
    _frameworks.require("torch")
    return getattr(importlib.import_module(_ON_FIRST_USE[name]), name)
