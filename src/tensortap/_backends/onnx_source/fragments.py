"""Narrowing a fault in an ONNX model, and writing its reproducer, for any compiler."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from tensortap._backends.onnx_source.excerpt import Cutter
from tensortap._backends.onnx_source.model import OnnxModel
from tensortap._backends.onnx_source.nodes import Proto
from tensortap._core import arrays
from tensortap._core.errors import Error, first_line
from tensortap._core.findings import Mismatch
from tensortap._core.graph import Operation
from tensortap._core.records import Value
from tensortap._core.subject import Script
from tensortap._numerics import measure
from tensortap._numerics.judge import judge

_COMPARISON = """\
wrong = False
for (name, want), got in zip(expected.items(), outputs):
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        wrong = True
        print(f"{{name!r}} is {{got.dtype}}{{got.shape}}, should be {{want.dtype}}{{want.shape}}")
        continue
    close = {close}
    if not close.all():
        wrong = True
        print(f"{{name!r}} has {{got[~close][:5]}} in place of {{want[~close][:5]}}")
print("MISMATCH" if wrong else "OK")
raise SystemExit(int(wrong))
"""


@dataclass(frozen=True)
class Compiler:
    """How to compile and run a small model, here and in a script."""

    # From a ModelProto and its feed to its outputs, in order, as NumPy arrays.
    run: Callable[[Proto, Mapping[str, Value]], Sequence[Value]]
    imports: Sequence[str]
    # Lines that compute `outputs` from `model` and `feed`, as `run` does.
    code: Sequence[str]
    version: str  # as in "onnxruntime 1.32.0"
    stays_half: bool = False  # as in `Graph`


class OnnxFragments:
    """The `Fragments` of an ONNX model. Suspects are recognized by the names of their outputs."""

    def __init__(
        self,
        model: OnnxModel,
        feed: Mapping[str, Value],
        suspects: Sequence[Operation],
        compiler: Compiler,
    ) -> None:
        self.operations = [op for op in model.source.operations if op.inputs]
        own = (model.source.producers.get(name) for op in suspects for name in op.outputs)
        self.suspects = list(dict.fromkeys(op for op in own if op and op.inputs))
        self._cutter = Cutter(model, feed)
        self._compiler = compiler
        self._errors: dict[tuple[Operation, ...], tuple[float, float]] = {}

    def probe(self, operations: Sequence[Operation]) -> Mismatch | None:
        try:
            excerpt = self._cutter.cut(operations)
            outputs = self._compiler.run(excerpt.model, excerpt.feed)
        except Exception as error:
            raise Error(f"a part of the model does not run: {first_line(error)}") from error
        actual = dict(zip(excerpt.expected, outputs, strict=True))
        tensors = {name: value for name, value in actual.items() if arrays.is_array(value)}
        given = {**excerpt.feed, **excerpt.constants}
        deviations = judge(operations, given, tensors, self._compiler.stays_half).deviations
        wrong = {name: d.mismatch for name, d in deviations.items() if d.is_wrong and d.mismatch}
        if not wrong:
            return None
        name = max(wrong, key=lambda name: wrong[name].severity)
        self._errors[tuple(operations)] = _error_and_roundoff(actual[name], excerpt.expected[name])
        return wrong[name]

    def script(self, operations: Sequence[Operation], mismatch: Mismatch) -> Script:
        excerpt = self._cutter.cut(operations)
        if not all(map(arrays.is_array, [*excerpt.feed.values(), *excerpt.expected.values()])):
            raise Error("the smallest failing part takes or returns a sequence")
        builder, files = excerpt.builder()
        error, roundoff = self._errors[tuple(operations)]
        # Far enough above rounding to pass once the fault is fixed, and well below the fault.
        tolerances = f"rtol={4 * roundoff:.1g}, atol={max(mismatch.allowed, error / 10):.2g}"
        close = f"np.isclose(got.astype(float), want.astype(float), {tolerances}, equal_nan=True)"
        exact = not (roundoff or error >= 10)
        lines = [
            '"""These operators do not give the result that the ONNX specification defines.',
            "",
            f"Seen with {self._compiler.version} and onnx {onnx.__version__}.",
            '"""',
            "",
            "from pathlib import Path",
            "",
            "import numpy as np",
            "import onnx",
            "import onnx.parser",
            *self._compiler.imports,
            "",
            *builder,
            "",
            *self._compiler.code,
            "",
            _COMPARISON.format(close="np.asarray(got == want)" if exact else close),
        ]
        return Script("\n".join(lines), files)


def _error_and_roundoff(actual: Value, expected: Value) -> tuple[float, float]:
    """The largest finite difference, and the size of one rounding."""
    roundoff = measure.roundoff(expected.dtype)
    if actual.shape != expected.shape or not measure.is_numeric(expected):
        return 0.0, roundoff
    with np.errstate(all="ignore"):
        difference = np.abs(measure.as_real(actual) - measure.as_real(expected))
    return float(np.max(difference, initial=0.0, where=np.isfinite(difference))), roundoff
