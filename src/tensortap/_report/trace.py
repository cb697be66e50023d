"""The values of a run as a table."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from rich.cells import cell_len
from rich.text import Text

from tensortap._core.findings import Picture
from tensortap._core.lines import source_text
from tensortap._core.records import Line, Step, anatomy_of
from tensortap._core.text import counted, printable
from tensortap._observe.statistics import Statistics

_WIDEST_CODE, _NARROWEST_CODE = 64, 28
_SLOWEST = 5
_RIGHT_ALIGNED = {"step", "min", "max", "mean", "NaN", "inf", "time"}


@dataclass(frozen=True)
class TraceRow:
    """A value, or a step that yields none."""

    step: Step
    name: str
    lines: tuple[Line, ...]
    module: str | None
    statistics: Statistics | None = None
    recomputed: bool = False
    seconds: float | None = None  # its step's, in the step's last row
    picture: Picture | None = None

    @property
    def has_nans(self) -> bool:
        """Infinities are not singled out like this, since attention masks are full of them."""
        return self.statistics is not None and self.statistics.nans > 0


@dataclass(frozen=True)
class TraceTable:
    title: str
    rows: tuple[TraceRow, ...]
    notes: tuple[str, ...] = ()
    source: Callable[[Line], str] = source_text


def render(trace: TraceTable, width: int | None = None) -> Iterator[Text]:
    yield from table(trace.rows, width)
    yield Text()
    yield from (Text(printable(sentence)) for sentence in sentences(trace.rows))
    yield from _slowest(trace.rows)
    yield from notes(trace.notes)


def notes(texts: Sequence[str], label: str = "Note") -> Iterator[Text]:
    return (Text.assemble((f"{label}: ", "yellow"), printable(text)) for text in texts)


def sentences(rows: Sequence[TraceRow]) -> list[str]:
    steps = counted(len({row.step for row in rows}), "step")
    found = [f"{counted(sum(row.statistics is not None for row in rows), 'value')} in {steps}."]
    if recomputed := sum(row.recomputed for row in rows):
        found.append(
            f"Fused away, and recomputed from the kernel's real inputs (~): {recomputed:,}."
        )
    if first := next((row for row in rows if row.has_nans), None):
        place = f", at {first.lines[0]}" if first.lines else ""
        found.append(f"The first value with a NaN is {first.name}{place}.")
    return found


def table(rows: Sequence[TraceRow], room: int | None = None) -> Iterator[Text]:
    """Laid out here, since rich's tables wrap, and take seconds over 10,000 rows."""
    headers = ["step", "code", "value", "min", "max", "mean", "NaN", "inf", "time", "line"]
    if all(row.seconds is None for row in rows):
        headers.remove("time")
    if not any(row.lines for row in rows):
        headers.remove("line")
    cells = [{header: header for header in headers}, *map(_cells, rows)]
    widths = {header: max(cell_len(row.get(header, "")) for row in cells) for header in headers}
    spare = room - sum(width + 2 for width in widths.values()) if room else _WIDEST_CODE
    for entry, row in zip(cells[1:], rows, strict=True):
        entry["code"] = _short_code(row, min(max(spare, _NARROWEST_CODE), _WIDEST_CODE))
    widths["code"] = max(cell_len(entry["code"]) for entry in cells)
    styles = ["bold", *("red" if row.has_nans else "" for row in rows)]
    for entry, style in zip(cells, styles, strict=True):
        padded = []
        for header, width in widths.items():
            cell = entry.get(header, "")
            gap = " " * (width - cell_len(cell))
            padded.append(gap + cell if header in _RIGHT_ALIGNED else cell + gap)
        yield Text("  ".join(padded).rstrip(), style)


def _cells(row: TraceRow) -> dict[str, str]:
    cells = {
        "step": f"{'~' * row.recomputed}{row.step.index}",
        "time": "" if row.seconds is None else duration(row.seconds),
        "line": printable(str(row.lines[0])) if row.lines else "",
    }
    if found := row.statistics:
        cells |= {
            "value": printable(f"{found.dtype}{list(found.shape)}"),
            "min": number(found.low),
            "max": number(found.high),
            "mean": number(found.mean),
            "NaN": f"{found.nans:,}",
            "inf": f"{found.infinities:,}",
        }
    return cells


def own_code(step: Step, name: str) -> str:
    """The operation that yields a value, out of all that its step covers."""
    wanted = name.partition("@")[0]
    operations = [code.partition(" = ") for code, _ in anatomy_of(step).operations]
    for targets, _, call in reversed(operations):
        if wanted in targets.split(", "):
            return f"{name if targets == wanted else targets} = {call}"
    for targets, _, call in reversed(operations):
        if wanted.startswith(f"{targets}."):  # a piece of a decomposed operation
            return f"{name} = part of {call}"
    return str(step) if name == step.name and len(operations) <= 1 else f"{name} = ..."


def _short_code(row: TraceRow, width: int = _WIDEST_CODE) -> str:
    whole, others = str(row.step), len(anatomy_of(row.step).operations) - 1
    if row.recomputed or row.name != row.step.name or others < 1:
        return _clipped(own_code(row.step, row.name), width)
    if len(whole) <= width and len(row.step.values) <= 1:
        return printable(whole)
    fused = f"  +{others} fused"
    return _clipped(own_code(row.step, row.name), width - len(fused)) + fused


def _clipped(code: str, width: int) -> str:
    code = printable(code)
    # A long name is kept whole, since `get` and `--select` need it.
    width = max(width, len(code.partition(" = ")[0]) + len(" = ..."))
    return code if len(code) <= width else f"{code[: width - 3]}..."


def _slowest(rows: Sequence[TraceRow]) -> Iterator[Text]:
    timed = [(row.seconds, row) for row in rows if row.seconds is not None]
    total = sum(seconds for seconds, _ in timed)
    if not total:
        return
    yield Text(f"The slowest steps, of {duration(total)} in all:", "bold")
    for seconds, row in sorted(timed, key=lambda entry: -entry[0])[:_SLOWEST]:
        place = "  ".join(printable(str(x)) for x in (*row.lines[:1], row.module) if x)
        share = f"{duration(seconds):>11}  {seconds / total:4.0%}"
        yield Text(f"{share}  step {row.step.index}  {_short_code(row)}  {place}".rstrip())


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return str(value) if isinstance(value, int) else f"{value:.4g}"


def duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.3f} ms"
