"""The back end on which one side of a comparison runs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from tensortap._core.crashes import Crash
from tensortap._core.errors import Error
from tensortap._core.results import Results
from tensortap._core.side import Side
from tensortap._core.subject import Call, Subject
from tensortap._diagnose.checker import Checker
from tensortap._effects.process import return_free_memory
from tensortap._pipeline import choice
from tensortap._report.content import evidence_of, with_evidence
from tensortap._report.report import CompileError, Report


class DoesNotRun(Error):
    """The back end cannot run the model."""


class BackEnd:
    """A model's compiler, which is opened when it is needed. Eager PyTorch stands for none."""

    def __init__(self, model: Any, backend: str | None, options: Mapping[str, Any] | None) -> None:
        if options is not None and not isinstance(options, Mapping):
            raise Error(f"options must be a mapping, not {type(options).__name__}.")
        self.is_eager = backend is None and choice.registration_of(model).runs_itself
        if self.is_eager and options:
            raise Error("Eager PyTorch takes no options. Name the backend that they are for.")
        self.name = "none, eager PyTorch" if self.is_eager else backend or "ONNX Runtime"
        self._backend, self.options = backend, options
        self._subject: Subject | None = None
        self._call: Call | None = None  # that it is turned to

    def results(self, side: Side, when_turned: Callable[[], object] = lambda: None) -> Results:
        """Those of the side's current call. `when_turned` runs once the last is carried out."""
        with self._running(side):
            subject = self._turned_to(side)
            when_turned()
            return side.returned(subject.plain())

    @contextlib.contextmanager
    def _running(self, side: Side) -> Iterator[None]:
        try:
            yield
        except Crash as crash:
            raise DoesNotRun(f"{side.title} does not run. {crash}") from crash

    def _turned_to(self, side: Side) -> Subject:
        if self._subject is None:
            given = side.model, side.call, self._backend, self.options
            self._subject = choice.open_subject(*given, False)
            self.name = self._subject.name
        elif self._call is not side.call:
            self._subject.turn_to(side.call)
        self._call = side.call
        return self._subject

    def checked(self, side: Side, as_written: str, budget: float) -> Report:
        """The report of `check` on the side's current call, after the sentence `as_written`."""
        return_free_memory()
        checker = Checker(budget)
        with self._running(side):
            subject = self._turned_to(side)
        checker.judge(subject)
        checked = checker.report()
        side.notes |= dict.fromkeys(subject.notes)
        what = "is at fault" if checked.culprit else "may be at fault"
        first = f"{as_written} {subject.name} {what}."
        checked = with_evidence(checked, findings=(first, *evidence_of(checked).findings))
        if checked.verdict == "crash":
            raise CompileError(checked) from checker.crash
        return checked

    def close(self) -> None:
        """It is opened again if it is needed, without the state that earlier calls left."""
        if self._subject:
            self._subject.close()
        self._subject = None
        return_free_memory()
