"""Parts of a model as packages of their own, and a package that returns every value."""

from __future__ import annotations

import dataclasses
import functools
import textwrap
from collections.abc import Sequence
from typing import Any

import torch

from tensortap._compilers.aoti.package import PackageOptions, compile_and_run, hidden_in_package
from tensortap._compilers.dynamo.fragments.runner import FragmentRunner, PythonFragment
from tensortap._compilers.dynamo.history import History
from tensortap._core.crashes import Crash
from tensortap._core.errors import Error, first_line, reworded
from tensortap._core.experiments import Code, Fragments, WrongResult
from tensortap._core.findings import Audit
from tensortap._core.graph import Operation
from tensortap._core.model import Cutter
from tensortap._core.results import Reference
from tensortap._core.subject import Call
from tensortap._models.exported.export import ALL_DYNAMIC, decomposed
from tensortap._models.exported.program import Exported, as_array
from tensortap._models.pytorch import code
from tensortap._models.pytorch.model import TorchModel
from tensortap._models.pytorch.run import Run
from tensortap._numerics.pairing import audit_pairs

_COMPILING = """\


def compiled(*inputs):
    module = type("Module", (torch.nn.Module,), {{"forward": staticmethod(model)}})()
{packaging}
    return outputs

"""
_PACKAGING = """\
program = torch.export.export(module, inputs{shapes})
package = torch._inductor.aoti_compile_and_package(program{configs})
outputs = torch._inductor.aoti_load_package(package)(*inputs)"""


@dataclasses.dataclass(frozen=True)
class PackageRunner(FragmentRunner):
    """It probes a fragment as a package."""

    options: PackageOptions = dataclasses.field(kw_only=True)
    title = "AOTInductor"

    def run(self, history: History) -> Run:
        return compile_and_run(history.model, self.options.for_a_part())

    def reference_for(self, model: TorchModel, actual: Run, own: Run) -> Reference:
        whole = super().reference_for(model, actual, own)
        return dataclasses.replace(whole, is_hidden=hidden_in_package(model))

    def compiling(self) -> str:
        packaging = textwrap.indent(_packaging(self.options), "    ")
        return "\n" + _COMPILING.format(packaging=packaging)


@dataclasses.dataclass(frozen=True)
class StandInRunner(FragmentRunner):
    """It probes under `torch.compile`, which is quicker, and hands over a package if it can."""

    as_package: PackageRunner = dataclasses.field(kw_only=True)

    def probe(self, fragment: PythonFragment) -> WrongResult | None:
        wrong = super().probe(fragment)
        preferred = functools.partial(self.as_package.probe, fragment)
        return wrong and dataclasses.replace(wrong, preferred=preferred)


class CrashingParts(Fragments):
    """The fragments of a cutter as packages. Unlike those of a graph, they hold their own state."""

    def __init__(self, cutter: Cutter, options: PackageOptions, crash: Crash) -> None:
        self.operations, self.suspects = cutter.operations, cutter.suspects
        self._cut, self._options, self._crash = cutter.cut, options.for_a_part(), crash

    def probe(self, operations: Sequence[Operation]) -> WrongResult | None:
        with reworded(lambda error: Error(f"a part of the model fails: {first_line(error)}")):
            fragment = self._cut(operations)
        model = TorchModel(fragment.model, fragment.call)
        model.reference()  # or its crash says nothing of the compiler
        if not self._crash.recurs_in(lambda: compile_and_run(model, self._options)):
            return None
        packaging = textwrap.indent(_packaging(self._options), "    ")
        running = Code(["with torch.no_grad():", packaging]).expecting(self._crash)
        return WrongResult.of_crash(
            self._crash, PackageRunner.title, lambda: fragment.code(running)
        )


def _packaging(options: PackageOptions) -> str:
    configs = dict(options.inductor_configs)
    return _PACKAGING.format(
        shapes=f", dynamic_shapes={ALL_DYNAMIC}" * bool(options.dynamic_shapes),
        configs=f", inductor_configs={code.literal(configs, str)}" * bool(configs),
    )


def audit_with_all_outputs(captured: Exported, options: PackageOptions) -> Audit:
    """Judge each operation in a package that returns all values, and so fuses less."""
    form = Exported(captured.model, decomposed(captured.program, {}))
    graph, inputs = form.program.graph, form.tensors()
    weights = {name: form.as_tensor(name, value) for name, value in form.weights.items()}
    nodes = [
        node
        for node in graph.nodes
        if node.name in form.source.producers and torch.is_tensor(node.meta.get("val"))
    ]

    def values(*tensors: Any) -> list[Any]:
        given = {**form.examples, **weights, **dict(zip(inputs, tensors, strict=True))}
        run = torch.fx.Interpreter(form.program.graph_module, garbage_collect_values=False)
        run.run(*(given[name] for name in form.examples))
        return [run.env[node] for node in nodes]

    found = compile_and_run(TorchModel(values, Call(tuple(inputs.values()))), options.for_a_part())
    seen = (as_array(found[f"output[{at}]"]) for at in range(len(nodes)))
    known = {**form.weights, **form.inputs()}
    return audit_pairs("codegen", form.source, known, [node.name for node in nodes], seen)
