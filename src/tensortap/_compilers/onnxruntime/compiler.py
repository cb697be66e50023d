"""ONNX Runtime as a `Compiler`."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence

from tensortap._compilers.onnxruntime import narrow_products, partitions, sessions
from tensortap._compilers.onnxruntime.optimized import OptimizedGraph, plain_session
from tensortap._compilers.onnxruntime.options import (
    OPTIMIZERS,
    UNOPTIMIZED,
    Options,
    entry_code,
    family,
)
from tensortap._core.crashes import Crash, native
from tensortap._core.experiments import Code, Scope, UntriedWorkaround
from tensortap._core.findings import Audit, Finding
from tensortap._core.graph import Operation
from tensortap._core.model import Compiler, Executable, Feed, Model, Outputs
from tensortap._core.observer import Observer
from tensortap._core.precision import ReducedPrecision
from tensortap._core.records import Stage, Value
from tensortap._models.onnx import traits
from tensortap._models.onnx.closed import ClosedExecutable, ClosedGraph
from tensortap._models.onnx.model import OnnxModel
from tensortap._numerics.pairing import audit_pairs

_AN_ARGUMENT = "# As an argument of onnxruntime.InferenceSession:"
_PRODUCT = re.compile("MatMul|Gemm|Conv|Attention|LSTM")
_WITHOUT_SATURATION = "session.x64quantprecision", "1"
_SATURATES = (
    "Its 8-bit products saturate: without VNNI, an x86 processor adds each pair of them in 16 "
    "bits. Quantizing with reduce_range=True avoids that too."
)
_NO_ENGINE_CACHE = (
    "TensorRT's cache of engines was not used, so a stale one in it would pass unseen."
)


@dataclasses.dataclass(frozen=True)
class OrtCompiler(Compiler):
    """The runtime, with the options of a session."""

    options: Options
    name = "ONNX Runtime"

    @staticmethod
    def of(options: Mapping[str, object]) -> OrtCompiler:
        sessions.require_supported()
        return OrtCompiler(Options.of(options))

    def precision(self, op: Operation, inputs: Sequence[Value]) -> ReducedPrecision | None:
        return self.options.precision(op, inputs)

    def compile(self, model: Model, feed: Feed) -> Executable:
        assert isinstance(model, OnnxModel)
        executable = _Executable(self, model)
        is_on_cpu = self.options.providers == Options.providers
        return executable if is_on_cpu or executable.opens() else _Partitioned(self, model)

    def without(self, passes: Sequence[str]) -> OrtCompiler:
        return OrtCompiler(self.options.without(passes))

    def unoptimized(self) -> OrtCompiler:
        return OrtCompiler(self.options.at_level(UNOPTIMIZED))

    def title_of(self, passes: Sequence[str]) -> str:
        return family(passes)


class _Sessions(Executable):
    """What does not depend on whether the kernels can be seen."""

    compiler: OrtCompiler
    imports = False
    is_dear = False  # to make a session for

    def __init__(self, compiler: OrtCompiler, model: OnnxModel) -> None:
        self.compiler, self._options = compiler, compiler.options
        self.model, self._graph = model, model.graph
        self._kept: sessions.Session | None = None
        self._keeps = self.is_dear and not traits.draws(self._graph.nodes)

    def plain(self, feed: Feed) -> Outputs:
        """A first call frees its weights. Only a new session draws the same numbers again."""
        session = self._kept or self._session()
        self._kept = session if self._keeps else None
        self._keeps = not traits.draws(self._graph.nodes)
        return dict(zip(self._graph.output_names, session.run(feed), strict=True))

    def _session(self) -> sessions.Session:
        session, options = plain_session(self._graph, self._options), self._options
        if options.providers != Options.providers:
            busy = {x.ep_name for x in session.partitions}
            idle = [
                x for x in options.provider_names if busy and x not in {*busy, *Options.providers}
            ]
            self.notes = [
                f"{name} took no node of the model, so it was not checked." for name in idle
            ]
            self.notes += [_NO_ENGINE_CACHE] * (options != options.without_engine_cache())
        return session

    def passes(self) -> Mapping[Stage, Sequence[str]]:
        return {"graph-pass": OPTIMIZERS}

    def workarounds(self, faults: Sequence[Finding]) -> Iterator[UntriedWorkaround]:
        def setting(
            scope: Scope, text: str, options: Options, cause: str | None = None
        ) -> UntriedWorkaround:
            return OrtCompiler(options).as_workaround(scope, text, self.model, cause)

        has_product = any(_PRODUCT.search(op.kind) for op in faults[0].suspects)
        if has_product and any(map(traits.is_quantized, self._graph.nodes)):
            wider = self._options.with_entry(*_WITHOUT_SATURATION)
            yield setting("pass", entry_code(*_WITHOUT_SATURATION), wider, _SATURATES)
        if faults[0].passes:
            fewer = self._options.without(faults[0].passes)
            text = f"{_AN_ARGUMENT}\ndisabled_optimizers={list(fewer.disabled_optimizers)!r}"
            yield setting("pass", text, fewer)
        for level in self._options.lower_levels():
            text = f"options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.{level}"
            yield setting("backend", text, self._options.at_level(level))
        if self._options.providers != Options.providers:
            text = f"{_AN_ARGUMENT}\nproviders={list(Options.providers)}"
            yield setting("backend", text, self._options.on_cpu())

    def code(self) -> tuple[Code, Code]:
        compiling = Code(self._options.code(), ["import onnxruntime"], [sessions.VERSION])
        return compiling, Code(["outputs = session.run(None, feed)"])


class _Partitioned(_Sessions, ClosedExecutable):
    """A model of which a provider compiles parts. Each is one step."""

    is_dear = True  # an engine may take minutes to build

    @property
    def graph(self) -> ClosedGraph:
        return self._graph

    def steps(self) -> Sequence[Sequence[str]]:
        return partitions.steps(self._graph, self._options)

    def with_outputs(self, added: Sequence[str]) -> Callable[[Feed], Outputs]:
        session = partitions.with_outputs(self._graph, added, self._options)
        return lambda feed: dict(zip(session.output_types, session.run(feed), strict=True))


class _Executable(_Sessions):
    @functools.cached_property
    def _optimized(self) -> OptimizedGraph:
        optimized = OptimizedGraph(self._graph, self._options)
        self.keeps_draws = optimized.keeps_draws
        return optimized

    def opens(self) -> bool:
        """A graph with the nodes of a provider that compiles cannot be saved."""
        try:
            return bool(native.run(lambda: self._optimized))
        except Crash:
            return False

    def observed(self, feed: Feed, observer: Observer) -> Outputs:
        return self._optimized.run(feed, observer, afresh=True, keeps=False)

    def trial(self, feed: Feed, observer: Observer) -> Outputs:
        return self._optimized.run(feed, observer, afresh=True, keeps=True)

    def resumed(self, feed: Feed, observer: Observer) -> Outputs:
        return self._optimized.run(feed, observer, afresh=False, keeps=True)

    def audits(self, feed: Feed) -> Iterator[Audit]:
        """Judge the precision that the optimizers gave up, and the outputs that they computed."""
        graph = self._graph
        yield narrow_products.audit(graph, feed, self._optimized.graph.kernels)
        if folded := self._optimized.folded:
            names = [name for name in graph.source.producers if name in folded]
            inputs = graph.with_defaults(feed)
            yield audit_pairs("graph-pass", graph.source, inputs, names, map(folded.get, names))

    def attributed(self, finding: Finding) -> Finding:
        own = self._graph.source.producers
        if any(op.outputs[0] in own for op in finding.suspects) or finding.step is None:
            return finding
        served = self._optimized.kernel_served_by(finding.step.index)
        suspects = [op for op in reversed(served.shown_operations) if op.outputs[0] in own]
        return dataclasses.replace(finding, suspects=tuple(suspects) or finding.suspects)

    def close(self) -> None:
        self._kept = None
        if optimized := vars(self).pop("_optimized", None):
            optimized.close()
