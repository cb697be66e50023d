"""Fragments of the model's own Python, for faults that are gone from any graph that is captured."""

from __future__ import annotations

import ast
import contextlib
import copy
import functools
import sys
import types
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

import torch

from tensortap._compilers.dynamo.fragments.definitions import globals_for, names_in
from tensortap._compilers.dynamo.fragments.runner import (
    RESERVED,
    FragmentRunner,
    PythonFragment,
    PythonFragments,
)
from tensortap._compilers.dynamo.history import History
from tensortap._core import lines
from tensortap._core.errors import Error, first_line, reworded
from tensortap._core.findings import Finding
from tensortap._core.graph import Operation
from tensortap._core.lines import syntax_tree
from tensortap._core.records import Line
from tensortap._models.pytorch import code, rewrite
from tensortap._models.pytorch.model import TorchModel

_MOST_FUNCTIONS = 3


class StatementFragments(PythonFragments):
    """The `Fragments` of one function, whose operations are its top-level statements."""

    def __init__(
        self,
        history: History,
        file: str,
        line: int,
        blamed: Sequence[Line],
        runner: FragmentRunner,
    ) -> None:
        module = syntax_tree(file)
        located = rewrite.locate(Line(file, line), module)
        if module is None or located is None:
            raise Error(f"The source of {Line(file, line)} cannot be read.")
        self._history, self._file, self._module, self._runner = history, file, module, runner
        self._function = located[0]
        body = self._function.body[ast.get_docstring(self._function) is not None :]
        self._declarations = [node for node in body if isinstance(node, ast.Global)]
        self._statements: dict[Operation, ast.stmt] = {}
        latest: dict[str, str] = {}
        for node in (node for node in body if node not in self._declarations):
            inputs = tuple(latest.get(name, name) for name in names_in(node, ast.Load))
            latest.update((name, f"{name}@{node.lineno}") for name in names_in(node, ast.Store))
            outputs = tuple(latest[name] for name in names_in(node, ast.Store))
            self._statements[_as_operation(node, file, inputs, outputs)] = node
        self.operations = tuple(self._statements)
        held = (
            op
            for place in blamed
            for op, node in self._statements.items()
            if place.file == file and rewrite.holds(node, place.line)
        )
        self.suspects = tuple(dict.fromkeys(held))

    def _fragment(self, operations: Sequence[Operation]) -> PythonFragment:
        statements = self._with_definitions(operations)
        first_reader: dict[str, ast.stmt] = {}
        assigned: list[str] = []
        for node in statements:
            first_reader.update(
                (name, node)
                for name in names_in(node, ast.Load)
                if name not in assigned and name not in first_reader
            )
            assigned.extend(names_in(node, ast.Store))
        inputs, earlier = self._variables(self._history.model, first_reader, statements), []
        for call in self._history.earlier:
            with call.revisited():
                then = self._variables(call.model, first_reader, statements)
            earlier += [[then[name] for name in inputs]] if then.keys() == inputs.keys() else []
        if clash := set(inputs) & set(RESERVED):
            raise Error(f"The variable {clash.pop()} would clash with the script's own.")
        body = [ast.unparse(node) for node in (*self._declarations, *statements)]
        if isinstance(statements[-1], ast.Return) and statements[-1].value:
            body[-1] = f"return ({ast.unparse(statements[-1].value)},)"
        else:
            body.append(f"return {code.tuple_of(names_in(statements[-1], ast.Store))}")
        lines = "\n".join(body).splitlines()
        function = "\n    ".join([f"def model({', '.join(inputs)}):", *lines])
        imports, definitions = globals_for(ast.parse(function), self._module)
        if any("torch.library" in text or "custom_op(" in text for text in definitions):
            raise Error("Running it would register a custom operator a second time.")
        imports = list(dict.fromkeys([*imports, "import torch"]))
        return PythonFragment(imports, [*definitions, function], inputs, earlier=earlier)

    def inside(self, operations: Sequence[Operation]) -> Iterator[StatementFragments]:
        callers = {line for op in operations for line in op.lines}
        for line in _functions_called(self._history.model, callers):
            if not any(line in op.lines for op in self.operations):  # or it calls itself
                yield StatementFragments(self._history, line.file, line.line, (), self._runner)

    def _with_definitions(self, operations: Sequence[Operation]) -> list[ast.stmt]:
        """The statements, and the local functions and classes they use: those cannot be saved."""
        needed = {name for op in operations for name in op.inputs}
        chosen = []
        for op, node in reversed(self._statements.items()):
            if op in operations or (_is_definition(node) and needed.intersection(op.outputs)):
                needed.update(op.inputs)
                chosen.append(node)
        return chosen[::-1]

    def _variables(
        self,
        model: TorchModel,
        first_reader: Mapping[str, ast.stmt],
        statements: Sequence[ast.stmt],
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
                is_due = name not in found and rewrite.holds(reader, frame.f_lineno)
                if is_due and name in frame.f_locals:
                    value = frame.f_locals[name]
                    found[name] = _copied(_stand_in(value, fields) if name == "self" else value)
            return on_line

        def on_call(frame: types.FrameType, event: str, argument: Any) -> Any:
            place = frame.f_code.co_filename, frame.f_code.co_name
            return on_line if place == (self._file, self._function.name) else None

        model.reference(around=[_tracing(on_call)])
        return found


def of_finding(
    history: History, finding: Finding, runner: FragmentRunner
) -> Iterator[StatementFragments]:
    """The fragments of each function of the user's that the finding points into."""
    blamed = [line for line in finding.all_lines if lines.is_users(line.file)]
    starts = _functions_called(history.model, {None}) if finding.crash and not blamed else blamed
    located = ((line, rewrite.locate(line)) for line in starts)
    functions = {(line.file, at[0].lineno): line for line, at in located if at}
    for line in list(functions.values())[:_MOST_FUNCTIONS]:
        yield StatementFragments(history, line.file, line.line, blamed, runner)


def _functions_called(model: TorchModel, callers: Container[Line | None]) -> list[Line]:
    """The first line that runs in each function of the user's that one of these lines calls.

    None stands for the caller of the model.
    """
    found: dict[types.CodeType, Line] = {}
    stack: list[types.FrameType] = []

    def on_line(frame: types.FrameType, event: str, argument: Any) -> Any:
        caller = Line(stack[-2].f_code.co_filename, stack[-2].f_lineno) if stack[1:] else None
        if event == "line" and caller in callers:
            found.setdefault(frame.f_code, Line(frame.f_code.co_filename, frame.f_lineno))
        if event == "return":
            stack.pop()
        return on_line

    def on_call(frame: types.FrameType, event: str, argument: Any) -> Any:
        if not lines.is_users(frame.f_code.co_filename) or frame.f_code.co_name.startswith("<"):
            return None
        stack.append(frame)
        return on_line

    model.reference(around=[_tracing(on_call)])
    return list(filter(rewrite.locate, found.values()))[:_MOST_FUNCTIONS]


def _is_definition(node: ast.stmt) -> bool:
    defined = node.value if isinstance(node, ast.Assign) else node
    return isinstance(defined, ast.FunctionDef | ast.ClassDef | ast.Lambda)


def _as_operation(
    node: ast.stmt, file: str, inputs: tuple[str, ...], outputs: tuple[str, ...]
) -> Operation:
    calls = (ast.unparse(x.func) for x in ast.walk(node) if isinstance(x, ast.Call))
    # The head of a loop or of a function is not what goes wrong in it.
    simple = (x.lineno for x in ast.walk(node) if isinstance(x, rewrite.SIMPLE_STATEMENTS))
    numbers = [*sorted(simple), *range(node.lineno, (node.end_lineno or node.lineno) + 1)]
    span = tuple(Line(file, number) for number in dict.fromkeys(numbers))
    code = functools.partial(ast.unparse, node)
    kind = next(calls, "a statement")
    return Operation(kind, inputs, outputs, lambda x, _: x, code, span, internal=True)


@contextlib.contextmanager
def _tracing(function: Any) -> Iterator[None]:
    previous = sys.gettrace()
    sys.settrace(function)
    try:
        yield
    finally:
        sys.settrace(previous)


def _stand_in(owner: Any, fields: set[str]) -> torch.nn.Module:
    """A bare module with just the fields that are used, so that the user's class is not needed."""
    module = torch.nn.Module()
    for name in sorted(fields):
        if hasattr(owner, name):
            setattr(module, name, getattr(owner, name))
    return module


def _copied(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return copy.deepcopy(value.detach()).requires_grad_(value.requires_grad)
    with reworded(lambda error: Error(f"A variable cannot be copied: {first_line(error)}")):
        return copy.deepcopy(value)
