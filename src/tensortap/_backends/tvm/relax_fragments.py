"""Narrowing a fault in a Relax module, and writing its reproducer."""

from __future__ import annotations

import functools
import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tvm

from tensortap._backends.tvm import support
from tensortap._backends.tvm.assembly import assemble
from tensortap._backends.tvm.bindings import Bindings
from tensortap._backends.tvm.compiler import Compiler
from tensortap._backends.tvm.reproducer import script_text
from tensortap._core import arrays
from tensortap._core.errors import Error
from tensortap._core.findings import Mismatch
from tensortap._core.graph import Operation, outside_inputs
from tensortap._core.records import Value
from tensortap._core.replay import Replay, replay
from tensortap._core.subject import Script
from tensortap._core.text import printable
from tensortap._numerics.judge import judge

_MOST_LINES_SHOWN = 30
_IMPORTS = (
    *("from pathlib import Path", ""),
    *("import numpy as np", "import tvm", "from tvm import relax"),
)
_LOADING = (
    'mod = tvm.ir.load_json(Path(__file__).with_suffix(".module.json").read_text())',
    'data = np.load(Path(__file__).with_suffix(".data.npz"))',
)


class RelaxFragments:
    def __init__(
        self,
        bindings: Bindings,
        inputs: Mapping[str, Value],
        suspects: Sequence[Operation],
        compiler: Compiler,
        code: Sequence[str],
    ) -> None:
        source = bindings.origins.source
        self.operations = [op for op in bindings.statements if op.nature != "opaque"]
        own = (source.producers.get(name) for op in suspects for name in op.outputs)
        self.suspects = list(dict.fromkeys(op for op in own if op and op in self.operations))
        self._bindings = bindings
        self._inputs = inputs
        self._compiler = compiler
        self._code = code

    @functools.cached_property
    def _reference(self) -> Replay:
        return replay(self.operations, {**self._bindings.constants, **self._inputs}, {})

    def _cut(self, operations: Sequence[Operation]) -> tuple[Any, list[Value], list[str]]:
        """A module, its arguments, and the names of what it returns."""
        bindings, values = self._bindings, self._reference.values
        if missing := [name for name in outside_inputs(operations) if name not in values]:
            raise Error(f"There is no reference for {printable(missing[0])}.")
        chosen = set(operations)
        used = {name for op in self.operations if op not in chosen for name in op.inputs}
        inner = {name for op in operations for name in op.inputs} - used
        made = (name for op in operations for name in op.outputs)
        outputs = [name for name in made if name not in inner and arrays.is_array(values.get(name))]
        statements = [bindings.statements[op] for op in operations]
        with support.explained("has a part that cannot be built alone"):
            module, params = assemble(bindings.module, statements, outputs, bindings.constants)
        return module, [values[name] for name in params], outputs

    def probe(self, operations: Sequence[Operation]) -> Mismatch | None:
        module, arguments, outputs = self._cut(operations)
        actual = dict(zip(outputs, self._compiler.run(module, arguments), strict=True))
        given = {name: self._reference.values[name] for name in outside_inputs(operations)}
        deviations = judge(operations, given, actual).deviations.values()
        return next((found.mismatch for found in deviations if found.is_wrong), None)

    def script(self, operations: Sequence[Operation], mismatch: Mismatch) -> Script:
        module, arguments, _ = self._cut(operations)
        if not all(map(arrays.is_array, arguments)):
            raise Error("the smallest failing part takes something that is no tensor")
        # As bytes, since a .npz file has no bfloat16.
        data = {f"x{i}": np.frombuffer(x.tobytes(), np.uint8) for i, x in enumerate(arguments)}
        stored = io.BytesIO()
        np.savez(stored, **data)  # type: ignore[arg-type]
        inputs = [
            f'    data["x{i}"].view("{x.dtype.name}").reshape({list(x.shape)}),'
            for i, x in enumerate(arguments)
        ]
        run = '[x.numpy() for x in vm["main"](*[tvm.runtime.tensor(x, device) for x in inputs])]'
        shown = module["main"].script().strip().splitlines()
        body = [
            *(f"# {printable(line)}" for line in shown[-_MOST_LINES_SHOWN:] if line[:1] not in "#"),
            *_LOADING,
            *("inputs = [", *inputs, "]", ""),
            *self._code,
            f"outputs = {run}",
            "",
            *self._compiler.unoptimized().code(),
            f"expected = {run}",
        ]
        claim = "This module gives other results when it is compiled without optimizations."
        files = {".module.json": tvm.ir.save_json(module).encode(), ".data.npz": stored.getvalue()}
        return Script(script_text(claim, support.VERSION, _IMPORTS, body, mismatch), files)
