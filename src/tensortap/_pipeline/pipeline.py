"""The subject for any model, with or without a conversion, under any `Compiler`."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import heapq
import threading
import typing
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from tensortap._core.crashes import Crash, native
from tensortap._core.experiments import Failure, Fragments, Passes, Scope, UntriedWorkaround
from tensortap._core.findings import Audit, Finding, Severity
from tensortap._core.model import Compiler, Executable, Feed, Model
from tensortap._core.observer import Observer
from tensortap._core.records import Stage, Value
from tensortap._core.results import Reference, Results
from tensortap._core.subject import Call, Subject
from tensortap._numerics import results
from tensortap._pipeline.probes import CompiledAlone, OpenModel, SuspectsJudge

_MOST_OTHER_SHAPES = 8


class Pipeline(Subject):
    """A model on its way through a conversion and a compiler. No run changes it or its inputs."""

    def __init__(self, model: object, call: Call, compiler: Compiler, opener: OpenModel) -> None:
        self._given, self._call, self._compiler, self._open = model, call, compiler, opener
        self._model = opener(model, call)
        self.name, self.reference_name = compiler.name, self._model.reference_name
        # For calls that the example's does not fit. One that is pushed out removes its own files.
        self._others = collections.deque[tuple[Model, Executable]](maxlen=_MOST_OTHER_SHAPES)
        self._compiling = threading.RLock()
        self._faults: list[Finding] = []  # a workaround may have to cure several

    @functools.cached_property
    def _executable(self) -> Executable:
        return self._compiler.executable_of(self._model)

    @property
    def stand_in(self) -> str | None:
        return self._executable.stand_in

    @property
    def notes(self) -> Sequence[str]:
        return [*self._model.notes, *self._executable.notes]

    @property
    def samples(self) -> Mapping[str, Value]:
        return {} if self._executable.imports or self.stand_in else self._model.samples

    def run(self, call: Call | None, observer: Observer) -> object:
        model, executable, feed = self._compiled_for(call)
        return model.returned(executable.resumed(feed, observer))

    def trial(self, call: Call | None, observer: Observer) -> None:
        _, executable, feed = self._compiled_for(call)
        executable.trial(feed, observer)

    def _compiled_for(self, call: Call | None) -> tuple[Model, Executable, Feed]:
        with self._compiling:
            if call is None:
                return self._model, self._executable, self._model.feed
            for model, executable in [(self._model, self._executable), *self._others]:
                if model.fits(call) and executable.fits(feed := model.feed_of(call)):
                    return model, executable, feed
            model = self._model if self._model.fits(call) else self._open(self._given, call)
            feed = model.feed_of(call)
            self._others.append((model, self._compiler.compile(model.converted, feed)))
            return *self._others[-1], feed

    def turn_to(self, call: Call) -> None:
        self._faults.clear()
        self._call = call
        if not (self._model.turn_to(call) and self._executable.fits(self._model.feed)):
            self.close()
            self._model = self._open(self._given, call)

    def reference(self, precise: bool = False) -> Results:
        return self._model.reference(precise)

    def reference_for(self, compiled: Results, own: Results) -> Reference:
        keeps_draws = not self._model.crash and self._executable.keeps_draws
        return self._model.reference_for(own, keeps_draws)

    def plain(self) -> Results:
        try:
            outputs = native.run(lambda: self._executable.plain(self._model.feed))
        except Crash as crash:
            self._model.refuse_if_invalid(crash)
            raise
        return self._model.results(outputs)

    def observed(self, observer: Observer) -> Results:
        observer = self._model.converted.noting_draws(observer)
        return self._model.results(self._executable.observed(self._model.feed, observer))

    def as_one_step(self, observer: Observer) -> None:
        self._executable.as_one_step(self._model.feed, observer)

    def earlier_stages(self, reference: Reference, wrong: Collection[str]) -> Iterator[Audit]:
        for audits in (self._model.audits, lambda: self._executable.audits(self._model.feed)):
            for audit in audits():
                self._faults += [x for x in audit.findings if x.mismatch.severity is Severity.MAJOR]
                yield audit

    def attributed(self, finding: Finding) -> Finding:
        return finding if finding.source or finding.crash else self._executable.attributed(finding)

    def passes(self, finding: Finding, failure: Failure | None) -> Iterator[Passes]:
        if finding.source or (finding.crash and finding.stage):  # it arose before any pass
            return
        faulty = {} if failure or finding.crash else self.plain()

        def cures(stage: Stage, off: Sequence[str] | None) -> bool:
            if off is None and stage == "graph-pass":
                compiler = self._compiler.unoptimized()
            else:
                compiler = self._compiler.without(off or self._executable.passes()[stage])
            if failure:
                assert isinstance(failure.fragments, CompiledAlone)
                alone = dataclasses.replace(failure.fragments, compiler=compiler)
                return alone.probe(failure.operations) is None
            if finding.crash:
                return not finding.crash.recurs_in(lambda: compiler.run(self._model))
            return self._cures(compiler, finding, faulty)

        for stage, names in self._executable.passes().items():
            if (finding.stage, stage) != ("conversion", "graph-pass"):
                yield Passes(stage, names, functools.partial(cures, stage), self._compiler.title_of)

    def _cures(self, compiler: Compiler, finding: Finding, faulty: Results) -> bool:
        """Judged at the suspects, so that another fault or a tie elsewhere does not count."""
        model, judge = self._model, SuspectsJudge(finding)
        with contextlib.closing(compiler.executable_of(model)) as executable:
            # A value that a pass computes in advance is in no kernel.
            if not results.differing(model.results(executable.plain(model.feed)), faulty):
                return False
            executable.observed(model.feed, judge)
        return judge.is_right

    def fragments(self, finding: Finding) -> Iterator[Fragments]:
        for cutter in self._model.cutters(finding):
            yield CompiledAlone(cutter, self._compiler, self._open, finding.crash)

    def workarounds(self, finding: Finding) -> Iterable[UntriedWorkaround]:
        if self._model.crash:
            return self._model.workarounds(
                finding, self._compiler.executable_of(self._model.blank())
            )
        own = self._executable.workarounds([finding, *self._faults])
        return heapq.merge(
            (self._with_subject(untried.then(self._model.results)) for untried in own),
            self._model.workarounds(finding, self._executable),
            key=lambda untried: typing.get_args(Scope).index(untried.scope),
        )

    def _with_subject(self, untried: UntriedWorkaround) -> UntriedWorkaround:
        opening = functools.partial(Pipeline, self._given, self._call, untried.compiler, self._open)
        return dataclasses.replace(untried, subject=opening) if untried.compiler else untried

    def close(self) -> None:
        others = (part for pair in self._others for part in pair)
        for part in filter(None, [vars(self).pop("_executable", None), self._model, *others]):
            part.close()
        self._others.clear()
