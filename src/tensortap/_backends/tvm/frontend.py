"""What the back end needs from each kind of source model."""

from __future__ import annotations

import contextlib
import io
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from tvm import relax

from tensortap._backends.tvm import support, tensors
from tensortap._backends.tvm.compiler import Compiler
from tensortap._backends.tvm.plan import Origins
from tensortap._backends.tvm.support import identity
from tensortap._backends.tvm.trace import Ref, Trace, item_of
from tensortap._core.errors import Error, first_line
from tensortap._core.findings import Audit, Finding
from tensortap._core.graph import Operation
from tensortap._core.records import Value
from tensortap._core.results import Reference, Results
from tensortap._core.subject import Call, Fragments
from tensortap._core.text import printable


class Conversion(ABC):
    """A source model as a Relax module."""

    module: Any
    entry = "main"
    # Forms that the module had before it was finished, oldest first.
    earlier: Sequence[Any] = ()
    # The source model's name for each item of the function's result, flattened.
    output_names: Sequence[str | None]

    @abstractmethod
    def arguments(self, call: Call | None) -> list[Value] | None:
        """The function's arguments, or None if this call needs a conversion of its own."""

    @abstractmethod
    def named(self, arguments: Sequence[Value]) -> Mapping[str, Value]:
        """The arguments under the names that the source's operations read them by."""

    @abstractmethod
    def origins(self, trace: Trace) -> Origins:
        """Relate the trace of the module's oldest form to the source model."""

    @abstractmethod
    def outputs(self, returned: Value) -> Any:
        """What the function returned, as the source model would return it."""

    @abstractmethod
    def results(self, returned: Value) -> Results:
        """What the function returned for the example inputs, named like the reference's."""

    def by_name(self, returned: Value) -> dict[str, Value]:
        items = zip(self.output_names, tensors.leaves(returned), strict=False)
        return {name: tensors.as_result(value) for name, value in items if name}


class Frontend(ABC):
    """A source model with its example inputs. A call of None means those."""

    reference_name: str
    # Whether it goes through one of TVM's importers, which may be at fault.
    is_imported = True

    @property
    def notes(self) -> Sequence[str]:
        return ()

    @abstractmethod
    def convert(self, call: Call | None) -> Conversion: ...

    def fall_back(self) -> bool:
        """Change to a way of converting that TVM copes with more often, if there is one left."""
        return False

    @abstractmethod
    def reference(self, precise: bool) -> Results: ...

    def reference_for(self, own: Results) -> Reference:
        return Reference(self.reference_name, own, self.reference)

    def earlier_stages(self) -> Iterable[Audit]:
        """Judge what happened to the model before TVM got it."""
        return ()

    @abstractmethod
    def fragments(self, finding: Finding, compiler: Compiler, code: Sequence[str]) -> Fragments:
        """`code` compiles a module in a script as `compiler` does."""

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
            raise Error(
                f"{support.VERSION} cannot import the model{where}: {first_line(error)}{code}"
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
