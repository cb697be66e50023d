"""The files of a recording, and the records in them. docs/recordings.md describes both."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tensortap._core.findings import Cause
from tensortap._core.records import Line, Phase
from tensortap._report.content import Coverage, Culprit, Unchecked, Verdict, Workaround

FORMAT = "tensortap-recording"
VERSION = 1

MANIFEST = "manifest.json"
STEPS = "steps.jsonl"
EVENTS = "events.jsonl"
FINDINGS = "findings.jsonl"
OPERATIONS = "operations.jsonl"
ENDING = "end.json"
VALUES = "values"

_PART = re.compile(r"rank-(0|[1-9][0-9]{0,8})")


def part_name(rank: int) -> str:
    return f"rank-{rank}"


def rank_of(name: str) -> int | None:
    found = _PART.fullmatch(name)
    return int(found[1]) if found else None


def files_in(recording: Path) -> Iterator[Path]:
    parts = (part for part in recording.absolute().glob("*") if rank_of(part.name) is not None)
    return (file for part in parts for file in part.rglob("*"))


def value_file(number: int) -> str:
    return f"{VALUES}/{number:06d}.safetensors"


@dataclass(frozen=True)
class Manifest:
    format: str
    version: int
    rank: int
    ranks: int
    title: str
    libraries: dict[str, str]


@dataclass(frozen=True)
class ResultRecord:
    name: str
    dtype: str
    shape: tuple[int, ...]
    file: int


@dataclass(frozen=True)
class Ending:
    """Written last. The sizes show a file that was cut short between two lines."""

    sizes: dict[str, int]
    complete: bool
    results: tuple[ResultRecord, ...] | None = None  # of its one call, if it is known to have one


@dataclass(frozen=True)
class SourceRecord:
    line: Line
    text: str
    digest: str  # of the whole file


@dataclass(frozen=True)
class DefinitionRecord:
    start: Line
    texts: tuple[str, ...]


@dataclass(frozen=True)
class OperationRecord:
    code: str
    line: Line | None


@dataclass(frozen=True)
class StepRecord:
    index: int
    name: str
    values: tuple[str, ...]
    ops: tuple[str, ...]
    lines: tuple[Line, ...]
    module: str | None
    phase: Phase
    code: str
    reads: tuple[str, ...]
    hidden: tuple[str, ...]
    operations: tuple[OperationRecord, ...]


@dataclass(frozen=True)
class ValueRecord:
    name: str
    step: int  # its place among the step records
    lines: tuple[Line, ...]
    module: str | None
    recomputed: bool


@dataclass(frozen=True)
class NoteRecord:
    text: str


@dataclass(frozen=True)
class FindingRecord:
    """A report, without its table of steps."""

    call: int
    verdict: Verdict
    cause: Cause | None
    undisturbed: bool | None
    coverage: Coverage
    unchecked: tuple[Unchecked, ...]
    warnings: tuple[str, ...]
    culprit: Culprit | None
    workaround: Workaround | None
    headline: str | None
    findings: tuple[str, ...]
    scope: tuple[str, ...]
    lines: tuple[Line, ...]
    module: str | None
    code: tuple[str, ...]
    step: int | None


# Each line of these files is an object with one key, which says what the record is.
KINDS: dict[str, dict[str, type]] = {
    STEPS: {
        "source": SourceRecord,
        "definition": DefinitionRecord,
        "step": StepRecord,
        "value": ValueRecord,
    },
    FINDINGS: {"source": SourceRecord, "note": NoteRecord, "finding": FindingRecord},
}
