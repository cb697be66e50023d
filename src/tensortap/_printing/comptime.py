"""`comptime_print` and `debug_repr`: show what the compiler knows of a value.

Dynamo inlines both like any function, and runs the callback that they give to `comptime`. So they
need none of our hooks, and work under a plain `torch.compile`.
"""

import sys
from typing import Any

import torch

from tensortap._printing.describe import Describer
from tensortap._printing.describe_traced import TracedDescriber
from tensortap._torch import compat
from tensortap._torch.compat import comptime


def comptime_print(*values: object) -> None:
    """Print what the compiler knows of each value, once per compile, adding no guard on them.

    Strings are printed as they are. Outside compiled code, the real values are described.

    >>> tt.comptime_print("x is", torch.ones(2, 3))
    x is Tensor(shape=(2, 3), dtype=torch.float32, device=cpu, requires_grad=False)
    """
    if torch.compiler.is_dynamo_compiling():
        comptime(_print_traced)
    else:
        print(_line(Describer(), values))


def debug_repr(value: object) -> str:
    """Return what the compiler knows of a value. Outside compiled code, describe the real one.

    >>> tt.debug_repr(torch.ones(2, 3))
    'Tensor(shape=(2, 3), dtype=torch.float32, device=cpu, requires_grad=False)'
    """
    text = ""
    if torch.compiler.is_dynamo_compiling():
        comptime(_assign_text)
    else:
        text = Describer().text(value)
    return text


def _line(describer: Describer, values: Any) -> str:
    labels = [describer.identity(value) for value in values]
    return " ".join(
        label if type(label) is str else describer.text(value)
        for label, value in zip(labels, values, strict=True)
    )


def _assign_text(context: Any) -> None:
    tx = compat.tracer_of_context(context)
    # The program may compute with this text, so it must stay true: these guards are needed.
    describer = TracedDescriber(tx, guard=True)
    text = describer.finish(describer.text(tx.symbolic_locals["value"]))
    tx.symbolic_locals["text"] = compat.ConstantVariable.create(text)


def _print_traced(context: Any) -> None:
    tx = compat.tracer_of_context(context)
    describer = TracedDescriber(tx, guard=False)
    state = vars(tx.output)
    if "tensortap_lines" not in state:
        state["tensortap_lines"] = _Lines(tx.output.root_tx)
        tx.output.add_cleanup_hook(state["tensortap_lines"].print_unless_retraced)
    line = _line(describer, tx.symbolic_locals["values"].items)
    state["tensortap_lines"].waiting.append((describer, line))


class _Lines:
    """Held until tracing ends, since Dynamo traces a frame again after each graph break."""

    def __init__(self, root: Any) -> None:
        self.waiting: list[tuple[TracedDescriber, str]] = []
        self._may_run_in_eager = not root.one_graph
        self._attempts = vars(root.speculation_log)

    def print_unless_retraced(self) -> None:
        waiting, self.waiting = self.waiting, []
        error = sys.exception()
        if isinstance(error, compat.RestartAnalysis):
            return
        skipped = isinstance(error, compat.SkipFrame | compat.Unsupported)
        if skipped and self._may_run_in_eager:
            return  # the real values will be described instead
        # The backend, too, can ask for another trace, by when the lines have been printed.
        printed = self._attempts.get("tensortap_lines_printed", 0)
        for describer, line in waiting[printed:]:
            print(describer.finish(line))
        self._attempts["tensortap_lines_printed"] = max(printed, len(waiting))


# Called from code that runs in eager, they must not be compiled as frames of their own.
for _function in (comptime_print, debug_repr):
    compat.never_compile(_function)
