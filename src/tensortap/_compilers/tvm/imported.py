"""A model as a Relax module, and what TVM's importers have in common."""

from __future__ import annotations

import contextlib
import io
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from tvm import relax

from tensortap._compilers.tvm import support, tensors
from tensortap._compilers.tvm.plan import Origins
from tensortap._compilers.tvm.support import identity
from tensortap._compilers.tvm.trace import Ref, Trace, item_of
from tensortap._core.crashes import Crash
from tensortap._core.errors import first_line
from tensortap._core.experiments import Code
from tensortap._core.graph import Operation
from tensortap._core.model import Feed, Outputs
from tensortap._core.records import Value
from tensortap._core.text import printable


class Imported(ABC):
    """A source model as a Relax module. Its kernels are held to the source's operations."""

    module: Any
    entry = "main"
    # Forms that the module had before it was finished, oldest first.
    earlier: Sequence[Any] = ()
    # The source model's name for each item of the function's result, flattened.
    output_names: Sequence[str | None]
    # In a script: what makes `mod` out of `model`, and `outputs` out of a run on `vm`.
    importing: Code
    running: Code
    notes: Sequence[str] = ()
    has_importer = True  # which may be at fault

    def load(self) -> None:  # noqa: B027
        """Run the importer, which makes `module`. Other imports can be tried if it crashes."""

    def fits(self, feed: Feed) -> bool:
        return True

    def arguments(self, feed: Feed) -> list[Value]:
        return list(feed.values())

    @abstractmethod
    def named(self, arguments: Sequence[Value]) -> Mapping[str, Value]:
        """The arguments under the names that the source's operations read them by."""

    @abstractmethod
    def origins(self, trace: Trace) -> Origins:
        """Relate the trace of the module's oldest form to the source model."""

    def by_name(self, returned: Value) -> dict[str, Value]:
        """The tensors that the function returned."""
        items = zip(self.output_names, tensors.leaves(returned), strict=False)
        return {name: tensors.as_result(value) for name, value in items if name}

    def outputs(self, returned: Value) -> Outputs:
        return self.by_name(returned)

    def other_imports(self, faulty: Sequence[Operation]) -> Iterable[str]:
        """Code that makes `mod`, a module in which these operations are imported otherwise."""
        return ()

    def pasted_into(self) -> dict[str, Any]:
        """The variables that such code starts from."""
        return {}


@contextlib.contextmanager
def importing(stuck_at: Callable[[], Operation | None] = lambda: None) -> Iterator[None]:
    """Around one of TVM's importers, which print and warn as they go."""
    with (
        support.building,
        contextlib.redirect_stdout(io.StringIO()),
        warnings.catch_warnings(action="ignore"),
    ):
        try:
            yield
        except Exception as error:
            op = stuck_at()
            where = f" at {op.lines[0]}" if op and op.lines else ""
            code = f"\n    {printable(op.code())}" if op else ""
            raise Crash(
                f"{support.VERSION} cannot import the model{where}: {first_line(error)}{code}",
                first_line(error),
                operation=op,
                stage="conversion",
            ) from error


def refs_of(expressions: Mapping[str, Any], trace: Trace) -> dict[str, Ref]:
    """Find in a trace the expressions that an importer made for the source's values."""
    # An importer may hold a call itself, and not the variable that it was later bound to.
    bound = {identity(b.value): b.ref for b in reversed(trace.bindings) if b.frame is trace.top}

    def find(expr: Any) -> Ref | None:
        if isinstance(expr, relax.TupleGetItem):
            whole = find(expr.tuple_value)
            return None if whole is None else item_of(whole, expr.index)
        if isinstance(expr, relax.Var):
            return trace.top.refs.get(identity(expr))
        return bound.get(identity(expr)) if isinstance(expr, relax.Call) else None

    return {name: ref for name, expr in expressions.items() if (ref := find(expr)) is not None}
