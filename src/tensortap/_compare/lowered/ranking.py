"""Measuring what each lowered segment costs, and finding few to keep in float."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from tensortap._compare.lowered.mixing import SWITCHES, Mixer, switches_of
from tensortap._compare.lowered.segments import Segment
from tensortap._compare.lowered.stages import Stages
from tensortap._compare.outcome import Outcome
from tensortap._compare.sides.onnx import OnnxSide
from tensortap._compilers.onnxruntime.optimized import plain_session
from tensortap._compilers.onnxruntime.options import UNOPTIMIZED, Options
from tensortap._compilers.onnxruntime.sessions import Session
from tensortap._core.arrays import Array
from tensortap._core.model import Feed, Outputs
from tensortap._core.progress import Budget, OutOfBudget, announce
from tensortap._core.results import Results
from tensortap._core.temporary import Folder
from tensortap._core.text import counted
from tensortap._models.onnx.graph import OnnxGraph, results_of
from tensortap._models.onnx.nodes import Proto

_PAGE = 4096  # bytes
_PROGRESS_EVERY = 100  # nodes


@dataclass(frozen=True)
class Repair:
    """The segments to keep in float, and the error of that model in a plain session."""

    kept: Sequence[Segment]
    error: float


def in_runtime(side: OnnxSide, options: Mapping[str, object]) -> Callable[[], Results]:
    """Gives the results of the current call, from one session for all calls."""
    session = plain_session(side.graph, Options.of(options))
    return lambda: results_of(_outputs(session, side.feed))


def _outputs(session: Session, feed: Feed) -> Outputs:
    return dict(zip(session.output_types, session.run(feed), strict=True))


def _error(outcome: Outcome, values: Outputs) -> float:
    """That of the worst result. A mixed model names them as the reference does."""
    outputs = {name: x for name, x in values.items() if name in outcome.matched}
    return Outcome(0, outcome.expected, outputs, {name: name for name in outputs}).error


class Ranker(contextlib.ExitStack):
    """Runs mixed models on all calls. Their weights lie in one file, so that none is held twice."""

    def __init__(
        self,
        mixer: Mixer,
        sites: Sequence[Segment],
        calls: Sequence[tuple[Outcome, Feed]],
        options: Options,
        budget: float,
    ) -> None:
        super().__init__()
        self._mixer, self._sites, self._calls, self._options = mixer, sites, calls, options
        self._budget = Budget(budget)
        self._folder = self.enter_context(Folder())
        self._tensors: dict[str, Proto] = {}
        self.is_out_of_time, self.calls_ranked = False, 0

    def _weight(self, graph: OnnxGraph, name: str, new_name: str) -> Proto:
        if new_name not in self._tensors:
            weight = graph.weight(name, aligned=False)
            is_large = weight.dtype.kind in "biuf" and weight.nbytes >= _PAGE
            store = self._in_file if is_large else onnx.numpy_helper.from_array
            self._tensors[new_name] = store(weight, new_name)
        return self._tensors[new_name]

    def _in_file(self, weight: Array, name: str) -> Proto:
        kind = onnx.helper.np_dtype_to_tensor_dtype(weight.dtype)
        tensor = onnx.TensorProto(name=name, data_type=kind, dims=weight.shape)
        tensor.data_location = onnx.TensorProto.EXTERNAL
        with (self._folder / "weights").open("ab") as file:
            file.write(bytes(-file.tell() % _PAGE))
            place = {"location": "weights", "offset": file.tell(), "length": weight.nbytes}
            file.write(np.ascontiguousarray(weight).data)
        for key, value in place.items():
            tensor.external_data.add(key=key, value=str(value))
        return tensor

    @functools.cached_property
    def _switchable(self) -> Stages:
        announce("making a model with a switch for each lowered node")
        # In a branch, an optimizer would take a quantized product for a weight-only one.
        options = self._options.at_level(UNOPTIMIZED)
        model = self._mixer.switchable(self._sites, self._weight)
        return Stages(model, lambda part: Session(part, options, folder=self._folder))

    def _switched(self, lowered: Collection[Segment], given: Feed, start: int = 0) -> Outputs:
        if self._budget.left <= 0:
            raise OutOfBudget
        switches = np.array([site in lowered for site in self._sites])
        return self._switchable.run({**given, SWITCHES: switches}, start)

    def _with_lowered(self, lowered: Collection[Segment]) -> float:
        return max(_error(x, self._switched(lowered, feed)) for x, feed in self._calls)

    def effects(self) -> dict[Segment, float]:
        """The error with one site lowered, largest first. The worst are measured first."""
        found: dict[Segment, float] = {}
        sites = sorted(self._sites, key=lambda x: (x.mismatch is not None, x.error), reverse=True)
        switches = switches_of(self._sites)
        try:
            errors = [outcome.error for outcome, _ in self._calls] if sites else []
            for at in sorted(range(len(errors)), key=lambda at: -errors[at]):
                outcome, feed = self._calls[at]
                in_float = self._switched((), feed)
                for done, site in enumerate(sites):
                    if done % _PROGRESS_EVERY == 0:
                        announce(
                            f"ranking on call {outcome.call}: {done:,} of {len(sites):,} nodes"
                        )
                    start = self._switchable.stage_of.get(switches[site], 0)
                    error = _error(outcome, self._switched({site}, in_float, start))
                    found[site] = max(error, found.get(site, 0.0))
                self.calls_ranked += 1
        except OutOfBudget:
            self.is_out_of_time = True
        return dict(sorted(found.items(), key=lambda item: item[1], reverse=True))

    def repair(self, effects: Mapping[Segment, float], bound: float) -> Repair | None:
        """The first that is within the bound, or else the nearest. None if there was no time."""
        ranked = list(dict.fromkeys([*effects, *self._sites]))
        best: Repair | None = None
        try:
            kept = self._fewest(ranked, bound)
            vars(self).pop("_switchable", None)
            more = 1
            while True:
                self._budget.spend_on(f"verifying with {counted(len(kept), 'node')} in float")
                model = self._mixer.mixed(set(ranked).difference(kept), self._weight)
                session = Session(model, self._options, folder=self._folder)
                error = max(_error(x, _outputs(session, feed)) for x, feed in self._calls)
                del session
                best = Repair(kept, error) if best is None or error < best.error else best
                if error <= bound or len(kept) == len(ranked):
                    break
                kept, more = [*kept, *[x for x in ranked if x not in kept][:more]], 2 * more
        except OutOfBudget:
            self.is_out_of_time = True
        return best

    def _fewest(self, ranked: list[Segment], bound: float) -> list[Segment]:
        """The shortest head of the ranking that will do, less those that it can do without."""

        def will_do(kept: Collection[Segment]) -> bool:
            return self._with_lowered(set(ranked).difference(kept)) <= bound

        announce("looking for few nodes to keep in float")
        low, high = 0, len(ranked)
        while high - low > 1:
            middle = min(2 * low + 1, (low + high) // 2)
            low, high = (low, middle) if will_do(ranked[:middle]) else (middle, high)
        kept, end = ranked[:high], self._budget.left / 2  # verifying needs time too
        for site in reversed(ranked[: high - 1]):
            fewer = [x for x in kept if x is not site]
            if self._budget.left > end and will_do(fewer):
                kept = fewer
        return kept
