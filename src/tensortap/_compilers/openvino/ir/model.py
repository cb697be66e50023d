"""An IR with its example inputs, as the pipeline takes it."""

from __future__ import annotations

import functools
import io
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import openvino

from tensortap._compilers.openvino.ir.graph import REFERENCE_NAME, IrGraph
from tensortap._core.dataflow import Dataflow
from tensortap._core.experiments import Code
from tensortap._core.findings import Finding
from tensortap._core.graph import Operation, outside_inputs
from tensortap._core.model import Cutter, Fragment, Outputs
from tensortap._core.records import Value
from tensortap._core.results import Reference, Results
from tensortap._core.subject import Call
from tensortap._core.temporary import Folder
from tensortap._models.graph_model import GraphModel

_LOADING = """\
model = Path(__file__).with_suffix(".model.xml")
data = list(np.load(Path(__file__).with_suffix(".data.npz")).values())  # weights: ".model.bin"
feed, expected = data[:{count}], data[{count}:]
"""


class IrModel(GraphModel[IrGraph]):
    """A `model.xml` or an `openvino.Model`."""

    format = "IR"
    reference_name = REFERENCE_NAME

    def __init__(self, model: Any, call: Call) -> None:
        super().__init__(IrGraph(model), call)

    def results(self, outputs: Outputs) -> Results:
        return dict(outputs)

    def reference(self, precise: bool = False) -> Results:
        return self.graph.compute(self.graph.output_names, self.feed, precise)

    def reference_for(self, own: Results, keeps_draws: bool) -> Reference:
        kinds = (op.kind for op in self.graph.source.operations if op.nature == "random")
        unshared = next((f"the random numbers of {kind} cannot be shared" for kind in kinds), None)
        return Reference(REFERENCE_NAME, own, self.reference, unshared=unshared)

    def cutters(self, finding: Finding) -> Iterator[Cutter]:
        source = self.graph.source
        flow = Dataflow(source, self.feed, {name: name for name in self.graph.output_names})
        suspects = [op for op in source.counterparts(finding.suspects) if op in flow.steps]
        yield Cutter(flow.steps, suspects, functools.partial(self._cut, flow), REFERENCE_NAME)

    def _cut(self, flow: Dataflow, operations: Sequence[Operation]) -> Fragment:
        """Weights come along with the nodes that unpack them, which decide on the kernel."""
        graph, nodes = self.graph, self.graph.model.clone().get_ordered_ops()
        given = graph.compute(outside_inputs(operations), self.feed)
        feed = {name: x for name, x in given.items() if name in flow.variables}
        parameters = {x: openvino.opset13.parameter(v.shape, v.dtype, x) for x, v in feed.items()}
        ports: dict[str, Any] = {}
        for op in operations:
            node = nodes[graph.positions[op]]
            for name, reader in zip(op.inputs, node.inputs(), strict=True):
                if name in parameters:
                    reader.replace_source_output(parameters[name].output(0))
            node.validate_and_infer_types()
            ports.update(zip(op.outputs, node.outputs(), strict=True))
        read = {name for op in operations for name in op.inputs} - {*graph.output_names}
        expected = graph.compute([name for name in ports if name not in read], given)
        model = openvino.Model([ports[name] for name in expected], list(parameters.values()))
        code = functools.partial(_code, model, feed, expected)
        return Fragment(model, Call(tuple(feed.values())), given, expected, code)


def _code(
    model: Any, feed: Mapping[str, Value], expected: Mapping[str, Value], running: Code
) -> Code:
    np.savez(stored := io.BytesIO(), *feed.values(), *expected.values())
    with Folder() as folder:
        openvino.save_model(model, folder / "model.xml", compress_to_fp16=False)
        data = {f".model{x.suffix}": x.read_bytes() for x in folder.iterdir()}
    imports = ["from pathlib import Path", "import numpy as np"]
    lines = [_LOADING.format(count=len(feed))]
    return Code(lines, imports, data={**data, ".data.npz": stored.getvalue()}) + running
