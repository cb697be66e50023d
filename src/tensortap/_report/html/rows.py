"""Steps and values as the compact data that the script draws."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from tensortap._core.findings import Picture, Row
from tensortap._core.records import Line, Step, anatomy_of
from tensortap._core.text import printable
from tensortap._report.content import Culprit
from tensortap._report.html.generated import GeneratedCode
from tensortap._report.summary import Period
from tensortap._report.trace import TraceRow, own_code

_MOST_LINES = 4
_MOST_OPERATIONS = 60
_SHADES = 9


class Encoder:
    """Collects the rows of one page, and each source line once."""

    def __init__(self, source: Callable[[Line], str]) -> None:
        self._rows: list[dict[str, Any]] = []
        self._steps: list[Step] = []
        self._source = source
        self._lines: dict[Line, int] = {}
        self._holders: dict[str, int] = {}

    def data(self, kind: str, focus: int | None) -> dict[str, Any]:
        rows, code = self._rows, GeneratedCode()
        # If there is not room for all code, that of the steps in question comes first.
        for at in sorted(range(len(rows)), key=lambda at: (at != focus, "bad" not in rows[at])):
            if (entries := code.of(self._steps[at])) is not None:
                rows[at]["generated"] = entries
        lines = [(printable(str(line)), printable(self._source(line))) for line in self._lines]
        return {"kind": kind, "rows": rows, "lines": lines, "texts": [*code.texts], "focus": focus}

    def add_judged(self, row: Row, culprit: Culprit | None, effects: Mapping[str, float]) -> None:
        """A fused step that holds the `culprit` goes by that name and line, not by its last."""
        step = row.step
        names = culprit.values if culprit else ()
        blamed = made_by(step, names)[-1:]
        is_fused_away = any(name not in step.values for name in blamed)
        lines = culprit.lines[:1] if culprit and blamed else ()
        theirs = row.counterpart or step
        nodes = (row.node, theirs.module, *map(str, theirs.lines))
        node = next((x for x in nodes if x in effects), None)
        self._add(
            step,
            (*blamed, step.name, *step.values, *anatomy_of(step).hidden),
            row.reads,
            tuple(dict.fromkeys([*lines, *step.lines])),
            module=culprit.module if culprit and blamed else step.module,
            blamed=[printable(name) for name in names] if blamed else None,
            error=_number(row.error),
            allowance=_number(row.allowance),
            accumulated=_number(row.accumulated),
            bad=row.wrong,
            node=node,
            effect=_number(effects.get(node or "")),
            unchecked=row.unchecked,
            counterpart=row.counterpart and self._code(row.counterpart, row.counterpart.name),
            type=row.picture.description if row.picture and not is_fused_away else None,
            picture=_picture(row.picture),
        )

    def add_traced(
        self, row: TraceRow, history: dict[int, Period] | None = None, blamed: Sequence[str] = ()
    ) -> None:
        anatomy, found = anatomy_of(row.step), row.statistics
        figures = found and [found.low, found.high, found.mean, found.nans, found.infinities]
        self._add(
            row.step,
            (row.name, *(() if row.recomputed else anatomy.hidden)),
            anatomy.reads,
            tuple(dict.fromkeys([*row.lines, *row.step.lines])),
            module=row.module,
            type=found and f"{found.dtype}{list(found.shape)}",
            statistics=figures and [_number(figure) for figure in figures],
            bad=row.has_nans or bool(blamed),
            blamed=[printable(name) for name in blamed] or None,
            recomputed=row.recomputed,
            seconds=_number(row.seconds),
            picture=_picture(row.picture),
            history=[_period(*entry) for entry in sorted(history.items())] if history else None,
        )

    def _add(
        self,
        step: Step,
        names: tuple[str, ...],
        reads: Iterable[str],
        lines: tuple[Line, ...],
        **more: Any,
    ) -> None:
        row = {
            "number": step.index,
            "name": names[0],
            **self._code(step, names[0]),
            "lines": [self._line(line) for line in lines[:_MOST_LINES]],
            "reads": sorted({self._holders[name] for name in reads if name in self._holders}),
            "backward": step.phase == "backward",
            **more,
        }
        self._holders.update(dict.fromkeys(names, len(self._rows)))
        self._steps.append(step)
        self._rows.append(
            {
                key: printable(value) if isinstance(value, str) else value
                for key, value in row.items()
                if value is not None and value is not False
            }
        )

    def _code(self, step: Step, name: str) -> dict[str, Any]:
        operations = anatomy_of(step).operations or ((str(step), None),)
        return {
            "code": printable(own_code(step, name)),
            "size": len(operations),
            "operations": [
                [printable(code), None if line is None else self._line(line)]
                for code, line in operations[-_MOST_OPERATIONS:]
            ],
        }

    def _line(self, line: Line) -> int:
        return self._lines.setdefault(line, len(self._lines))


def made_by(step: Step, names: Iterable[str]) -> list[str]:
    targets = (code.partition(" = ")[0].split(", ") for code, _ in anatomy_of(step).operations)
    made = {*step.values, *(name for some in targets for name in some)}
    return [name for name in names if name in made]


def _number(value: float | None) -> float | None:
    """Five digits keep the file small, and JSON has no infinity."""
    if value is None or isinstance(value, int):
        return value
    return None if math.isnan(value) else float(f"{max(min(value, 1e308), -1e308):.5g}")


def _period(index: int, period: Period) -> list[float | None]:
    figures = map(_number, (period.low, period.high, period.mean))
    return [index, *figures, period.nans + period.infinities]


def _picture(picture: Picture | None) -> dict[str, Any] | None:
    if picture is None:
        return None
    errors = [error for row in picture.error_map for error in row]
    largest = max(filter(math.isfinite, errors), default=0.0)

    def shade(error: float) -> str:
        """A digit that is 0 only for no error at all, or "x" where a NaN or infinity disagrees."""
        if not math.isfinite(error):
            return "x"
        return str(math.ceil(error / largest * _SHADES) if error else 0)

    return {
        "type": printable(picture.description),
        "low": _number(picture.low),
        "high": _number(picture.high),
        "bins": picture.histogram,
        "leftOut": picture.left_out,
        "isSample": picture.is_sample,
        "map": ["".join(map(shade, row)) for row in picture.error_map],
        "largest": _number(largest),
        "moment": picture.moment,
    }
