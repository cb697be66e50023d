"""Pieces of the model's own Python, for faults that are gone from any graph that is captured."""

from __future__ import annotations

import ast
import contextlib
import copy
import pickle
import sys
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from tensortap._backends.dynamo.pieces.piece import RESERVED, Bench, Piece
from tensortap._backends.pytorch import script, source
from tensortap._backends.pytorch.model import TorchModel
from tensortap._core import lines
from tensortap._core.errors import Error, first_line
from tensortap._core.findings import Finding, Mismatch
from tensortap._core.graph import Operation
from tensortap._core.records import Line
from tensortap._core.subject import Script

_MOST_FUNCTIONS = 3
_STANDS_ALONE = {"torch", "numpy", *sys.stdlib_module_names}


class StatementPieces:
    """The `Fragments` of one function, whose operations are its top-level statements."""

    def __init__(
        self, model: TorchModel, file: str, line: int, blamed: Sequence[Line], bench: Bench
    ) -> None:
        module = source.parse(file)
        located = source.locate(Line(file, line), module)
        if module is None or located is None:
            raise Error(f"The source of {Line(file, line)} cannot be read.")
        self._model, self._file, self._module, self._bench = model, file, module, bench
        self._function = located[0]
        body = self._function.body[ast.get_docstring(self._function) is not None :]
        self._declarations = [node for node in body if isinstance(node, ast.Global)]
        self._statements: dict[Operation, ast.stmt] = {}
        latest: dict[str, str] = {}
        for node in (node for node in body if node not in self._declarations):
            inputs = tuple(latest.get(name, name) for name in _names(node, ast.Load))
            latest.update((name, f"{name}@{node.lineno}") for name in _names(node, ast.Store))
            outputs = tuple(latest[name] for name in _names(node, ast.Store))
            operation = Operation("statement", inputs, outputs, lambda x, _: x, str, internal=True)
            self._statements[operation] = node
        self.operations = tuple(self._statements)
        held = (
            op
            for place in blamed
            for op, node in self._statements.items()
            if place.file == file and source.holds(node, place.line)
        )
        self.suspects = tuple(dict.fromkeys(held))

    def probe(self, operations: Sequence[Operation]) -> Mismatch | None:
        return self._bench.probe(self._piece(operations))

    def script(self, operations: Sequence[Operation], mismatch: Mismatch) -> Script:
        return self._bench.script(self._piece(operations))

    def _piece(self, operations: Sequence[Operation]) -> Piece:
        statements = [self._statements[op] for op in operations]
        first_reader: dict[str, ast.stmt] = {}
        assigned: list[str] = []
        for node in statements:
            first_reader.update(
                (name, node)
                for name in _names(node, ast.Load)
                if name not in assigned and name not in first_reader
            )
            assigned.extend(_names(node, ast.Store))
        inputs = self._variables(first_reader, statements)
        if clash := set(inputs) & set(RESERVED):
            raise Error(f"The variable {clash.pop()} would clash with the script's own.")
        body = [ast.unparse(node) for node in (*self._declarations, *statements)]
        if isinstance(statements[-1], ast.Return) and statements[-1].value:
            body[-1] = f"return ({ast.unparse(statements[-1].value)},)"
        else:
            body.append(f"return {script.tuple_of(_names(statements[-1], ast.Store))}")
        lines = "\n".join(body).splitlines()
        function = "\n    ".join([f"def model({', '.join(inputs)}):", *lines])
        imports, definitions = _globals_for(ast.parse(function), self._module)
        imports = list(dict.fromkeys(["", *imports, "import torch"]))
        return Piece(imports, "\n\n\n".join([*definitions, function]), inputs, weights_only=False)

    def _variables(
        self, first_reader: Mapping[str, ast.stmt], statements: Sequence[ast.stmt]
    ) -> dict[str, Any]:
        """Copies of the local variables, each as it is when eager reaches its first reader."""
        found: dict[str, Any] = {}
        fields = {
            node.attr
            for statement in statements
            for node in ast.walk(statement)
            if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self"
        }

        def on_line(frame: types.FrameType, event: str, argument: Any) -> Any:
            for name, reader in first_reader.items():
                is_due = name not in found and source.holds(reader, frame.f_lineno)
                if is_due and name in frame.f_locals:
                    value = frame.f_locals[name]
                    found[name] = _portable(_stand_in(value, fields) if name == "self" else value)
            return on_line

        def on_call(frame: types.FrameType, event: str, argument: Any) -> Any:
            place = frame.f_code.co_filename, frame.f_code.co_name
            return on_line if place == (self._file, self._function.name) else None

        self._model.reference(around=_tracing(on_call))
        return found


