"""Workarounds for a fault of the runtime. Those that are code are verified by running it."""

from __future__ import annotations

import functools
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from tensortap._backends.onnx_source import nodes
from tensortap._backends.onnx_source.model import OnnxModel
from tensortap._backends.onnx_source.operators import windows
from tensortap._backends.onnxruntime.blame import Passes
from tensortap._backends.onnxruntime.compiled import run_plainly
from tensortap._backends.onnxruntime.options import Options
from tensortap._core.findings import Finding
from tensortap._core.records import Value
from tensortap._core.results import Results
from tensortap._core.subject import Remedy

_BY_REFERENCE = """\
# `run(feed)` is like session.run(None, feed), with the faulty nodes left to onnx.reference.
# `model` is the onnx.ModelProto.
import itertools, onnx, onnx.reference, onnxruntime

def reads(nodes):
    inner = [reads(a.g.node) for node in nodes for a in node.attribute]
    return {{name for node in nodes for name in node.input}}.union(*inner)

def build(slow, nodes, given, wanted):
    part = onnx.ModelProto(ir_version=max(model.ir_version, 4), functions=model.functions)
    part.opset_import.extend(model.opset_import)
    part.graph.node.extend(nodes)
    constants = reads(nodes) - given.keys()
    part.graph.initializer.extend(t for t in model.graph.initializer if t.name in constants)
    for name, value in given.items():
        dtype = onnx.helper.np_dtype_to_tensor_dtype(value.dtype)
        part.graph.input.append(onnx.helper.make_tensor_value_info(name, dtype, None))
    part.graph.output.extend(onnx.ValueInfoProto(name=name) for name in wanted)
    if slow:
        return onnx.reference.ReferenceEvaluator(part)
{session}
    return session

faulty, outputs, runners = {faulty}, [output.name for output in model.graph.output], {{}}
parts = [(s, [*n]) for s, n in itertools.groupby(model.graph.node, lambda n: n.output[0] in faulty)]
uses = [reads(nodes) for _, nodes in parts]

def run(feed):
    values = dict(feed)
    for i, (slow, nodes) in enumerate(parts):
        given = {{name: value for name, value in values.items() if name in uses[i]}}
        later = set(outputs).union(*uses[i + 1 :])
        wanted = [name for node in nodes for name in node.output if name and name in later]
        if wanted:
            runners[i] = runners.get(i) or build(slow, nodes, given, wanted)
            values.update(zip(wanted, runners[i].run(None, given)))
    return [values[name] for name in outputs]"""

_EXPLICIT_PADS = """\
# Spell out the padding of {op_type}, for inputs of this size. `model` is the onnx.ModelProto.
import onnx
pads = {pads!r}
for node in (node for node in model.graph.node if node.output[0] in pads):
    kept = [a for a in node.attribute if a.name not in ("auto_pad", "ceil_mode", "pads")]
    node.ClearField("attribute")
    node.attribute.extend([*kept, onnx.helper.make_attribute("pads", pads[node.output[0]])])"""


class Remedies:
    """`as_results` turns the outputs of the ONNX model into the subject's results."""

    def __init__(
        self,
        model: OnnxModel,
        feed: Mapping[str, Value],
        options: Options,
        as_results: Callable[[Mapping[str, Value]], Results],
    ) -> None:
        self._model = model
        self._feed = feed
        self._options = options
        self._as_results = as_results

    def narrowest_first(self, finding: Finding) -> Iterator[Remedy]:
        if isinstance(finding.detail, Passes) and finding.detail.names:
            options = self._options.without(finding.detail.names)
            text = f"disabled_optimizers={list(options.disabled_optimizers)!r}"
            yield Remedy("pass", text, functools.partial(self._run, self._model, options))
        for faulty in self._faulty_nodes(finding):
            yield from self._with_explicit_pads(faulty)
            yield self._by_reference(faulty)
        for level in self._options.lower_levels():
            text = f"options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.{level}"
            run = functools.partial(self._run, self._model, self._options.at_level(level))
            yield Remedy("backend", text, run)

    def _run(self, model: OnnxModel, options: Options) -> Results:
        return self._as_results(run_plainly(model, options, self._feed))

    def _faulty_nodes(self, finding: Finding) -> Iterator[list[str]]:
        """The suspects by their first outputs, and then all nodes that are set up like them."""
        producers = self._model.producers
        suspects = [op.outputs[0] for op in finding.suspects if op.outputs[0] in producers]
        if not suspects:
            return
        yield suspects
        kinds = [(producers[x].op_type, nodes.attributes(producers[x])) for x in suspects]
        alike = [
            n.output[0] for n in self._model.nodes if (n.op_type, nodes.attributes(n)) in kinds
        ]
        if len(alike) > len(suspects):
            yield alike

    def _with_explicit_pads(self, faulty: Sequence[str]) -> Iterator[Remedy]:
        known, pads = self._model.with_defaults(self._feed), {}
        for node in (self._model.producers[name] for name in faulty):
            settings = nodes.attributes(node)
            if settings.get("auto_pad", "NOTSET") == "NOTSET" or node.op_type == "ConvTranspose":
                continue
            x, *others = self._model.compute(nodes.reads(node), known).values()
            filters = next((w.shape[2:] for w in others if w.ndim == x.ndim), ())
            pads[node.output[0]] = windows.explicit_pads(x, filters, settings)
        if pads:
            op_type = self._model.producers[next(iter(pads))].op_type
            text = _EXPLICIT_PADS.format(op_type=op_type, pads=pads)

            def run() -> Results:
                edited = execute(text, model=self._model.standalone())["model"]
                return self._run(OnnxModel(edited), self._options)

            yield Remedy("operation", text, run)

    def _by_reference(self, faulty: Sequence[str]) -> Remedy:
        session = textwrap.indent("\n".join(self._options.code("part.SerializeToString()")), "    ")
        text = _BY_REFERENCE.format(faulty=list(faulty), session=session)

        def run() -> Results:
            outputs = execute(text, model=self._model.standalone())["run"](self._feed)
            return self._as_results(dict(zip(self._model.output_names, outputs, strict=True)))

        return Remedy("operation", text, run)


def execute(text: str, **names: Any) -> dict[str, Any]:
    """Run the text of a workaround where `names` are defined, and return what it defines."""
    exec(text, names)
    return names
