"""Fragments of a graph that Dynamo captured."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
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
from tensortap._core import arrays
from tensortap._core.experiments import Change, Fragments
from tensortap._core.findings import Finding
from tensortap._core.graph import Operation
from tensortap._core.observer import Stop
from tensortap._models.pytorch import code, script
from tensortap._models.pytorch.code import Namer
from tensortap._models.pytorch.evaluation import example_of, execute
from tensortap._models.pytorch.failures import explained
from tensortap._models.pytorch.generators import RandomState
from tensortap._models.pytorch.interpreter import OnNode, interpret
from tensortap._models.pytorch.state import Copier
from tensortap._models.pytorch.translation import Translation

_MOST_TO_KEEP = 32  # suspects, whose inputs stay in memory during the search
_SHAPING = {"axis", "device", "dim", "keepdim"}  # keywords that another model cannot do without
_AS_BRANCH = "return torch.cond(is_taken, *[lambda: branch({})] * 2, ())"

# Gives the expression of a node, from the names of the others.
Respell = Callable[[Namer], str]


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
        self._finding = finding
        translation = Translation(captured.module.graph, captured.labelling(), follow_writes=False)
        self.nodes = {op: node for op, node in translation.nodes.items() if node.op != "get_attr"}
        self.operations = tuple(self.nodes)
        at_line = [op for op in reversed(self.operations) if set(op.lines) & set(finding.lines)]
        self.suspects = (
            at_line if finding.crash else _counterparts(finding.suspects, self.operations)
        )
        # Otherwise only what nothing in the fragment reads is returned, since outputs undo fusion.
        self.returns_all_that_is_used = False
        self.is_branch = False  # its fragments are compiled as the branches of a `cond`
        is_dynamic = any(isinstance(example_of(node), torch.SymInt) for node in captured.inputs)
        keywords = {**runner.keywords, "dynamic": True} if is_dynamic else runner.keywords
        self._runner = dataclasses.replace(runner, keywords=keywords)

    def with_all_outputs(self) -> GraphFragments:
        other = copy.copy(self)
        other.returns_all_that_is_used = True
        return other

    @property
    def has_more_outputs(self) -> bool:
        """Whether the whole graph returns a value that it also reads."""
        returned = self._captured.module.graph.output_node().all_input_nodes
        return any(len(node.users) > 1 for node in returned)

    def _fragment(
        self,
        operations: Sequence[Operation],
        respelled: Mapping[Node, Respell] | None = None,
        changed: Mapping[Node, Any] | None = None,
    ) -> PythonFragment:
        """`changed` has values to read in place of the model's."""
        nodes = [self.nodes[op] for op in operations]
        chosen, names = set(nodes), code.Identifiers([*RESERVED, "branch", "is_taken"])

        def name(node: Node) -> str:
            # Dynamo fails on a global that has the name which it gives to a graph.
            return names[self._captured.name(node) + "_body" * (node.op == "get_attr")]

        def is_result(node: Node) -> bool:
            inside = [user in chosen for user in node.users]
            is_end = not any(inside) or (self.returns_all_that_is_used and not all(inside))
            return is_end and _has_tensor(example_of(node))

        values = {**self._values_read_by(nodes), **(changed or {})}
        graphs = {node: x for node, x in values.items() if isinstance(x, torch.fx.GraphModule)}
        inputs = {name(node): x for node, x in values.items() if node not in graphs}
        returned = [
            name(node) if isinstance(example_of(node), torch.Tensor) else f"*{name(node)}"
            for node in filter(is_result, nodes)
        ]
        spelled = {node: respell(name) for node, respell in (respelled or {}).items()}
        body = [script.statement(node, name, spelled.get(node)) for node in nodes]
        body.append(f"return {code.tuple_of(returned)}")
        functions = [script.function_of(name(node), module) for node, module in graphs.items()]
        if self.is_branch:
            functions.append(script.function("branch", list(inputs), body))
            body = [_AS_BRANCH.format(", ".join(inputs))]
            inputs["is_taken"] = torch.tensor(True)
        definitions = [*functions, script.function("model", list(inputs), body)]
        modules = [x for x in ("math", "operator") if f"{x}." in "".join(definitions)]
        imports = [f"import {module}" for module in [*modules, "torch"]]
        preamble = functools.partial(custom_operators, [node.target for node in nodes])
        return PythonFragment(imports, definitions, inputs, preamble)

    def inside(self, operations: Sequence[Operation]) -> Iterator[Fragments]:
        for node in (self.nodes[op] for op in reversed(operations)):
            for source in (x for x in node.all_input_nodes if x.op == "get_attr"):
                if isinstance(module := execute(source, {}), torch.fx.GraphModule):
                    captured = Captured(module)
                    captured.paths = self._captured.paths
                    arguments = functools.partial(self._passed_by, node, captured.inputs)
                    yield (
                        alone := GraphFragments(captured, arguments, self._finding, self._runner)
                    )
                    as_branch = copy.copy(alone)
                    as_branch.is_branch = True
                    yield as_branch

    def _passed_by(self, node: Node, parameters: Sequence[Node]) -> list[Any]:
        """The last arguments of a call are those of its graph, or a scan's are their first rows."""
        values = self._values_read_by([node])
        given = pytree.tree_leaves(torch.fx.map_arg(node.args, values.get))[-len(parameters) :]
        pairs = zip(given, map(example_of, parameters), strict=False)
        return [x[0] if getattr(x, "ndim", 0) > getattr(y, "ndim", 0) else x for x, y in pairs]

    def changes(self, operations: Sequence[Operation]) -> Iterator[Change]:
        """An operand that is made an ordinary one, and then a keyword that is left out."""

        def change(op: Operation, text: str, **how: Any) -> Change:
            return Change(
                op, text, lambda: not self._runner.probe(self._fragment(operations, **how))
            )

        nodes = {op: self.nodes[op] for op in operations}
        values = self._values_read_by(list(nodes.values()))
        for op, node in nodes.items():
            for source in (x for x in node.all_input_nodes if torch.is_tensor(values.get(x))):
                value, shown = values[source], self._captured.name(source)
                if value.ndim == 0 and len(node.all_input_nodes) > 1:
                    respell = functools.partial(_with_number, node, source, value.item())
                    yield change(op, f"{shown} is a Python number", respelled={node: respell})
                elif value.layout == torch.strided and not value.is_contiguous():
                    dense = value.detach().contiguous().requires_grad_(value.requires_grad)
                    yield change(op, f"{shown} is contiguous", changed={source: dense})
        for op, node in nodes.items():
            for key in (x for x in node.kwargs if x not in _SHAPING):
                respell = functools.partial(_without_keyword, node, key)
                yield change(op, f"{op.kind} is not given its {key}", respelled={node: respell})

    def fails_with_another(self, op: Operation, operations: Sequence[Operation]) -> bool:
        node = self.nodes[op]
        alike = next((x for x in node.all_input_nodes if _form(x) == _form(node)), None)
        if alike is None or not (_form(node) and example_of(node).is_floating_point()):
            return False
        fragment = self._fragment(operations, {node: lambda name: f"-{name(alike)}"})
        return self._runner.probe(fragment) is not None

    def is_right_without(self, eager: Sequence[Operation], operations: Sequence[Operation]) -> bool:
        """Whether a failing fragment is right once some of its operations are left to eager."""
        nodes = [self.nodes[op] for op in eager]
        if len(eager) in (0, len(operations)) or any(x.target is operator.setitem for x in nodes):
            return bool(eager)
        respelled = {node: functools.partial(_in_eager, node) for node in nodes}
        keywords = {key: x for key, x in self._runner.keywords.items() if key != "fullgraph"}
        runner = dataclasses.replace(self._runner, keywords=keywords)
        return runner.probe(self._fragment(operations, respelled)) is None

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
        readers = {self.nodes[op] for op in self.suspects[:_MOST_TO_KEEP]}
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
        candidates.sort(key=lambda fragments: not fragments.suspects)
        yield from candidates
        if finding.crash:
            yield from (x.with_all_outputs() for x in candidates if x.has_more_outputs)
        return
    # A kernel's last operation may be the compiler's own. Otherwise the culprit is not in a graph.
    for suspect in finding.suspects[: None if finding.stage == "codegen" else 1]:
        holders = (x for x in candidates if _counterparts([suspect], x.operations))
        if fragments := next(holders, None):
            yield fragments
            if finding.stage == "codegen":
                yield fragments.with_all_outputs()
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


def _form(node: Node) -> str | None:
    """The dtype and shape of a tensor."""
    return arrays.describe(example_of(node)) if torch.is_tensor(example_of(node)) else None


def _in_eager(node: Node, name: Namer) -> str:
    return f"torch.compiler.disable(lambda: {script.expression(node, name)})()"


def _with_number(node: Node, source: Node, number: float, name: Namer) -> str:
    return script.expression(node, lambda x: code.literal(number, str) if x is source else name(x))


def _without_keyword(node: Node, key: str, name: Namer) -> str:
    given = node.kwargs
    node.kwargs = {other: x for other, x in given.items() if other != key}
    try:
        return script.expression(node, name)
    finally:
        node.kwargs = given
