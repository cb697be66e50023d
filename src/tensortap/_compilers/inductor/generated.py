"""Each step's share of the code that Inductor wrote for a graph."""

from __future__ import annotations

import ast
import functools
import re
import textwrap
from collections.abc import Iterator, Sequence

from tensortap._compilers.inductor.runtime import report_step
from tensortap._core.records import Generated

_BOOKKEEPING = re.compile(
    r"assert_\w+|empty_strided\w*|reinterpret_tensor|alloc_from_pool|copy_\w*misaligned"
    r"|get_raw_stream|[\w.]+\.set_device|args\.clear"
)


class WrapperCode:
    """The module that launches a graph's kernels. It is parsed only if a step's code is wanted."""

    def __init__(self, text: str) -> None:
        self._text = text

    def of_step(self, index: int) -> Iterator[Generated]:
        """The kernels that a step launches, and then its lines of the wrapper."""
        launches, definitions = self._parsed
        found: dict[str, ast.stmt] = {}
        pending = list(launches.get(index, ()))
        for node in pending:  # a subgraph is a function that launches kernels in turn
            for name in (x.id for x in ast.walk(node) if isinstance(x, ast.Name)):
                if name in definitions and name not in found:
                    found[name] = definitions[name]
                    pending.append(definitions[name])
        for name, definition in found.items():
            yield Generated(name, self._source_of(definition))
        if launches.get(index):
            yield Generated("The call", "\n".join(map(ast.unparse, launches[index])))

    @functools.cached_property
    def _parsed(self) -> tuple[dict[int, list[ast.stmt]], dict[str, ast.stmt]]:
        module, launches, definitions = ast.parse(self._text), {}, dict[str, ast.stmt]()
        for node in module.body:
            if isinstance(node, ast.FunctionDef):
                definitions[node.name] = node
            elif isinstance(node, ast.Assign) and _callee(node).startswith("async_compile."):
                definitions[ast.unparse(node.targets[0])] = node
        for function in (x for x in ast.walk(module) if isinstance(x, ast.FunctionDef)):
            since: list[ast.stmt] = []
            for node in _flat(function.body):
                callee = _callee(node)
                if callee == report_step.__name__:
                    launches[node.value.args[0].value], since = since, []  # type: ignore[attr-defined]
                elif _has_call(node) and not _BOOKKEEPING.fullmatch(callee):
                    since.append(node)
        return launches, definitions

    @staticmethod
    def _source_of(definition: ast.stmt) -> str:
        """A kernel is handed to its compiler as a string of several lines."""
        texts = (x.value for x in ast.walk(definition) if isinstance(x, ast.Constant))
        source = next((x for x in texts if isinstance(x, str) and "\n" in x), None)
        is_kernel = source and isinstance(definition, ast.Assign)
        return textwrap.dedent(str(source)).strip() if is_kernel else ast.unparse(definition)


def _flat(body: Sequence[ast.stmt]) -> Iterator[ast.stmt]:
    """On a GPU, the launches are inside a guard of the device."""
    for node in body:
        yield from _flat(node.body) if isinstance(node, ast.With) else [node]


def _callee(node: ast.stmt) -> str:
    value = getattr(node, "value", None)
    return ast.unparse(value.func) if isinstance(value, ast.Call) else ""


def _has_call(node: ast.stmt) -> bool:
    return any(isinstance(x, ast.Call) for x in ast.walk(node))
