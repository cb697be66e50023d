"""The values that can be asked for, and choosing among them by pattern."""

from __future__ import annotations

import difflib
import fnmatch
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath

from tensortap._core.errors import Error
from tensortap._core.graph import Graph, Kernel
from tensortap._core.observer import Observer, Tap
from tensortap._core.records import Line, Step, Value
from tensortap._core.text import listing
from tensortap._observe.numbering import Labels, Numbering

_SOURCE_LINE = re.compile(r"(.+):([0-9]{1,9})", re.DOTALL)


@dataclass(frozen=True)
class Candidate:
    """A value that can be selected."""

    name: str
    module: str | None
    lines: tuple[Line, ...]


class Patterns:
    """Patterns: globs on the name or the module path, or source lines such as `model.py:42`."""

    def __init__(self, select: str | Sequence[str]) -> None:
        patterns = [select] if isinstance(select, str) else select
        if not isinstance(patterns, list | tuple | set | frozenset) or not patterns:
            raise Error(f"select must be a pattern or a list of patterns, not {select!r}.")
        for pattern in patterns:
            if not isinstance(pattern, str) or not pattern.strip():
                raise Error(f"{pattern!r} is not a pattern. Try 'encoder.*' or 'model.py:42'.")
        self.patterns: tuple[str, ...] = tuple(pattern.strip() for pattern in patterns)

    def matches(self, candidate: Candidate) -> bool:
        return any(_matches(pattern, candidate) for pattern in self.patterns)

    def require_match(self, candidates: Sequence[Candidate]) -> None:
        """Raise, showing what exists, if one of the patterns matches nothing."""
        for pattern in self.patterns:
            if not any(_matches(pattern, candidate) for candidate in candidates):
                raise Error(f"select={pattern!r} matches no value.{_offer(pattern, candidates)}")


def _matches(pattern: str, candidate: Candidate) -> bool:
    # A module path is also tried below a root, so that "*.h.3*" finds a top-level "h.3".
    paths = [candidate.module, f".{candidate.module}"] if candidate.module else []
    if any(
        text == pattern or fnmatch.fnmatchcase(text, pattern) for text in [candidate.name, *paths]
    ):
        return True
    if place := _SOURCE_LINE.fullmatch(pattern):
        parts = PurePath(place[1]).parts
        return any(
            line.line == int(place[2]) and PurePath(line.file).parts[-len(parts) :] == parts
            for line in candidate.lines
        )
    return False


def _offer(pattern: str, candidates: Sequence[Candidate]) -> str:
    kinds = {
        "Values": [candidate.name for candidate in candidates],
        "Modules": [candidate.module for candidate in candidates if candidate.module],
        "Lines": [str(candidate.lines[0]) for candidate in candidates if candidate.lines],
    }
    return "".join(
        f"\n  {kind}: {listing(closest_first(pattern, texts))}"
        for kind, texts in kinds.items()
        if texts
    )


def closest_first(wanted: str, texts: Iterable[str]) -> list[str]:
    unique = list(dict.fromkeys(texts))
    close = difflib.get_close_matches(wanted.strip("*")[:200], unique, n=4, cutoff=0.5)
    return list(dict.fromkeys([*close, *unique]))


def candidate(kernel: Kernel, name: str, labels: Labels) -> Candidate:
    origin = kernel.producers.get(name, kernel)
    return Candidate(labels.name(name), origin.module, origin.lines)


class Catalog(Observer):
    """Every step of one call, and every value that can be asked for."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.candidates: list[Candidate] = []
        self._numbering = Numbering()

    def enter(self, graph: Graph, inputs: Mapping[str, Value]) -> Tap:
        labels = self._numbering.enter(graph)
        for kernel in graph.kernels:
            self.steps.append(labels.next_step(kernel))
            names = (*graph.fused[kernel], *kernel.values)
            self.candidates.extend(candidate(kernel, name, labels) for name in names)
        return Tap()