def of_finding(model: TorchModel, finding: Finding, bench: Bench) -> Iterator[StatementPieces]:
    """The pieces of each function of the user's that the finding points into."""
    stacks = [*((line,) for line in finding.lines), *(op.lines for op in finding.suspects)]
    blamed = [line for line in lines.merge(stacks) if lines.is_users(line.file)]
    located = ((line, source.locate(line)) for line in blamed)
    functions = {(line.file, at[0].lineno): line for line, at in located if at}
    for line in list(functions.values())[:_MOST_FUNCTIONS]:
        yield StatementPieces(model, line.file, line.line, blamed, bench)


@contextlib.contextmanager
def _tracing(function: Any) -> Iterator[None]:
    previous = sys.gettrace()
    sys.settrace(function)
    try:
        yield
    finally:
        sys.settrace(previous)


def _names(tree: ast.AST, context: type[ast.expr_context]) -> list[str]:
    found = [x.id for x in ast.walk(tree) if isinstance(x, ast.Name) and isinstance(x.ctx, context)]
    if context is ast.Load:
        updated = (x.target for x in ast.walk(tree) if isinstance(x, ast.AugAssign))
        found.extend(x.id for x in updated if isinstance(x, ast.Name))
    return list(dict.fromkeys(found))


def _stand_in(owner: Any, fields: set[str]) -> torch.nn.Module:
    """A bare module with just the fields that are used, so that the user's class is not needed."""
    module = torch.nn.Module()
    for name in sorted(fields):
        if hasattr(owner, name):
            setattr(module, name, getattr(owner, name))
    return module


def _portable(value: Any) -> Any:
    """A copy of a value that a script can load without the user's files."""
    if isinstance(value, torch.Tensor):
        return copy.deepcopy(value.detach()).requires_grad_(value.requires_grad)

    class Inspector(pickle.Pickler):
        def reducer_override(self, part: Any) -> Any:
            is_global = isinstance(part, type | types.FunctionType)
            if is_global and part.__module__.partition(".")[0] not in _STANDS_ALONE:
                raise Error(f"It needs {part.__qualname__} from {part.__module__}.")
            return (int, ()) if isinstance(part, torch.Tensor) else NotImplemented

    try:
        Inspector(types.SimpleNamespace(write=len)).dump(value)
        return copy.deepcopy(value)
    except Exception as error:
        raise Error(f"A variable cannot be saved with a script: {first_line(error)}") from error


def _globals_for(tree: ast.AST, module: ast.Module) -> tuple[list[str], list[str]]:
    """The imports and the other top-level statements of a module that some code of it needs."""
    needed, used = _free_names(tree), []
    while more := [node for node in module.body if node not in used and _binds(node) & needed]:
        used.extend(more)
        needed.update(name for node in more for name in _free_names(node))
    imports, definitions = [], []
    for node in sorted(used, key=lambda node: node.lineno):
        if isinstance(node, ast.Import | ast.ImportFrom):
            home = getattr(node, "module", None) or node.names[0].name
            if home.partition(".")[0] not in _STANDS_ALONE or getattr(node, "level", 0):
                raise Error(f"It needs the module {home}.")
            imports.append(ast.unparse(node))
        else:
            definitions.append(ast.unparse(node))
    return imports, definitions


def _free_names(tree: ast.AST) -> set[str]:
    parameters = {node.arg for node in ast.walk(tree) if isinstance(node, ast.arg)}
    declared = {name for x in ast.walk(tree) if isinstance(x, ast.Global) for name in x.names}
    return set(_names(tree, ast.Load)) - parameters - (set(_names(tree, ast.Store)) - declared)


def _binds(node: ast.stmt) -> set[str]:
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return {node.name}
    if isinstance(node, ast.Import | ast.ImportFrom):
        return {alias.asname or alias.name.partition(".")[0] for alias in node.names}
    return set(_names(node, ast.Store)) if isinstance(node, ast.Assign | ast.AnnAssign) else set()
