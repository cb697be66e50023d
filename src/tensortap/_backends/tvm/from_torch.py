"""A PyTorch model as the source, through `torch.export` and TVM's importer for it."""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.export.graph_signature import ConstantArgument
from tvm.relax.frontend.torch import exported_program_translator

from tensortap._backends.exported.export import decomposed, export
from tensortap._backends.exported.piece import cut
from tensortap._backends.exported.program import Exported
from tensortap._backends.exported.reference import kept, reference_for
from tensortap._backends.exported.stage import audit_export
from tensortap._backends.pytorch.model import TorchModel
from tensortap._backends.tvm import support, tensors, torch_remedies
from tensortap._backends.tvm.compiler import Compiler
from tensortap._backends.tvm.frontend import Conversion, Frontend, importing, refs_of
from tensortap._backends.tvm.plan import Origins
from tensortap._backends.tvm.reproducer import script_text, tolerances_for, worst_mismatch
from tensortap._backends.tvm.trace import Trace
from tensortap._core.errors import Error
from tensortap._core.findings import Audit, Finding, Mismatch
from tensortap._core.graph import Operation
from tensortap._core.records import Value
from tensortap._core.results import Reference, Results
from tensortap._core.subject import Call, Fragments, Script
from tensortap._core.text import listing

_IMPORTS = (
    *("import numpy as np", "import torch", "import tvm", "from tvm import relax"),
    "from tvm.relax.frontend.torch import from_exported_program",
)
_RUNNING = (
    "tensors = [tvm.runtime.from_dlpack(x.contiguous()) for x in inputs]",
    'outputs = [x.numpy() for x in vm["main"](*[x.copyto(device) for x in tensors])]',
    "expected = [tvm.runtime.from_dlpack(x.contiguous().clone()).numpy() for x in model(*inputs)]",
)


class TorchFrontend(Frontend):
    reference_name = "eager PyTorch"

    def __init__(self, model: Any, call: Call) -> None:
        self._model = TorchModel(model, call)
        self._uncompared: list[str] = []

    @functools.cached_property
    def _example(self) -> _TorchConversion:
        return _TorchConversion(self._model, None)

    @property
    def notes(self) -> Sequence[str]:
        note = (
            f"Not checked: the model changes {listing(self._uncompared)}, but a module that TVM "
            "imported keeps no state and returns only the outputs."
        )
        return [note] if self._uncompared else []

    def convert(self, call: Call | None) -> Conversion:
        return self._example if call is None else _TorchConversion(self._model, call)

    def reference(self, precise: bool) -> Results:
        found = self._model.reference(precise)
        self._uncompared = [name for name in found if not _is_output(name)]
        return kept(found, _is_output)

    def reference_for(self, own: Results) -> Reference:
        return reference_for(self._model, own, _is_output)

    def earlier_stages(self) -> Iterator[Audit]:
        yield audit_export(self._example.exported)

    def fragments(self, finding: Finding, compiler: Compiler, code: Sequence[str]) -> Fragments:
        program = finding.detail if isinstance(finding.detail, Exported) else self._example.exported
        return _TorchFragments(program, finding.suspects, compiler, code)

    def other_imports(self, faulty: Sequence[Operation]) -> Iterator[str]:
        return torch_remedies.texts(self._example.exported.nodes_of(faulty))

    def pasted_into(self) -> dict[str, Any]:
        return {"program": _without_constant_inputs(self._example.exported.captured.program)}


def _is_output(name: str) -> bool:
    return name == "output" or name.startswith(("output[", "output."))


class _TorchConversion(Conversion):
    def __init__(self, model: TorchModel, call: Call | None) -> None:
        captured = export(model, call)
        self.exported = Exported(model, decomposed(captured), captured)
        self.output_names = self.exported.output_names
        self._input_names = list(self.exported.inputs(call))
        if not any(self.output_names):
            raise Error("The model returns no tensor, and TVM keeps nothing else of it.")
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

    def arguments(self, call: Call | None) -> list[Value] | None:
        if call is not None and not self.exported.accepts(call):
            return None
        return list(self.exported.inputs(call).values())

    def named(self, arguments: Sequence[Value]) -> Mapping[str, Value]:
        return dict(zip(self._input_names, arguments, strict=True))

    def origins(self, trace: Trace) -> Origins:
        refs = refs_of(self._expressions, trace)
        names = [name for name in self.output_names if name]
        return Origins(self.exported.source, refs, names, self.exported.weights)

    def by_name(self, returned: Value) -> dict[str, Value]:
        names = [name for name in self.output_names if name]
        return dict(zip(names, map(tensors.as_result, returned), strict=True))

    def outputs(self, returned: Value) -> Any:
        return self.exported.outputs(self.by_name(returned))

    def results(self, returned: Value) -> Results:
        found = self.exported.results(self.by_name(returned))
        return {name: value for name, value in found.items() if _is_output(name)}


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


class _TorchFragments:
    def __init__(
        self,
        exported: Exported,
        suspects: Sequence[Operation],
        compiler: Compiler,
        code: Sequence[str],
    ) -> None:
        self.operations = exported.source.operations
        self.suspects = suspects
        self._exported = exported
        self._compiler = compiler
        self._code = code

    def probe(self, operations: Sequence[Operation]) -> Mismatch | None:
        piece = cut(self._exported, operations)
        conversion = _TorchConversion(piece.model, None)
        returned = self._compiler.run(conversion.module, conversion.arguments(None) or [])
        actual = dict(zip(piece.outputs, map(tensors.as_result, returned), strict=True))
        return worst_mismatch(operations, self._exported.replayed.values, actual)

    def script(self, operations: Sequence[Operation], mismatch: Mismatch) -> Script:
        piece = cut(self._exported, operations)
        imports = [*(f"import {name}" for name in piece.imports), "", *_IMPORTS]
        converting = "mod = from_exported_program(torch.export.export(model, inputs))"
        body = [piece.text, "", converting, *self._code, *_RUNNING]
        claim = "Compiled by TVM, this model does not give the results of eager PyTorch."
        versions = f"{support.VERSION} and torch {torch.__version__}"
        tolerances = tolerances_for(mismatch, piece.model.reference().values())
        return Script(script_text(claim, versions, imports, body, tolerances), piece.data)
