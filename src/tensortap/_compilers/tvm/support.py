"""The parts of TVM that are not promised to stay, and the wording of its failures."""

from __future__ import annotations

import contextlib
import operator
import threading
from typing import Any

import tvm
import tvm.relax

from tensortap._core.crashes import Crash
from tensortap._core.errors import Error, first_line, reworded

SUPPORTED = "0.27"
VERSION = f"TVM {tvm.__version__}"

# TVM keeps the block builders in use on one stack for all threads.
building = threading.RLock()


def require(owner: Any, *attributes: str) -> None:
    """Fail at once if this TVM lacks something that is about to be relied on."""
    for attribute in attributes:
        try:
            operator.attrgetter(attribute)(owner)
        except AttributeError as error:
            raise Error(
                f"{VERSION} has no {attribute}, which tensortap relies on. It supports TVM "
                f"{SUPPORTED}: pip install 'apache-tvm=={SUPPORTED}.*'"
            ) from error


def require_basics() -> None:
    require(
        tvm,
        "ir.GenericConst",
        "ir.is_prim_var",
        "ir.Expr.__chandle__",
        "relax.TensorType",
        "relax.VirtualMachine.set_instrument",
        "runtime.device_from_target",
    )


def identity(node: Any) -> int:
    """A number for an IR node, good while it lives. `==` on some nodes builds an expression."""
    return int(node.__chandle__())


def explained(doing: str) -> contextlib.AbstractContextManager[None]:
    """Raise `Crash` for whatever goes wrong while `doing`, as in "fails to compile"."""
    what = f"The model {doing} with {VERSION}"
    return reworded(lambda error: Crash(f"{what}: {first_line(error)}", first_line(error)))
