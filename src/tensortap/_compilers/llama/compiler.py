"""llama.cpp as a back end. Each node of ggml is a step."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tensortap._compilers.llama import file, library, runtime
from tensortap._compilers.llama.graph import GgmlGraph
from tensortap._compilers.llama.nodes import JoinedGraph, value_at
from tensortap._compilers.llama.operators import PRODUCTS, VIEWS
from tensortap._core.arrays import Array
from tensortap._core.dataflow import OperationFailed, in_float64, natively, stream
from tensortap._core.errors import Error
from tensortap._core.experiments import UntriedWorkaround
from tensortap._core.findings import Finding
from tensortap._core.graph import Graph
from tensortap._core.model import Compiler, Executable, Feed, Model, Outputs
from tensortap._core.observer import Observer
from tensortap._core.results import Reference, Results
from tensortap._core.subject import Call
from tensortap._models.sequences import LOGITS, TOKENS, SequenceModel, TokenCalls
from tensortap._numerics.pairing import Pairing

# The options that choose other kernels for an operation.
_OTHER_KERNELS: dict[str, dict[str, object]] = {
    "FLASH_ATTN_EXT": {"flash_attn_type": "disabled"},
    **{kind: {"use_extra_bufts": False} for kind in PRODUCTS},
}


class LlamaCompiler(Compiler):
    name = "llama.cpp"

    def __init__(self, options: Mapping[str, Any]) -> None:
        self.options = runtime.checked(options)

    def own_model(self, model: Any, call: Call) -> Model:
        return GgufModel(runtime.Runtime(Path(model), self.options), call)

    def compile(self, model: Model, feed: Feed) -> Executable:
        assert isinstance(model, GgufModel)
        if model.runtime.options != self.options:
            model = GgufModel(runtime.Runtime(model.runtime.path, self.options), model.call)
        return _Decoder(self, model)


class _Steps:
    """The kernels of one call, in the order in which the callback meets their nodes."""

    def __init__(self, survey: JoinedGraph) -> None:
        self.tokens, self.ggml = survey.tokens, GgmlGraph(survey)
        pairing = Pairing(self.ggml.source)
        self.kernels = [pairing.kernel([x.name]) if x else None for x in survey.asked]
        self.is_view = [bool(x and x.kind in VIEWS) for x in survey.asked]
        self.graph = Graph(tuple(filter(None, self.kernels)), precision=self.ggml.precision)
        self.lent: dict[tuple[int, int], Array] = {}  # by position and address


class GgufModel(SequenceModel):
    format = "GGUF"
    reference_name = "the formulas of ggml's operations"
    _steps: _Steps | None = None

    def __init__(self, loaded: runtime.Runtime, call: Call) -> None:
        self.runtime = loaded
        self.turn_to(call)

    def steps_for(self, tokens: TokenCalls) -> _Steps:
        """New tokens first have a run that is guarded, so that an observed one need not be."""
        if not (self._steps and np.array_equal(tokens.calls, self._steps.tokens.calls)):
            self._steps = _Steps(JoinedGraph(self.runtime, tokens))
        return self._steps

    def reference(self, precise: bool = False) -> Results:
        graph, run = self.steps_for(self.feed[TOKENS]).ggml, in_float64 if precise else natively
        try:
            return dict(stream(graph.source, [LOGITS], graph.inputs, run))
        except OperationFailed as error:
            self._lacking = f"{error.operation.outputs[0]} has no reference ({error.__cause__})"
            return {}

    def reference_for(self, own: Results, keeps_draws: bool) -> Reference:
        lacking = None if own else self._lacking
        return Reference(self.reference_name, own, self.reference, lacking=lacking)

    def close(self) -> None:
        self.runtime.close()


class _Decoder(Executable):
    compiler: LlamaCompiler

    def __init__(self, compiler: LlamaCompiler, model: GgufModel) -> None:
        self.compiler, self._model = compiler, model

    def plain(self, feed: Feed) -> Outputs:
        return {LOGITS: feed[TOKENS].placed(self._model.runtime.guarded(feed[TOKENS]))}

    def observed(self, feed: Feed, observer: Observer) -> Outputs:
        steps, at, told = self._model.steps_for(feed[TOKENS]), -1, 0
        kernels, is_view, lent = steps.kernels, steps.is_view, steps.lent
        tap = observer.enter(steps.graph, steps.ggml.inputs)

        def on_node(address: int, asks: bool) -> bool:
            nonlocal at, told
            at += asks
            # All before a view has run, so it can be shown without cutting the graph once more.
            if (kernel := kernels[at]) is None or (asks and not is_view[at]):
                return kernel is not None
            tensor = library.Tensor.from_address(address)
            if (value := lent.get((at, tensor.data))) is None:
                value = value_at(address)
                if tensor.type in file.DTYPES and library.is_host(tensor.buffer):
                    lent[at, tensor.data] = value
            tap.step(kernel, {kernel.values[0]: value}, None)
            told += 1
            return not asks

        with library.quiet():
            logits = self._model.runtime.logits(feed[TOKENS], on_node)
        if told != len(steps.graph.kernels):
            raise Error("llama.cpp was interrupted before it had run all nodes. Run it again.")
        tap.leave(outputs := {LOGITS: feed[TOKENS].placed(logits)})
        return outputs

    def attributed(self, finding: Finding) -> Finding:
        return dataclasses.replace(finding, stage="codegen")

    def workarounds(self, faults: Sequence[Finding]) -> Iterator[UntriedWorkaround]:
        for changed in filter(None, (_OTHER_KERNELS.get(op.kind) for op in faults[0].suspects)):
            other = LlamaCompiler({**self.compiler.options, **changed})
            yield other.as_workaround("pass", f"options={changed!r}", self._model)

    def close(self) -> None:
        self._model.close()
