"""Narrowing a fault in a Relax module, and writing its reproducer."""

from __future__ import annotations

import functools
import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensortap._backends.tvm import support
from tensortap._backends.tvm.assembly import assemble
from tensortap._backends.tvm.bindings import Bindings
from tensortap._backends.tvm.compiler import Compiler
from tensortap._backends.tvm.reproducer import script_text, tolerances_for, worst_mismatch
from tensortap._core import arrays
from tensortap._core.errors import Error
from tensortap._core.findings import Mismatch
from tensortap._core.graph import Operation, outside_inputs
from tensortap._core.records import Value
from tensortap._core.replay import Replay, replay
from tensortap._core.subject import Script
from tensortap._core.text import printable

_IMPORTS = (
    *("from pathlib import Path", "from typing import TypeVar", ""),
    *("import numpy as np", "import tvm", "from tvm import relax"),
    "from tvm.script import ir as I, relax as R, tirx as T",
)
_RUN = '[x.numpy() for x in vm["main"](*[tvm.runtime.tensor(x, device) for x in inputs.values()])]'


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

    def _cut(
        self, operations: Sequence[Operation], constants: Mapping[str, Value]
    ) -> tuple[Any, dict[str, Value], list[str]]:
        """A module that holds `constants`, its arguments, and the names of what it returns."""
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
            module, params = assemble(bindings.module, statements, outputs, constants)
        return module, {name: values[name] for name in params}, outputs

    def probe(self, operations: Sequence[Operation]) -> Mismatch | None:
        module, arguments, outputs = self._cut(operations, self._bindings.constants)
        actual = dict(zip(outputs, self._compiler.run(module, arguments.values()), strict=True))
        return worst_mismatch(operations, self._reference.values, actual)

    def script(self, operations: Sequence[Operation], mismatch: Mismatch) -> Script:
        # TVMScript spells out only scalars, so the other constants are bound afterwards.
        constants = self._bindings.constants
        scalars = {name: value for name, value in constants.items() if value.ndim == 0}
        module, arguments, outputs = self._cut(operations, scalars)
        if not all(map(arrays.is_array, arguments.values())):
            raise Error("the smallest failing part takes something that is no tensor")
        data = {f"x{i}": value for i, value in enumerate(arguments.values())}
        weights = [key for key, name in zip(data, arguments, strict=True) if name in constants]
        body = [
            "",
            *(line for line in module.script().splitlines() if line and line[0] != "#"),
            *("", ""),
            'data = np.load(Path(__file__).with_suffix(".data.npz"))',
            *_loading("weights", {key: data[key] for key in weights}),
            *_loading("inputs", {key: x for key, x in data.items() if key not in weights}),
            'mod = relax.transform.BindParams("main", weights)(Module)',
            *("", *self._code, f"outputs = {_RUN}"),
            *("", *self._compiler.for_reference().code(), f"expected = {_RUN}"),
        ]
        claim = "This module gives other results when it is compiled without optimizations."
        tolerances = tolerances_for(mismatch, (self._reference.values[name] for name in outputs))
        text = script_text(claim, support.VERSION, _IMPORTS, body, tolerances)
        return Script(text, {".data.npz": _stored(data)})


def _stored(data: Mapping[str, Value]) -> bytes:
    """As bytes, since a .npz file has no bfloat16."""
    raw: dict[str, Any] = {key: np.frombuffer(x.tobytes(), np.uint8) for key, x in data.items()}
    file = io.BytesIO()
    np.savez(file, **raw)
    return file.getvalue()


def _loading(variable: str, data: Mapping[str, Value]) -> list[str]:
    items = [
        f'    "{key}": data["{key}"].view("{x.dtype.name}").reshape({list(x.shape)}),'
        for key, x in data.items()
    ]
    return [f"{variable} = {{", *items, "}"] if items else [f"{variable} = {{}}"]
