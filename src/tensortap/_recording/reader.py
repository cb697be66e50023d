"""Opening a recording. It needs no framework, and runs nothing that the files say."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path

from tensortap._core.arrays import Array
from tensortap._core.errors import Error
from tensortap._core.records import Step
from tensortap._core.text import counted, listing, printable
from tensortap._observe.select import closest_first
from tensortap._recording import layout
from tensortap._recording.part import NewerFormat, RankFolder, RecordedEvent
from tensortap._report.content import evidence_of
from tensortap._report.summary import RecordedFinding


def open_recording(path: str | os.PathLike[str]) -> Recording:
    """Open the folder that `--record` or `record=` wrote.

    Returns:
        A recording, which yields its `Event`s in order, and has `steps` and `value(name)`.
        A damaged one opens as far as it is sound, with a warning that names the damage.

    Raises:
        Error: The folder is not a recording, or is of a later format.

    >>> def model(x):
    ...     doubled = x * 2
    ...     return doubled.sum()
    >>> with tt.watch(record="run", select="doubled"):
    ...     _ = torch.compile(model)(torch.ones(2))
    >>> tt.open_recording("run").value("doubled").tolist()
    [2.0, 2.0]
    """
    recording = Recording(path)
    if recording.damage:
        warnings.warn(printable(" ".join(recording.damage)), stacklevel=2)
    return recording


class Recording:
    """A recorded run. Iterate for its events, rank by rank. Values are read on demand."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not isinstance(path, str | os.PathLike):
            raise Error(f"Give the folder of a recording, not a {type(path).__name__}.")
        self.path = Path(path)
        self._parts: dict[int, RankFolder] = {}
        unreadable = []
        for rank in _ranks_in(self.path):
            try:
                self._parts[rank] = RankFolder(self.path, rank)
            except NewerFormat:
                raise
            except Error as error:
                unreadable.append(str(error))
        if not self._parts:
            raise Error(f"{unreadable[0]} The recording cannot be opened without it.")
        expected = max(part.manifest.ranks for part in self._parts.values())
        if len(self._parts) + len(unreadable) < expected:
            unreadable.append(
                f"{self.path} has the parts of only {len(self._parts)} of {expected:,} ranks. "
                "Copy the rank folders of the other machines into it."
            )
        self.damage = (*unreadable, *(x for part in self._parts.values() for x in part.damage))

    def __repr__(self) -> str:
        calls, ranks = counted(len(self.calls), "call"), counted(len(self.ranks), "rank")
        return f"<Recording {self.path}: {counted(len(self.steps), 'step')}, {calls}, {ranks}>"

    def __iter__(self) -> Iterator[RecordedEvent]:
        for part in self._parts.values():
            yield from part.events()

    @property
    def steps(self) -> tuple[Step, ...]:
        """The distinct steps of the lowest rank, in the order in which they first ran."""
        return tuple(first_part(self).steps)

    @property
    def ranks(self) -> tuple[int, ...]:
        return tuple(self._parts)

    @property
    def calls(self) -> tuple[int, ...]:
        return tuple(sorted({call for part in self._parts.values() for call in part.spans}))

    def value(self, name: str, *, call: int = 0, rank: int = 0) -> Array:
        """One value that was kept, as a NumPy array."""
        if rank not in self._parts:
            raise Error(f"{self.path} has no rank {rank!r}. It has: {_numbers(self.ranks)}.")
        part = self._parts[rank]
        if call not in part.spans:
            raise Error(f"{self.path} has no call {call!r}. It has: {_numbers(self.calls)}.")
        names = []
        for event in part.events(call):
            if event.name == name and (value := event.value) is not None:
                return value
            names.append(event.name)
        if name in names:
            raise Error(
                f"Only statistics of {printable(name)} were kept in call {call}. "
                "Record again, and select it."
            )
        closest = listing(closest_first(str(name), names), most=5)
        raise Error(f"No value is named {name!r} in call {call}. The closest are: {closest}.")


def parts_of(recording: Recording) -> Mapping[int, RankFolder]:
    """By rank, lowest first. They are private to users, and so not an attribute."""
    return recording._parts


def first_part(recording: Recording) -> RankFolder:
    return next(iter(recording._parts.values()))


def findings_in(recording: Recording) -> list[RecordedFinding]:
    """The earliest across ranks first: one rank's NaN reaches the others at a later step."""
    return sorted((x for part in recording._parts.values() for x in part.findings), key=_moment)


def _moment(finding: RecordedFinding) -> tuple[int, bool, float, int]:
    culprit, step = finding.report.culprit, evidence_of(finding.report).step
    backward = culprit is not None and culprit.phase == "backward"
    return finding.call, backward, math.inf if step is None else step, finding.rank


def _numbers(numbers: tuple[int, ...]) -> str:
    return listing([str(number) for number in numbers]) or "none"


def _ranks_in(folder: Path) -> list[int]:
    try:
        names = os.listdir(folder)
    except FileNotFoundError as error:
        raise Error(f"{folder} does not exist. Give the folder that was recorded to.") from error
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise Error(f"Cannot open {folder} as a recording: {cause}. Give its folder.") from error
    ranks = sorted(rank for rank in map(layout.rank_of, names) if rank is not None)
    if not ranks:
        hint = "Give the folder above it." if layout.MANIFEST in names else "Check the path."
        raise Error(f"{folder} is not a recording: it has no rank-0 folder. {hint}")
    return ranks
