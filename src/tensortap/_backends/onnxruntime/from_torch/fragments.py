"""Narrowing a fault of the exporter to a few PyTorch operations, and writing its reproducer."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import onnxscript
import torch

from tensortap._backends.exported.piece import cut
from tensortap._backends.exported.program import Exported
from tensortap._backends.onnxruntime import sessions
from tensortap._backends.onnxruntime.from_torch.conversion import Conversion
from tensortap._backends.onnxruntime.options import Options
from tensortap._core.findings import Mismatch
from tensortap._core.graph import Operation
from tensortap._core.subject import Fragments, Script
from tensortap._numerics import results

_SCRIPT = '''\
"""Exported to ONNX, this model gives other results than in eager PyTorch.

Seen with torch {torch}, onnxscript {onnxscript} and {runtime}.
"""

{imports}

import onnxruntime
import torch

{model}

program = torch.onnx.export(model, inputs, dynamo=True, verbose=False)
{session}
feed = {{arg.name: tensor.numpy() for arg, tensor in zip(session.get_inputs(), inputs)}}
actual = [torch.from_numpy(array) for array in session.run(None, feed)]
with torch.no_grad():
    expected = list(model(*inputs))

try:
    torch.testing.assert_close(actual, expected, equal_nan=True{tolerances})
except AssertionError as error:
    print("MISMATCH", error)
    raise SystemExit(1)
print("OK")
'''


def for_exporter(
    exported: Exported, suspects: Sequence[Operation], options: Options
) -> Iterator[Fragments]:
    yield _ExporterFragments(exported, suspects, options)
    # A fault in how the exporter rewrites an operator does not recur in what it rewrote.
    if origins := exported.origins(suspects):
        yield _ExporterFragments(exported.captured, origins, options)


class _ExporterFragments:
    def __init__(self, exported: Exported, suspects: Sequence[Operation], options: Options) -> None:
        self.operations = exported.source.operations
        self.suspects = suspects
        self._exported = exported
        self._options = options

    def probe(self, operations: Sequence[Operation]) -> Mismatch | None:
        model = cut(self._exported, operations).model
        with contextlib.closing(Conversion(model, self._options)) as conversion:
            actual = conversion.results(conversion.runtime.plain())
        expected = {name: value for name, value in model.reference().items() if name in actual}
        if not results.differing(actual, expected):
            return None
        found = results.first_mismatch(actual, expected, model.reference(precise=True))
        return found[1] if found else None

    def script(self, operations: Sequence[Operation], mismatch: Mismatch) -> Script:
        piece = cut(self._exported, operations)
        text = _SCRIPT.format(
            torch=torch.__version__,
            onnxscript=onnxscript.__version__,
            runtime=sessions.VERSION,
            imports="\n".join(f"import {module}" for module in piece.imports),
            model=piece.text,
            session="\n".join(self._options.code("program.model_proto.SerializeToString()")),
            tolerances=_tolerances(mismatch.allowed),
        )
        return Script(text, piece.data)


def _tolerances(allowed: float) -> str:
    """The usual ones, unless rounding alone may exceed them."""
    return f", rtol=1e-5, atol={allowed:.2g}" if allowed > 1e-5 else ""
