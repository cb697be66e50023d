"""A watched run of a captured graph, kept so that it can be checked like a model later on."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from tensortap._compilers.dynamo import redirect
from tensortap._compilers.dynamo.compiled import run_once
from tensortap._compilers.dynamo.history import History
from tensortap._compilers.inductor.subject import InductorSubject
from tensortap._core.experiments import UntriedWorkaround
from tensortap._core.findings import Finding
from tensortap._core.graph import Kernel
from tensortap._core.results import Results
from tensortap._core.subject import Call, Subject
from tensortap._models.pytorch import origins, rewrite
from tensortap._models.pytorch.evaluation import example_of
from tensortap._models.pytorch.flags import Modes
from tensortap._models.pytorch.interpreter import interpret
from tensortap._models.pytorch.model import TorchModel
from tensortap._models.pytorch.reference import Around
from tensortap._models.pytorch.run import Run
from tensortap._models.pytorch.state import Copier
from tensortap._models.pytorch.translation import Translation

_OF_DYNAMO = ("example_value", "grapharg", "unbacked_bindings")
_OF_THE_SOURCE = ("stack_trace", "nn_module_stack")

# From the graph as a model, and the keywords of `torch.compile`.
MakeSubject = Callable[[TorchModel, dict[str, Any]], Subject]


def fresh_copy(module: torch.fx.GraphModule) -> torch.fx.GraphModule:
    """Without Dynamo's records of the inputs, which belong to a compile that is long over."""
    twin = torch.fx.GraphModule(module, copy.deepcopy(module.graph))
    for node in twin.graph.nodes:
        node.meta = {key: x for key, x in node.meta.items() if key not in _OF_DYNAMO}
    return twin


class KeptCall:
    """A captured graph with copies of its arguments, since training goes on to change those."""

    def __init__(
        self,
        module: torch.fx.GraphModule,
        arguments: Sequence[Any],
        settings: Mapping[str, Any],
        modes: Modes,
        subject: MakeSubject | None = None,
    ) -> None:
        self._module, self._modes, self._subject = module, modes, subject or GraphSubject
        needs_gradient = any(getattr(x, "requires_grad", False) for x in arguments)
        self._backward = modes.records_gradients and needs_gradient
        self._call = Call(tuple(Copier().tree(list(arguments))))
        self._keywords: dict[str, Any] = {"options": dict(settings)} if settings else {}
        if any(isinstance(example_of(node), torch.SymInt) for node in module.graph.nodes):
            self._keywords["dynamic"] = True

    @contextlib.contextmanager
    def __call__(self) -> Iterator[Subject]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(redirect.suspended())
            # Once a script has ended, Python starts no more work in a pool of threads.
            stack.enter_context(torch._inductor.config.patch(compile_threads=1))
            stack.enter_context(self._modes.entered())
            model = _model(fresh_copy(self._module), self._call, self._backward)
            subject = self._subject(model, self._keywords)
            yield stack.enter_context(contextlib.closing(subject))


def kept_kernel(
    translation: Translation, settings: Mapping[str, Any], kernel: Kernel, inputs: Mapping[str, Any]
) -> KeptCall:
    """The nodes of one kernel as a graph, which unlike the one around it has no collective."""
    graph, arguments = torch.fx.Graph(), list[Any]()
    copies: dict[torch.fx.Node, torch.fx.Node] = {}

    def copy_of(node: torch.fx.Node) -> torch.fx.Node:
        if node not in copies:
            operation = translation.operations.get(node)
            name = operation.outputs[0] if operation else translation.name_of_input.get(node, "")
            if name in inputs:
                with graph.inserting_before(next(iter(graph.nodes), None)):
                    copies[node] = graph.placeholder(node.name)
                arguments.insert(0, inputs[name])
            else:
                copies[node] = graph.node_copy(node, copy_of)
                copies[node].meta = {k: x for k, x in node.meta.items() if k in _OF_THE_SOURCE}
        return copies[node]

    held = (kernel.producers.get(name) for name in kernel.holds)
    nodes = list(dict.fromkeys(translation.nodes[x] for x in held if x in translation.nodes))
    graph.output(tuple(map(copy_of, nodes)))
    module = torch.fx.GraphModule(nodes[0].graph.owning_module, graph)
    with torch.no_grad(), torch._C._DisableAutocast():
        return KeptCall(module, arguments, settings, Modes())


class _GraphModel(TorchModel):
    """In eager it is interpreted, so that each operator has the lines that it was captured from."""

    def in_eager(self, function: Any, precise: bool = False, around: Sequence[Around] = ()) -> Run:
        return super().in_eager(lambda *given: interpret(function.graph, given), precise, around)


def _model(module: torch.fx.GraphModule, call: Call, backward: bool) -> TorchModel:
    return _GraphModel(module, call, backward, with_facts=True, origin="fragment")


class GraphSubject(InductorSubject):
    """The user's Python does not run, so an edit of a line is tried on that line's nodes."""

    def __init__(self, model: TorchModel, keywords: dict[str, Any]) -> None:
        super().__init__(model, model.call, keywords, model.backward)

    def twin(self, module: torch.fx.GraphModule) -> TorchModel:
        """Another graph, called and used as this one is."""
        model = _model(module, self.model.call, self.model.backward)
        model.use = self.model.use
        return model

    def leaving_to_eager(self, finding: Finding) -> Iterable[UntriedWorkaround]:
        for edit in rewrite.edits_for(finding.all_lines):
            run = functools.partial(self._with, edit)
            yield UntriedWorkaround("operation", str(edit), run, replaces=edit.covers)

    def _with(self, edit: rewrite.Edit) -> Results:
        module = fresh_copy(self.model.function)
        for node in module.graph.nodes:
            if node.op in ("call_function", "call_method") and edit.covers(origins.lines_of(node)):
                node.op, node.target = "call_function", _in_eager(node.target)
        module.recompile()
        return run_once(History(self.twin(module)), self.keywords, self.recording_backend)


def _in_eager(target: Any) -> Callable[..., Any]:
    def in_eager(*args: Any, **kwargs: Any) -> Any:
        if isinstance(target, str):
            return getattr(args[0], target)(*args[1:], **kwargs)
        return target(*args, **kwargs)

    disabled: Callable[..., Any] = torch.compiler.disable(in_eager)
    return disabled
