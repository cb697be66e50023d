"""Fragments of a graph that Dynamo captured."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.utils import _pytree as pytree

from tensortap._compilers.dynamo import redirect
from tensortap._compilers.dynamo.captured import Captured
from tensortap._compilers.dynamo.compiled import run_once
from tensortap._compilers.dynamo.fragments.definitions import custom_operators
from tensortap._compilers.dynamo.fragments.runner import (
    RESERVED,
    FragmentRunner,
    PythonFragment,
    PythonFragments,
)
from tensortap._compilers.dynamo.history import History, is_replaying
from tensortap._core.errors import Error
from tensortap._core.findings import Finding
from tensortap._core.graph import Operation
from tensortap._core.observer import Stop
from tensortap._models.pytorch import code
from tensortap._models.pytorch.evaluation import example_of
from tensortap._models.pytorch.failures import explained
from tensortap._models.pytorch.generators import RandomState
from tensortap._models.pytorch.interpreter import OnNode, interpret
from tensortap._models.pytorch.state import Copier
from tensortap._models.pytorch.translation import Translation

_MOST_TO_KEEP = 32  # suspects, whose inputs stay in memory during the search
_OPERATORS = {
    operator.add: "{} + {}",
    operator.sub: "{} - {}",
    operator.mul: "{} * {}",
    operator.truediv: "{} / {}",
    operator.floordiv: "{} // {}",
    operator.mod: "{} % {}",
    operator.matmul: "{} @ {}",
    operator.getitem: "{}[{}]",
}


class GraphFragments(PythonFragments):
    """The `Fragments` of one captured graph, on copies of the arguments of its first run."""

    def __init__(
        self,
        captured: Captured,
        arguments: Callable[[], Sequence[Any]],
        finding: Finding,
        runner: FragmentRunner,
    ) -> None:
        self._captured = captured
        self._arguments = arguments
        translation = Translation(captured.module.graph, captured.labelling(), follow_writes=False)
        self._nodes = {op: node for op, node in translation.nodes.items() if node.op != "get_attr"}
        self.operations = tuple(self._nodes)
        at_line = [op for op in reversed(self.operations) if set(op.lines) & set(finding.lines)]
        self.suspects = (
            at_line if finding.crash else _counterparts(finding.suspects, self.operations)
        )
        # Otherwise only what nothing in the fragment reads is returned, since outputs undo fusion.
        self.returns_all_that_is_used = False
        is_dynamic = any(isinstance(example_of(node), torch.SymInt) for node in captured.inputs)
        keywords = {**runner.keywords, "dynamic": True} if is_dynamic else runner.keywords
        self._runner = dataclasses.replace(runner, keywords=keywords)

    def _fragment(self, operations: Sequence[Operation]) -> PythonFragment:
        nodes = [self._nodes[op] for op in operations]
        chosen, names = set(nodes), code.Identifiers(RESERVED)

        def name(node: Node) -> str:
            return names[self._captured.name(node)]

        def is_result(node: Node) -> bool:
            inside = [user in chosen for user in node.users]
            is_end = not any(inside) or (self.returns_all_that_is_used and not all(inside))
            return is_end and _has_tensor(example_of(node))

        values = self._values_read_by(nodes)
        graphs = {node: x for node, x in values.items() if isinstance(x, torch.fx.GraphModule)}
        inputs = {name(node): x for node, x in values.items() if node not in graphs}
        returned = [
            name(node) if isinstance(example_of(node), torch.Tensor) else f"*{name(node)}"
            for node in filter(is_result, nodes)
        ]
        body = [*(_statement(node, name) for node in nodes), f"return {code.tuple_of(returned)}"]
        functions = [_function_of(name(node), module) for node, module in graphs.items()]
        definitions = [*functions, _function("model", list(inputs), body)]
        modules = [x for x in ("math", "operator") if f"{x}." in "".join(definitions)]
        imports = [f"import {module}" for module in [*modules, "torch"]]
        preamble = functools.partial(custom_operators, [node.target for node in nodes])
        return PythonFragment(imports, definitions, inputs, preamble)

    def _values_read_by(self, nodes: Sequence[Node]) -> dict[Node, Any]:
        """What the nodes read from outside, as it is when the first of them reads it."""
        chosen = set(nodes)
        first_reader: dict[Node, Node] = {}
        for node in nodes:
            for source in node.all_input_nodes:
                if source not in chosen:
                    first_reader.setdefault(source, node)
        copier = Copier()
        if first_reader.keys() <= self._read_by_suspects.keys():
            return {source: copier.tree(self._read_by_suspects[source]) for source in first_reader}
        live: dict[Node, Any] = {}
        values: dict[Node, Any] = {}

        def on_node(node: Node, value: Any) -> None:
            if node in first_reader:
                live[node] = value
            for source in node.next.all_input_nodes:
                if first_reader.get(source) is node.next:
                    values[source] = copier.tree(live.pop(source))
            if len(values) == len(first_reader):
                raise Stop

        self._run(on_node)
        return values

    @functools.cached_property
    def _read_by_suspects(self) -> dict[Node, Any]:
        """What most fragments read, from one run. Empty if that run may have written to it."""
        readers = {self._nodes[op] for op in self.suspects[:_MOST_TO_KEEP]}
        sources = {source for node in readers for source in node.all_input_nodes}
        values: dict[Node, Any] = {}
        versions: list[tuple[torch.Tensor, int | None]] = []

        def on_node(node: Node, value: Any) -> None:
            if node in sources:
                values[node] = value
                tensors = (x for x in pytree.tree_leaves(value) if isinstance(x, torch.Tensor))
                versions.extend((x, None if x.is_inference() else x._version) for x in tensors)
            readers.discard(node.next)
            if not readers:
                raise Stop

        self._run(on_node)
        if any(version is None or version != x._version for x, version in versions):
            return {}
        copier = Copier()
        return {node: copier.tree(value) for node, value in values.items()}

    def _run(self, on_node: OnNode) -> None:
        random_state = RandomState()
        with contextlib.suppress(Stop), explained("fails"), contextlib.ExitStack() as stack:
            stack.callback(random_state.restore)
            stack.enter_context(torch.set_grad_enabled(self._runner.backward))
            interpret(self._captured.module.graph, self._arguments(), on_node)


def of_finding(
    history: History, finding: Finding, runner: FragmentRunner
) -> Iterator[GraphFragments]:
    """The fragments of the graph that holds the finding's likeliest suspect."""
    found: list[tuple[Captured, Any]] = []
    model = history.model

    def copied(arguments: Sequence[Any]) -> Any:
        return Copier(model.constant).tree(arguments)

    def backend(module: torch.fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        captured = Captured(module, model.function)

        def run(*arguments: Any) -> Any:
            if not is_replaying.get() and all(captured is not seen for seen, _ in found):
                found.append((captured, functools.partial(copied, copied(arguments))))
            with redirect.suspended():
                return module(*arguments)

        return run

    run_once(history, runner.keywords, lambda _: backend)
    candidates = [
        GraphFragments(captured, arguments, finding, runner) for captured, arguments in found
    ]
    if finding.crash or (finding.stage == "codegen" and not finding.suspects):
        # It may be in any graph, if its line is not known.
        yield from sorted(candidates, key=lambda fragments: not fragments.suspects)
        return
    # A kernel's last operation may be the compiler's own. Otherwise the culprit is not in a graph.
    for suspect in finding.suspects[: None if finding.stage == "codegen" else 1]:
        holders = (x for x in candidates if _counterparts([suspect], x.operations))
        if fragments := next(holders, None):
            yield fragments
            if finding.stage == "codegen":
                fragments = copy.copy(fragments)
                fragments.returns_all_that_is_used = True
                yield fragments
            return


def _counterparts(suspects: Sequence[Operation], captured: Sequence[Operation]) -> list[Operation]:
    """The captured operations that suspects from a later stage came from."""
    found: list[Operation] = []
    for suspect in suspects:
        stack = set(suspect.lines)
        same_place = [op for op in reversed(captured) if op.lines and set(op.lines) <= stack]
        in_module = [op for op in same_place if op.module == suspect.module] or same_place
        # The values of a kernel are named after the captured ones.
        stems = {name.partition(".")[0].partition("[")[0] for name in suspect.outputs}
        named = [op for op in in_module if stems & {name.partition("[")[0] for name in op.outputs}]
        found.extend(named if named and suspect.inputs else in_module)
    return list(dict.fromkeys(found))


def _has_tensor(example: Any) -> bool:
    return any(isinstance(leaf, torch.Tensor) for leaf in pytree.tree_leaves(example))


def _statement(node: Node, name: Callable[[Node], str]) -> str:
    if node.op == "call_module" or node.op == "get_attr":
        raise Error(f"{code.kind_of(node)} cannot be written as Python.")
    operands = [code.literal(argument, name) for argument in node.args]
    if node.target in (operator.getitem, operator.setitem):
        operands[1] = _subscript(node.args[1], name)
    if node.target is operator.setitem:
        return "{}[{}] = {}".format(*operands)
    if node.op == "call_function" and node.target in _OPERATORS:
        expression = _OPERATORS[node.target].format(*operands)
    else:
        expression = code.expression(node, name, code.public_name)
    yields = node.users or example_of(node) is not None
    return f"{name(node)} = {expression}" if yields else expression


def _subscript(index: Any, name: Callable[[Node], str]) -> str:
    if isinstance(index, tuple) and len(index) > 1:
        return ", ".join(_subscript(part, name) for part in index)
    if not isinstance(index, slice):
        return code.literal(index, name)
    bounds = (index.start, index.stop, index.step)
    return ":".join("" if x is None else code.literal(x, name) for x in bounds).removesuffix(":")


def _function_of(title: str, module: torch.fx.GraphModule) -> str:
    """The branch of a `cond`, or the like."""
    names = code.Identifiers()
    *nodes, output = module.graph.nodes

    def name(node: Node) -> str:
        return names[node.name]

    parameters = [name(node) for node in nodes if node.op == "placeholder"]
    body = [_statement(node, name) for node in nodes if node.op != "placeholder"]
    return _function(title, parameters, [*body, f"return {code.literal(output.args[0], name)}"])


def _function(title: str, parameters: Sequence[str], body: Sequence[str]) -> str:
    return "\n    ".join([f"def {title}({', '.join(parameters)}):", *body])
