"""Workarounds for a fault of the exporter. Those that are code are verified by running it."""

from __future__ import annotations

import contextlib
import functools
import textwrap
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from tensortap._backends.exported.export import exporting
from tensortap._backends.exported.program import Exported
from tensortap._backends.onnxruntime.from_torch.conversion import Conversion, quiet_exporter
from tensortap._backends.onnxruntime.from_torch.stages import OPTIMIZER
from tensortap._backends.onnxruntime.options import Options
from tensortap._backends.onnxruntime.remedies import execute
from tensortap._backends.pytorch.model import TorchModel
from tensortap._backends.pytorch.run import named_outputs
from tensortap._core.findings import Finding
from tensortap._core.results import Results
from tensortap._core.subject import Remedy

_EXPORT = "program = torch.export.export(model, args, kwargs)\n"

_DECOMPOSED = """\
# Decompose the operator first, and give `program` to torch.onnx.export.
{export}table = torch._decomp.get_decompositions({operators})
program = program.run_decompositions(table)"""

_IN_EAGER = """\
# `hybrid` is the model on ONNX Runtime, with the operators in `eager` left to PyTorch.
import onnxruntime
from torch.fx.passes.infra.partitioner import CapabilityBasedPartitioner
from torch.fx.passes.operator_support import create_op_support

def on_onnxruntime(part):
    def first_call(*tensors):
        del part.forward
        is_tuple = isinstance(part(*tensors), tuple)
        exported = torch.onnx.export(part.eval(), tensors, dynamo=True, verbose=False).model_proto
{session}
        def forward(*tensors):
            feed = {{i.name: t.detach().numpy() for i, t in zip(session.get_inputs(), tensors)}}
            outputs = tuple(map(torch.from_numpy, session.run(None, feed)))
            return outputs if is_tuple else outputs[0]
        part.forward = forward
        return forward(*tensors)
    part.forward = first_call

{export}hybrid = program.run_decompositions({{}}).module()
eager = {operators}
support = create_op_support(lambda _, n: n.op == "call_function" and n.target not in eager)
CapabilityBasedPartitioner(hybrid, support, allows_single_node_partition=True).partition_and_fuse()
for name, part in hybrid.named_children():
    if name.startswith("fused_"):
        on_onnxruntime(part)"""


def for_exporter(
    exported: Exported, finding: Finding, options: Options, unoptimized: Callable[[], Conversion]
) -> Iterator[Remedy]:
    if finding.pass_name == OPTIMIZER:
        text = "torch.onnx.export(..., optimize=False)"
        yield Remedy("pass", text, lambda: _results(unoptimized()))
    model = exported.model
    operators = _operators(exported, finding)
    if not operators:
        return
    fields = {
        "export": "" if model.exported else _EXPORT,
        "operators": f"[{', '.join(f'torch.ops.{operator}' for operator in operators)}]",
    }
    if torch._decomp.get_decompositions(operators):
        text = _DECOMPOSED.format(**fields)
        yield Remedy("operation", text, functools.partial(_run_decomposed, model, text, options))
    session = textwrap.indent("\n".join(options.code("exported.SerializeToString()")), " " * 8)
    text = _IN_EAGER.format(session=session, **fields)
    yield Remedy("operation", text, functools.partial(_run_hybrid, model, text))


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


def _results(conversion: Conversion) -> Results:
    return conversion.results(conversion.runtime.plain())


@contextlib.contextmanager
def _pasted(model: TorchModel, text: str) -> Iterator[dict[str, Any]]:
    with exporting(model, None, "does not run with the workaround") as (module, call):
        given = {"program" if model.exported else "model": module}
        yield execute(text, torch=torch, args=call.args, kwargs=dict(call.kwargs), **given)


def _run_decomposed(model: TorchModel, text: str, options: Options) -> Results:
    with _pasted(model, text) as names:
        decomposed = TorchModel(names["program"], model.call)
    with contextlib.closing(Conversion(decomposed, options)) as conversion:
        return _results(conversion)


def _run_hybrid(model: TorchModel, text: str) -> Results:
    with _pasted(model, text) as names, quiet_exporter():
        return named_outputs(names["hybrid"](*names["args"], **names["kwargs"]))
