"""Cutting some bindings out of a Relax module, as a module of their own."""

from __future__ import annotations

import functools
import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensortap._compilers.tvm import support
from tensortap._compilers.tvm.assembly import assemble
from tensortap._compilers.tvm.bindings import Bindings
from tensortap._compilers.tvm.builder import Builder
from tensortap._core import arrays
from tensortap._core.errors import Error
from tensortap._core.experiments import Code
from tensortap._core.graph import Operation, outside_inputs
from tensortap._core.model import Fragment
from tensortap._core.records import Value
from tensortap._core.replay import Replay, replay
from tensortap._core.subject import Call
from tensortap._core.text import printable

RUN = '[x.numpy() for x in vm["main"](*[tvm.runtime.tensor(x, device) for x in feed.values()])]'
_IMPORTS = (
    *("from pathlib import Path", "from typing import TypeVar", "import numpy as np"),
    "from tvm.script import ir as I, relax as R, tirx as T",
)


class ModuleCutter:
    """A cutter of fragments out of one module, for one call. `builder` compiles the reference."""

    def __init__(self, bindings: Bindings, inputs: Mapping[str, Value], builder: Builder) -> None:
        self.operations = [op for op in bindings.statements if op.nature != "opaque"]
        self._bindings, self._inputs, self._builder = bindings, inputs, builder

    @functools.cached_property
    def _reference(self) -> Replay:
        return replay(self.operations, {**self._bindings.constants, **self._inputs}, {})

    def _assembled(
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

    def cut(self, operations: Sequence[Operation]) -> Fragment:
        module, arguments, outputs = self._assembled(operations, self._bindings.constants)
        values = self._reference.values
        given = {name: values[name] for name in outside_inputs(operations)}
        code = functools.partial(self._code, operations)
        return Fragment(
            module, Call((*arguments.values(),)), given, {x: values[x] for x in outputs}, code
        )

    def _code(self, operations: Sequence[Operation], running: Code) -> Code:
        # TVMScript spells out only scalars, so the other constants are bound afterwards.
        constants = self._bindings.constants
        scalars = {name: value for name, value in constants.items() if value.ndim == 0}
        module, arguments, _ = self._assembled(operations, scalars)
        if not all(map(arrays.is_array, arguments.values())):
            raise Error("the smallest failing part takes something that is not a tensor")
        data = {f"x{i}": value for i, value in enumerate(arguments.values())}
        weights = [key for key, name in zip(data, arguments, strict=True) if name in constants]
        body = [
            "",
            *(line for line in module.script().splitlines() if line and line[0] != "#"),
            *("", ""),
            'data = np.load(Path(__file__).with_suffix(".data.npz"))',
            *_loading("weights", {key: data[key] for key in weights}),
            *_loading("feed", {key: x for key, x in data.items() if key not in weights}),
            'mod = relax.transform.BindParams("main", weights)(Module)',
            "",
        ]
        reference = Code(["", *self._builder.code(), f"expected = {RUN}"])
        return Code(body, _IMPORTS, data={".data.npz": _stored(data)}) + running + reference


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
