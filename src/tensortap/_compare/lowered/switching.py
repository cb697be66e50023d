"""The mix of an ONNX model and its lowered copy, which runs in the runtime."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tensortap._compare.lowered.mixing import SWITCHES, Mixer, embedded, switches_of
from tensortap._compare.lowered.ranking import Mix, Place, Repair, listed
from tensortap._compare.lowered.segments import Segment, Segments
from tensortap._core.model import Feed, Outputs
from tensortap._core.progress import announce
from tensortap._models.onnx import saving, traits
from tensortap._numerics.matching import Matched


class SwitchedNodes(Mix):
    """`runner` is the compiler's, for such models. `keyword` is the converter's for the kept."""

    noun = "node"

    def __init__(
        self,
        segments: Segments,
        mixer: Mixer,
        calls: Sequence[tuple[Matched, Feed]],
        runner: Any,
        keyword: str,
    ) -> None:
        self._segments, self._mixer, self._calls = segments, mixer, calls
        self._runner, self._keyword = runner, keyword
        sites = [x for x in segments.all if x.is_lowered or x.reasons]
        self.segment_of = {Place(segments.node_name(x), x.main.module): x for x in sites}
        by_error = {k: (bool(x.reasons), x.error) for k, x in self.segment_of.items()}
        self.places = sorted(by_error, key=by_error.__getitem__, reverse=True)
        self.errors = [matched.error for matched, _ in calls]
        self._switches = switches_of(sites)
        self._call = functools.lru_cache(1)(calls.__getitem__)
        self._in_float = functools.lru_cache(1)(lambda at: self._run((), self._call(at)[1], 0))

    @functools.cached_property
    def _switchable(self) -> Any:
        announce("making a model with a switch for each lowered node")
        model = self._mixer.switchable(list(self._switches), self._runner.weight)
        return self._runner.in_stages(model)

    def _run(self, lowered: Collection[Place], given: Feed, start: int) -> Outputs:
        switches = np.array([place in lowered for place in self.segment_of])
        return dict(self._switchable.run({**given, SWITCHES: switches}, start))

    def error_with(self, lowered: Collection[Place], call: int) -> float:
        matched, feed = self._call(call)
        if len(lowered) != 1:
            return matched.error_of(self._run(lowered, feed, 0))
        [switch] = (self._switches[self.segment_of[place]] for place in lowered)
        start = self._switchable.stage_of.get(switch, 0)
        return matched.error_of(self._run(lowered, self._in_float(call), start))

    def repairs(self, kept: Sequence[Place]) -> Iterator[Repair]:
        vars(self).pop("_switchable", None)
        lowered = {x for place, x in self.segment_of.items() if place not in kept}

        def save(path: Path) -> None:
            saving.save(self._mixer.mixed(lowered, embedded), path)

        names = [name for place in kept for name in self._names(self.segment_of[place])]
        text = f"{self._keyword}={listed(list(dict.fromkeys(names)))}"
        yield Repair(
            kept, self._error_in_a_session(lowered) if kept else max(self.errors), text, save
        )

    def _error_in_a_session(self, lowered: Collection[Segment]) -> float:
        session = self._runner.plain(self._mixer.mixed(lowered, self._runner.weight))
        return max(matched.error_of(session(feed)) for matched, feed in self._calls)

    def _names(self, segment: Segment) -> list[str]:
        """With the names that the quantizer gives to nodes which it first rewrites, like a Gemm."""
        name = self._segments.node_name(segment)
        core = (x for x in self._segments.core(segment) if traits.is_quantized(x))
        rewritten = (x.name.removesuffix("_quant") for x in core if x.name.endswith("_quant"))
        return [name, *(x for x in rewritten if x.startswith(name))]
