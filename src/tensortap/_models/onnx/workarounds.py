"""Edits of an ONNX model that avoid some of its nodes, whatever the compiler."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from tensortap._core.experiments import UntriedWorkaround, execute
from tensortap._core.findings import Finding
from tensortap._core.model import Executable, Feed, Outputs
from tensortap._models.onnx import nodes
from tensortap._models.onnx.graph import OnnxGraph
from tensortap._models.onnx.nodes import Proto
from tensortap._models.onnx.operators import windows

_BY_REFERENCE = """\
# `run(feed)` gives the outputs, with the faulty nodes left to onnx.reference.
# `model` is the onnx.ModelProto.
import functools, itertools, onnx, onnx.reference
{compiled}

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
        shape = [None] * value.ndim
        part.graph.input.append(onnx.helper.make_tensor_value_info(name, dtype, shape))
    part.graph.output.extend(onnx.ValueInfoProto(name=name) for name in wanted)
    if slow:
        return functools.partial(onnx.reference.ReferenceEvaluator(part).run, None)
    return compiled(part)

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
            values.update(zip(wanted, runners[i](given)))
    return [values[name] for name in outputs]"""

# The specification defines `auto_pad` and `ceil_mode` by the pads that they come to, and every
# compiler works those out by code of its own.
_EXPLICIT_PADS = """\
# Spell out the padding of {op_type}, for inputs of this size. `model` is the onnx.ModelProto.
import onnx
pads = {pads!r}
for node in (node for node in model.graph.node if node.output[0] in pads):
    kept = [a for a in node.attribute if a.name not in ("auto_pad", "ceil_mode", "pads")]
    node.ClearField("attribute")
    node.attribute.extend([*kept, onnx.helper.make_attribute("pads", pads[node.output[0]])])"""


def faulty_nodes(graph: OnnxGraph, finding: Finding) -> Iterator[list[str]]:
    """The suspects by their first outputs, and then all nodes that are set up like them."""
    producers = graph.producers
    suspects = [op.outputs[0] for op in finding.suspects if op.outputs[0] in producers]
    if not suspects:
        return
    yield suspects
    kinds = [(producers[x].op_type, nodes.attributes(producers[x])) for x in suspects]
    alike = [n.output[0] for n in graph.nodes if (n.op_type, nodes.attributes(n)) in kinds]
    if len(alike) > len(suspects):
        yield alike


def with_explicit_pads(
    graph: OnnxGraph, feed: Feed, faulty: Sequence[str], run: Callable[[Proto], Outputs]
) -> Iterator[UntriedWorkaround]:
    known, pads = graph.with_defaults(feed), {}
    for node in (graph.producers[name] for name in faulty):
        settings = nodes.attributes(node)
        if settings.get("auto_pad", "NOTSET") == "NOTSET" or node.op_type == "ConvTranspose":
            continue
        x, *others = graph.compute(nodes.reads(node), known).values()
        filters = next((w.shape[2:] for w in others if w.ndim == x.ndim), ())
        pads[node.output[0]] = windows.explicit_pads(x, filters, settings)
    if pads:
        text = _EXPLICIT_PADS.format(op_type=graph.producers[next(iter(pads))].op_type, pads=pads)
        yield UntriedWorkaround(
            "operation", text, lambda: run(execute(text, model=graph.standalone())["model"])
        )


def by_reference(
    graph: OnnxGraph, feed: Feed, faulty: Sequence[str], executable: Executable
) -> UntriedWorkaround:
    text = _BY_REFERENCE.format(faulty=list(faulty), compiled=executable.code_as_function())

    def run() -> Outputs:
        outputs = execute(text, model=graph.standalone())["run"](feed)
        return dict(zip(graph.output_names, outputs, strict=True))

    return UntriedWorkaround("operation", text, run)
