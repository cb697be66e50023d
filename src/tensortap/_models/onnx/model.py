"""An ONNX model with its example inputs, as the pipeline takes it."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import onnx

from tensortap._core import arrays
from tensortap._core.crashes import Crash
from tensortap._core.errors import Error
from tensortap._core.experiments import UntriedWorkaround
from tensortap._core.findings import Finding
from tensortap._core.model import Cutter, Executable, Outputs
from tensortap._core.observer import Observer, Together
from tensortap._core.results import Reference, Results
from tensortap._core.subject import Call
from tensortap._models.graph_model import GraphModel
from tensortap._models.onnx import nodes, workarounds
from tensortap._models.onnx.draws import OnnxDraws
from tensortap._models.onnx.fragment import GraphCutter
from tensortap._models.onnx.graph import REFERENCE_NAME, OnnxGraph, results_of
from tensortap._models.onnx.nodes import Proto
from tensortap._numerics import measure


class OnnxModel(GraphModel[OnnxGraph]):
    """A file or a `ModelProto`, held to the ONNX specification."""

    format = "ONNX"
    reference_name = REFERENCE_NAME

    def __init__(self, model: Proto, call: Call) -> None:
        super().__init__(OnnxGraph(model), call)
        self.draws = OnnxDraws(self.graph.source)  # of the last observed run

    def results(self, outputs: Outputs) -> Results:
        return results_of(outputs)

    def reference(self, precise: bool = False) -> Results:
        if precise:
            return results_of(self.graph.reference(self.feed, precise))
        graph, outputs, samples = self.graph, {}, {}
        computed = (op.outputs for op in graph.source.behind(graph.output_names) if op.inputs)
        names = itertools.chain(graph.output_names, *computed)
        for name, value in graph.stream(names, graph.with_defaults(self.feed)):
            if name in graph.output_names:
                outputs[name] = value
            if arrays.is_array(value):
                samples[name] = measure.sample(value)
        self.samples = samples
        return results_of({name: outputs[name] for name in graph.output_names})

    def noting_draws(self, observer: Observer) -> Observer:
        self.draws = OnnxDraws(self.graph.source)
        return Together(self.draws, observer) if self.draws.operations else observer

    def why_unshared(self, keeps_draws: bool) -> str | None:
        """Why a reference cannot have the random numbers of a plain run, if it cannot."""
        for op in self.draws.operations:
            if self.draws.drawn_by(op) is None or not keeps_draws:
                return f"the random numbers of {op.kind} ({op.outputs[0]}) cannot be shared"
        return None

    def reference_for(self, own: Results, keeps_draws: bool) -> Reference:
        draws, unshared = self.draws, self.why_unshared(keeps_draws)
        if unshared or not draws.operations:
            return Reference(REFERENCE_NAME, own, self.reference, unshared=unshared)

        def run(precise: bool) -> Results:
            return results_of(self.graph.reference(self.feed, precise, draws))

        return Reference(REFERENCE_NAME, run(False), run, shares_draws=True)

    def refuse_if_invalid(self, crash: Crash) -> None:
        """Runtimes take much that the checker does not, so only a node that they name counts."""
        context = onnx.checker.C.CheckerContext()
        context.ir_version = self.graph.proto.ir_version
        context.opset_imports = versions = nodes.opsets(self.graph.proto)
        for node in self.graph.nodes:
            is_named = node.op_type in crash.reason and not any(nodes.subgraphs(node))
            try:
                if is_named and node.domain == "" and onnx.defs.has(node.op_type):
                    onnx.checker.check_node(node, context)
            except onnx.checker.ValidationError as error:
                raise Error(
                    f"The model breaks the specification of opset {versions['']} at "
                    f"`{nodes.code(node)}`: {str(error).splitlines()[0].rstrip('.')}. "
                    "Export or quantize it again, with a later opset."
                ) from crash

    def cutters(self, finding: Finding) -> Iterator[Cutter]:
        source, cutter = self.graph.source, GraphCutter(self.graph, self.feed)
        yield Cutter(
            [op for op in source.operations if op.inputs],
            [op for op in source.counterparts(finding.suspects) if op.inputs],
            cutter.cut,
            REFERENCE_NAME,
            cutter.negation_for,
        )

    def workarounds(self, finding: Finding, executable: Executable) -> Iterator[UntriedWorkaround]:
        return (untried.then(self.results) for untried in self.edits(finding, executable))

    def edits(self, finding: Finding, executable: Executable) -> Iterator[UntriedWorkaround]:
        """The workarounds, with runs that give `Outputs`."""

        def run(edited: Proto) -> Outputs:
            return executable.compiler.run(OnnxModel(edited, Call((), self.feed)))

        for faulty in workarounds.faulty_nodes(self.graph, finding):
            yield from workarounds.with_explicit_pads(self.graph, self.feed, faulty, run)
            yield workarounds.by_reference(self.graph, self.feed, faulty, executable)
