"""A PyTorch model as the source, through `torch.export` and TVM's importer for it."""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.export.graph_signature import ConstantArgument
from tvm.relax.frontend.torch import exported_program_translator

from tensortap._compilers.tvm import support, tensors, torch_workarounds
from tensortap._compilers.tvm.imported import Imported, importing, refs_of
from tensortap._compilers.tvm.plan import Origins
from tensortap._compilers.tvm.trace import Trace
from tensortap._convert.from_torch import TorchAsExported
from tensortap._core.errors import Error
from tensortap._core.experiments import Code
from tensortap._core.graph import Operation
from tensortap._core.model import Model
from tensortap._core.records import Value


class ImportedProgram(Imported):
    """An `ExportedProgram` as a Relax module."""

    importing = Code(
        ["mod = from_exported_program(model)"],
        ["from tvm.relax.frontend.torch import from_exported_program"],
    )
    running = Code(
        [
            "tensors = [tvm.runtime.from_dlpack(x.contiguous()).copyto(device) for x in inputs]",
            'outputs = [torch.from_dlpack(x).cpu() for x in vm["main"](*tensors)]',
        ]
    )

    def __init__(self, model: Model) -> None:
        assert isinstance(model, TorchAsExported)
        self.exported = model.exported
        self.output_names = self.exported.output_names
        self._input_names = list(model.feed)
        if not any(self.output_names):
            raise Error("The model returns no tensor, and TVM keeps nothing else of it.")

    def load(self) -> None:
        support.require(exported_program_translator, "ExportedProgramImporter")
        importer = exported_program_translator.ExportedProgramImporter()
        support.require(importer, "env", "block_builder", "convert_map")
        importer.env = environment = _Environment()
        program = _without_constant_inputs(self.exported.program)
        with importing(functools.partial(self._stuck_at, importer)):
            self.module = importer.from_exported_program(program, False, False, False, None)
        # The importer's variables are those of the module before its weights were bound.
        self.earlier = [importer.block_builder.get()]
        self._expressions = environment.first

    def _stuck_at(self, importer: Any) -> Operation | None:
        calls = {op: n for op, n in self.exported.nodes.items() if n.op == "call_function"}
        unknown = [op for op, n in calls.items() if n.target.__name__ not in importer.convert_map]
        done = {node.name for node in importer.env}
        left = [op for op, node in calls.items() if done and node.name not in done]
        return next(iter([*unknown, *left]), None)

    def named(self, arguments: Sequence[Value]) -> Mapping[str, Value]:
        return dict(zip(self._input_names, arguments, strict=True))

    def origins(self, trace: Trace) -> Origins:
        refs = refs_of(self._expressions, trace)
        names = [name for name in self.output_names if name]
        return Origins(self.exported.source, refs, names, self.exported.weights)

    def by_name(self, returned: Value) -> dict[str, Value]:
        names = [name for name in self.output_names if name]
        return dict(zip(names, map(tensors.as_result, returned), strict=True))

    def other_imports(self, faulty: Sequence[Operation]) -> Iterator[str]:
        return torch_workarounds.texts(self.exported.nodes_of(faulty))

    def pasted_into(self) -> dict[str, Any]:
        return {"program": _without_constant_inputs(self.exported.captured.program)}


class _Environment(dict[torch.fx.Node, Any]):
    """The importer's expression for each node. It overwrites that of the target of a `copy`."""

    def __init__(self) -> None:
        super().__init__()
        self.first: dict[str, Any] = {}

    def __setitem__(self, node: torch.fx.Node, expr: Any) -> None:
        self.first.setdefault(node.name, expr)
        super().__setitem__(node, expr)


def _without_constant_inputs(program: Any) -> Any:
    """The importer takes and returns only tensors. The export has built the rest into the graph."""
    signature = program.graph_signature
    inputs = [spec for spec in signature.input_specs if not isinstance(spec.arg, ConstantArgument)]
    kept = [not isinstance(spec.arg, ConstantArgument) for spec in signature.output_specs]
    if len(inputs) == len(signature.input_specs) and all(kept):
        return program
    graph = copy.deepcopy(program.graph)
    names = {spec.arg.name for spec in inputs}
    for node in graph.find_nodes(op="placeholder"):
        if node.name not in names:
            graph.erase_node(node)
    output = graph.output_node()
    output.args = (tuple(x for x, keep in zip(output.args[0], kept, strict=True) if keep),)
    outputs = [spec for spec, keep in zip(signature.output_specs, kept, strict=True) if keep]
    return torch.export.ExportedProgram(
        program.graph_module,
        graph,
        torch.export.ExportGraphSignature(inputs, outputs),
        program.state_dict,
        program.range_constraints,
        [],
        constants=program.constants,
        verifiers=program.verifiers,
    )
