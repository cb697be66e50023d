"""Workarounds for a fault of the exporter. Those that are code are verified by running it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from tensortap._convert.to_onnx.export import OnnxExport, quiet_exporter
from tensortap._core.experiments import UntriedWorkaround, execute
from tensortap._core.findings import Finding
from tensortap._core.model import Executable
from tensortap._core.results import Results
from tensortap._models.exported.export import exporting, shapes_for
from tensortap._models.exported.program import Exported
from tensortap._models.pytorch import rewrite
from tensortap._models.pytorch.model import TorchModel
from tensortap._models.pytorch.run import named_outputs

_EXPORT = "program = torch.export.export(model, args, kwargs{})\n"

_DECOMPOSED = """\
# Decompose the operator first, and give `program` to torch.onnx.export.
{export}table = torch._decomp.get_decompositions({operators})
program = program.run_decompositions(table)"""

_COMPILING_PARTS = """\
{compiled}

def compile_at_first_call(part):
    def first_call(*tensors):
        del part.forward
        is_tuple = isinstance(examples := part(*tensors), tuple)
        is_complex = [x.is_complex() for x in (examples if is_tuple else [examples])]
        exported = torch.onnx.export(part.eval(), tensors, dynamo=True, verbose=False).model_proto
        run, names = compiled(exported), [value.name for value in exported.graph.input]
        def forward(*tensors):
            real = [torch.view_as_real(x) if x.is_complex() else x for x in tensors]
            feed = {{name: tensor.numpy(force=True) for name, tensor in zip(names, real)}}
            real = [torch.from_numpy(x).to(tensors[0].device) for x in run(feed)]
            outputs = tuple(torch.view_as_complex(x) if c else x for x, c in zip(real, is_complex))
            return outputs if is_tuple else outputs[0]
        part.forward = forward
        return forward(*tensors)
    part.forward = first_call
    return part
"""

_IN_EAGER = """\
# `hybrid` is the model on {name}, with the operators in `eager` left to PyTorch.
from torch.fx.passes.infra.partitioner import CapabilityBasedPartitioner
from torch.fx.passes.operator_support import create_op_support
{compiling}
{export}hybrid = program.run_decompositions({{}}).module()
eager = {operators}
support = create_op_support(lambda _, n: n.op == "call_function" and n.target not in eager)
CapabilityBasedPartitioner(hybrid, support, allows_single_node_partition=True).partition_and_fuse()
for name, part in hybrid.named_children():
    if name.startswith("fused_"):
        compile_at_first_call(part)"""

_IN_PIECES = """\
# `hybrid` is the model on {name}, with what Dynamo does not capture left to PyTorch.
{compiling}
hybrid = torch.compile(model, backend=lambda part, _: compile_at_first_call(part), dynamic=False)"""


def for_operators(
    exported: Exported, finding: Finding, executable: Executable, options: Mapping[str, Any]
) -> Iterator[UntriedWorkaround]:
    model, operators = exported.model, _operators(exported, finding)
    if not operators:
        return
    shapes = ", dynamic_shapes=dynamic_shapes" if "dynamic_shapes" in options else ""
    fields = {
        "export": "" if model.exported else _EXPORT.format(shapes),
        "operators": f"[{', '.join(f'torch.ops.{operator}' for operator in operators)}]",
    }
    if torch._decomp.get_decompositions(operators):
        text = _DECOMPOSED.format(**fields)
        run = functools.partial(_run_decomposed, model, options, text, executable)
        yield UntriedWorkaround("operation", text, run)
    text = _IN_EAGER.format(**_for_parts(executable), **fields)
    yield UntriedWorkaround("operation", text, functools.partial(_run_hybrid, model, options, text))


def in_pieces(
    model: TorchModel, finding: Finding, executable: Executable
) -> Iterator[UntriedWorkaround]:
    """For what `torch.export` cannot capture. Dynamo breaks the graph there, or is made to."""
    if model.exported:
        return
    text = _IN_PIECES.format(**_for_parts(executable))
    run = functools.partial(_run_hybrid, model, {}, text)
    yield UntriedWorkaround("function", text, run)
    for edit in rewrite.edits_for(finding.all_lines):
        both = f"{edit}\n\n{text}"
        yield UntriedWorkaround("function", both, edit.applied()(run), replaces=edit.covers)


def _for_parts(executable: Executable) -> dict[str, str]:
    compiling = _COMPILING_PARTS.format(compiled=executable.code_as_function())
    return {"name": executable.compiler.name, "compiling": compiling}


def _operators(exported: Exported, finding: Finding) -> Sequence[Any]:
    """The suspects as torch.export first captures them, before the exporter takes them apart."""
    targets = {node.target for node in exported.captured.nodes.values()}
    rewritten = {op for op, node in exported.nodes.items() if node.target not in targets}
    origins = exported.origins(op for op in finding.suspects if op in rewritten and op.lines)
    nodes = exported.nodes_of([*finding.suspects, *origins])
    return list(dict.fromkeys(node.target for node in nodes if _is_operator(node)))


def _is_operator(node: torch.fx.Node) -> bool:
    if not isinstance(node.target, torch._ops.OpOverload):
        return False
    return all(part.isidentifier() for part in str(node.target).split("."))


def results_of(export: OnnxExport, executable: Executable) -> Results:
    return named_outputs(export.returned(executable.compiler.run(export.onnx)))


@contextlib.contextmanager
def _pasted(model: TorchModel, options: Mapping[str, Any], text: str) -> Iterator[dict[str, Any]]:
    with exporting(model, "does not run with the workaround") as (module, call):
        given = {"program" if model.exported else "model": module}
        if not model.exported:
            given["dynamic_shapes"] = shapes_for(options.get("dynamic_shapes"), module, call)
        yield execute(text, torch=torch, args=call.args, kwargs=dict(call.kwargs), **given)


def _run_decomposed(
    model: TorchModel, options: Mapping[str, Any], text: str, executable: Executable
) -> Results:
    with _pasted(model, options, text) as names:
        decomposed = TorchModel(names["program"], model.call)
    with contextlib.closing(OnnxExport(decomposed, {**options, "dynamic_shapes": None})) as export:
        return results_of(export, executable)


def _run_hybrid(model: TorchModel, options: Mapping[str, Any], text: str) -> Results:
    with _pasted(model, options, text) as names, quiet_exporter():
        return named_outputs(names["hybrid"](*names["args"], **names["kwargs"]))
