"""Running a compiled module on the Relax VM, and following its calls."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from tvm import relax

from tensortap._compilers.tvm import support, tensors
from tensortap._compilers.tvm.builder import Builder, Built
from tensortap._compilers.tvm.imported import Imported
from tensortap._compilers.tvm.plan import CLOSURE_CALL, Launch, Origins, VmPlan, plan
from tensortap._compilers.tvm.trace import Path, Trace, follow
from tensortap._core.errors import Error
from tensortap._core.observer import LazyValues, Observer, Tap
from tensortap._core.records import Value

_READS_CONDITION = "vm.builtin.read_if_cond"
_PLANS_KEPT = 16


class VmRunner:
    """The runs of one executable. Observed and plain ones each have a VM of their own."""

    def __init__(self, imported: Imported, builder: Builder) -> None:
        self.imported = imported
        self.builder = builder
        self.built = builder.compile(imported.module, imported.entry)
        # A VM serves one run at a time, and cannot be rid of its instrument.
        self._idle: dict[bool, list[Any]] = {True: [], False: []}
        self._plan = functools.lru_cache(_PLANS_KEPT)(
            functools.partial(_plan, imported, self.built)
        )
        self._branches = _has_branches(self.built.snapshots[-1])

    def plain(self, arguments: Sequence[Value]) -> Value:
        with self._vm(instrumented=False) as vm:
            return self.builder.call(vm[self.imported.entry], arguments)

    def observed(
        self,
        arguments: Sequence[Value],
        observer: Observer,
        origins: Callable[[Trace], Origins] | None = None,
    ) -> Value:
        """A run that `observer` follows, by default in the terms of the source model."""
        path = self.path(arguments)
        found = self._plan(path, origins)
        inputs = {**found.weights, **self.imported.named(arguments)}
        tap = observer.enter(found.graph, inputs)
        if type(tap) is Tap:
            return self.plain(arguments)
        follower = _Follower(found.launches, tap, path)
        returned = self._instrumented(arguments, follower)
        follower.require_finished()
        if found.returned:
            _report(tap, found.returned, list(tensors.leaves(returned)), tensors.as_result)
        tap.leave(self.imported.by_name(returned))
        return returned

    def path(self, arguments: Sequence[Value]) -> Path:
        """The branches that a call takes. The steps depend on them, so they are scouted first."""
        if not self._branches:
            return ()
        scout = _Listener()
        self._instrumented(arguments, scout)
        return tuple(scout.choices)

    def _instrumented(self, arguments: Sequence[Value], listener: _Listener) -> Value:
        with self._vm(instrumented=True) as vm:
            vm.set_instrument(listener.hear)
            try:
                return self.builder.call(vm[self.imported.entry], arguments)
            except Error:
                if listener.raised is None:
                    raise
            finally:
                vm.set_instrument(_ignore)  # lets go of the tap and all that it holds
        raise listener.raised

    @contextlib.contextmanager
    def _vm(self, instrumented: bool) -> Iterator[Any]:
        idle = self._idle[instrumented]
        try:
            vm = idle.pop()
        except IndexError:
            vm = self.builder.load(self.built)
        try:
            yield vm
        finally:
            idle.append(vm)


def _plan(
    imported: Imported,
    built: Built,
    path: Path,
    origins: Callable[[Trace], Origins] | None,
) -> VmPlan:
    first, last = follow([*imported.earlier, *built.snapshots], imported.entry, path)
    return plan((origins or imported.origins)(first), first, last, built.kernels)


def _has_branches(module: Any) -> bool:
    functions = (f for f in module.functions.values() if isinstance(f, relax.Function))
    blocks = (block for function in functions for block in function.body.blocks)
    return any(isinstance(b.value, relax.If) for block in blocks for b in block.bindings)


def _ignore(*_: object) -> None:
    return None


class _Listener:
    """Hears of each call that the VM makes, before and after, and notes the branches taken."""

    def __init__(self) -> None:
        self.choices: list[bool] = []
        # An exception that crosses the VM comes out as another, so it is carried around it.
        self.raised: BaseException | None = None
        self.expected: str | None = None
        self._open_closures = 0

    def hear(self, function: Any, symbol: str, before: bool, returned: Any, *args: Any) -> None:
        if symbol == CLOSURE_CALL:  # whatever happens in there is one step
            self._open_closures += 1 if before else -1
        if before or self._open_closures:
            return
        if symbol == self.expected:
            try:
                self.arrived(returned, args)
            except BaseException as error:
                self.raised = error
                raise RuntimeError("the run was ended by its observer") from None
        elif symbol == _READS_CONDITION:
            self.choices.append(bool(returned))

    def arrived(self, returned: Any, args: Sequence[Any]) -> None:
        """The expected call has been made."""


class _Follower(_Listener):
    def __init__(self, launches: Sequence[Launch], tap: Tap, path: Path) -> None:
        super().__init__()
        self._tap = tap
        self._path = path
        self._pending = iter(launches)
        self._advance()

    def _advance(self) -> None:
        self._launch = next(self._pending, None)
        self.expected = self._launch.symbol if self._launch else None

    def arrived(self, returned: Any, args: Sequence[Any]) -> None:
        launch = self._launch
        assert launch is not None
        self._require_same_path()
        self._advance()
        if launch.written is None:
            _report(self._tap, launch, list(tensors.leaves(returned)), tensors.lent)
        else:
            _report(self._tap, launch, [args[index] for index in launch.written], tensors.lent)

    def require_finished(self) -> None:
        self._require_same_path()
        if self._launch is not None:
            raise Error(
                f"The VM of {support.VERSION} did not call {self._launch.symbol!r} when it was "
                "due, so its steps cannot be named. A pass after CallTIRRewrite may have moved it."
            )

    def _require_same_path(self) -> None:
        if self.choices and tuple(self.choices) != self._path[: len(self.choices)]:
            raise Error(
                "The model took another branch when it ran again on the same inputs, so its steps "
                "cannot be named. Make its conditions depend on its inputs alone."
            )


def _report(
    tap: Tap, launch: Launch, results: Sequence[Any], present: Callable[[Any], Value]
) -> None:
    where: Mapping[str, int] = launch.result_of
    values = LazyValues(launch.kernel.values, lambda name: present(results[where[name]]))
    tap.step(launch.kernel, values, None)
