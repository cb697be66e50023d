"""The pipeline's two probes: a fragment compiled alone, and a run judged at some suspects."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias, cast

from tensortap._core import arrays
from tensortap._core.crashes import Crash, native
from tensortap._core.errors import Error, first_line, reworded
from tensortap._core.experiments import Code, Fragments, WrongResult
from tensortap._core.findings import Finding
from tensortap._core.graph import Graph, Kernel, Operation
from tensortap._core.model import Compiler, Cutter, Executable, Fragment, Model, Outputs
from tensortap._core.observer import Observer, Tap
from tensortap._core.records import Value
from tensortap._core.subject import Call
from tensortap._numerics.judge import judge
from tensortap._observe.live import LiveValues

OpenModel: TypeAlias = Callable[[object, Call], Model]


@dataclass
class CompiledAlone(Fragments):
    """The `Fragments` of a cutter. Each takes the way of a user's model, conversion and all.

    Given a `crash`, a fragment is wrong only if it crashes like that.
    """

    cutter: Cutter
    compiler: Compiler
    opener: OpenModel
    crash: Crash | None

    def __post_init__(self) -> None:
        self.operations, self.suspects = self.cutter.operations, self.cutter.suspects

    def probe(self, operations: Sequence[Operation]) -> WrongResult | None:
        with reworded(lambda error: Error(f"a part of the model fails: {first_line(error)}")):
            fragment = self.cutter.cut(operations)
            with contextlib.closing(self.opener(fragment.model, fragment.call)) as model:
                if self.crash and model.crash:
                    return self._unconverted(self.crash, fragment, model)
                with contextlib.closing(self.compiler.executable_of(model)) as compiled:

                    def run() -> Outputs:
                        return native.run(lambda: compiled.plain(model.feed))

                    if self.crash and not self.crash.recurs_in(run):
                        return None
                    outputs = None if self.crash else model.returned(run())
                    running = self._running(model, compiled)
        if self.crash:
            code = functools.partial(fragment.code, running)
            return WrongResult.of_crash(self.crash, self.compiler.name, code)
        return self._judged(operations, fragment, cast(Iterable[Value], outputs), running)

    def fails_with_another(self, op: Operation, operations: Sequence[Operation]) -> bool:
        other = self.cutter.negation_for(op)
        return bool(other and self.probe([other if x is op else x for x in operations]))

    def _running(self, model: Model, compiled: Executable) -> Code:
        return model.code(sum(compiled.code(), Code())).expecting(self.crash)

    def _unconverted(self, crash: Crash, fragment: Fragment, model: Model) -> WrongResult | None:
        def code() -> Code:
            return fragment.code(self._running(model, self.compiler.executable_of(model.blank())))

        is_alike = crash.recurs_in(lambda: self.compiler.executable_of(model))
        title = f"The conversion for {self.compiler.name}"
        return WrongResult.of_crash(crash, title, code) if is_alike else None

    def _judged(
        self,
        operations: Sequence[Operation],
        fragment: Fragment,
        outputs: Iterable[Value],
        running: Code,
    ) -> WrongResult | None:
        compiler = self.compiler
        pairs = zip(fragment.expected, outputs, strict=True)
        actual = {name: value for name, value in pairs if arrays.is_array(value)}
        deviations = judge(operations, fragment.given, actual, compiler.precision).deviations
        wrong = {name: x.mismatch for name, x in deviations.items() if x.is_wrong and x.mismatch}
        if not wrong:
            return None
        name = max(wrong, key=lambda name: wrong[name].severity)
        at = [*fragment.expected].index(name)
        return WrongResult(
            wrong[name],
            actual[name],
            fragment.expected[name],
            f"On {compiler.name}, this model disagrees with {self.cutter.reference_name}.",
            lambda: (
                fragment.code(running) + Code([f"actual, expected = outputs[{at}], expected[{at}]"])
            ),
        )


class SuspectsJudge(Observer, Tap):
    """An observer that judges only the kernels which cover a finding's suspects."""

    def __init__(self, finding: Finding) -> None:
        self.is_right = True
        self._names = {name for op in finding.suspects for name in op.outputs}
        self._severity = finding.mismatch.severity

    def enter(self, graph: Graph, inputs: Mapping[str, Value]) -> Tap:
        self._kernels = [k for k in graph.kernels if not self._names.isdisjoint(k.producers)]
        self._live = LiveValues(graph, inputs, self._kernels)
        self._precision = graph.precision
        return self

    def step(self, kernel: Kernel, values: Mapping[str, Value], seconds: float | None) -> None:
        if kernel in self._kernels:
            judged = judge(kernel.operations, self._live.inputs_of(kernel), values, self._precision)
            found = (x.mismatch for x in judged.deviations.values() if x.mismatch)
            self.is_right &= all(mismatch.severity < self._severity for mismatch in found)
        self._live.advance(kernel, values)
