"""The public report of a check, a diff or a watched call."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeAlias

from tensortap._core.errors import Error
from tensortap._core.findings import Cause, Row
from tensortap._core.lines import source_text
from tensortap._core.records import Line, Phase, Stage
from tensortap._core.subject import Scope
from tensortap._report import text

Verdict: TypeAlias = Literal["match", "benign", "fault", "diverged", "inconclusive"]


class _Keyed:
    """Lets a record be read like its JSON object."""

    def __getitem__(self, key: str) -> Any:
        return vars(self)[key]


@dataclass(frozen=True)
class Coverage(_Keyed):
    steps: int
    checked: int


@dataclass(frozen=True)
class Unchecked(_Keyed):
    step: str
    reason: str


@dataclass(frozen=True)
class Workaround(_Keyed):
    scope: Scope
    text: str
    verified: bool


@dataclass(frozen=True)
class Culprit:
    """Where the program first goes wrong. `lines` come likeliest first."""

    stage: Stage | None
    pass_name: str | None
    phase: Phase
    ops: tuple[str, ...]
    values: tuple[str, ...]
    lines: tuple[Line, ...]
    module: str | None


@dataclass(frozen=True)
class Evidence:
    """What the views show beyond the JSON keys."""

    # Sentences that say what was found, most important first.
    findings: tuple[str, ...] = ()
    # Sentences that say how far that can be trusted, on one line.
    scope: tuple[str, ...] = ()
    # The place to show: the culprit's, or where a harmless difference grows.
    lines: tuple[Line, ...] = ()
    module: str | None = None
    code: tuple[str, ...] = ()  # its operations, for a model without source lines
    step: int | None = None  # the index of its row
    rows: tuple[Row, ...] = ()
    headline: str | None = None  # in place of the verdict
    # The code on a line. A recording brings its own, since the files that it names are not read.
    source: Callable[[Line], str] = source_text
    recordings: tuple[str, ...] = ()  # the two that were compared, under `diff`
    # Verifies a reproducer and writes it, or raises.
    save_repro: Callable[[Path], None] | None = None


@dataclass(frozen=True)
class Report:
    """A verdict and its evidence. Print it, or see `to_dict` for the JSON form."""

    verdict: Verdict
    cause: Cause | None = None
    undisturbed: bool | None = None
    coverage: Coverage = Coverage(0, 0)
    unchecked: tuple[Unchecked, ...] = ()
    warnings: tuple[str, ...] = ()
    culprit: Culprit | None = None
    workaround: Workaround | None = None
    schema: int = 1
    _evidence: Evidence = field(default=Evidence(), repr=False, compare=False)

    def __str__(self) -> str:
        return text.render(self).plain

    def to_dict(self) -> dict[str, Any]:
        """The report as plain data, ready for `json.dumps`."""
        return {"schema": self.schema, **_plain(self)}

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write the report as one HTML file that works offline."""
        from tensortap._report import html

        html.save(html.of_report(self), Path(path))

    def _repr_html_(self) -> str:
        from tensortap._report import html

        return html.inline(html.of_report(self))

    def save_repro(self, path: str | os.PathLike[str]) -> None:
        """Write a script that shows the fault with the compiler alone, after running it.

        Raises `Error`, and writes nothing, where no script reproduces the fault.
        """
        if self.verdict != "fault":
            raise Error(f"There is no fault to reproduce: the verdict is {self.verdict}.")
        if self._evidence.save_repro is None:
            raise Error(
                "No reproducer was written: the fault was not cut out of the model. "
                "The warnings of the report say why; a larger budget may help."
            )
        self._evidence.save_repro(Path(path))


def coverage_of(rows: tuple[Row, ...]) -> tuple[Coverage, tuple[Unchecked, ...]]:
    unchecked = tuple(Unchecked(row.step.name, row.unchecked) for row in rows if row.unchecked)
    return Coverage(len(rows), len(rows) - len(unchecked)), unchecked


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        public = (f.name for f in dataclasses.fields(value) if not f.name.startswith("_"))
        return {name: _plain(getattr(value, name)) for name in public}
    return [_plain(item) for item in value] if isinstance(value, tuple) else value
