"""Which input of one model is which of the other."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

from tensortap._core import arrays
from tensortap._core.errors import Error
from tensortap._core.records import Value
from tensortap._core.side import Side
from tensortap._core.subject import Call
from tensortap._core.text import listing

_Named: TypeAlias = list[tuple[str | None, Value]]


def give(call: Call, reference: Side, other: Side) -> None:
    """Turn both models to a call. Its inputs are matched by name, else in order."""
    names = reference.parameters.names
    given: _Named = [(names[i] if i < len(names) else None, x) for i, x in enumerate(call.args)]
    order = {name: position for position, name in enumerate(names)}
    given += sorted(call.kwargs.items(), key=lambda item: order.get(item[0], len(names)))
    for side in (reference, other):
        fitted = _fitted(given, side)
        try:
            if fitted is None:
                raise Error("They match neither by name nor by position.")
            side.turn_to(fitted)
        except Error as error:
            shown = (f"{name or ''} {arrays.describe(x)}".lstrip() for name, x in given)
            raise Error(
                f"The inputs do not fit {side.title}. {error}\n"
                f"  given: {listing(list(shown), 32) or 'nothing'}\n"
                f"  the reference takes: {listing(names, 32) or 'nothing'}\n"
                f"  the other model takes: {listing(other.parameters.names, 32) or 'nothing'}\n"
                "Give inputs that both take, or wrap a model in a function that adapts them."
            ) from error


def _fitted(given: _Named, side: Side) -> Call | None:
    takes = side.parameters
    if not takes.is_python:
        given = list(_flat(given, takes.names))
    slots = {name: value for name, value in given if name and name in takes.names}
    rest = [(name, value) for name, value in given if name not in slots]
    takes_any_name = takes.more_by_name and not (takes.names or takes.more_by_position)
    is_named = (bool(slots) or takes_any_name) and all(name in slots for name in takes.required)
    more: dict[str, Value] = {}
    if is_named and all(name for name, _ in rest):
        unknown = {str(name): value for name, value in rest}
        if takes.more_by_name:
            more = unknown
        elif unknown:
            side.notes[f"{side.title} does not take the input {listing(list(unknown))}."] = None
        rest = []
    for name in takes.names:
        if rest and name not in slots:
            slots[name] = rest.pop(0)[1]
    if not all(name in slots for name in takes.required) or (rest and not takes.more_by_position):
        return None
    # The leading ones go by position, as a script would pass them.
    leading = list(itertools.takewhile(slots.__contains__, takes.names[: takes.positional]))
    args = [slots.pop(name) for name in leading]
    return Call((*args, *(value for _, value in rest)), {**slots, **more})


def _flat(given: _Named, names: Sequence[str]) -> Iterator[tuple[str | None, Value]]:
    """As an exporter sees them: nested arrays one by one, and settings baked in."""
    for name, value in given:
        if isinstance(value, Mapping) and name not in names:
            yield from _flat(list(value.items()), names)
        elif isinstance(value, list | tuple) and name not in names and _holds_arrays(value):
            yield from _flat([(None, item) for item in value], names)
        elif name in names or not isinstance(value, bool | int | float | str | None):
            yield name, value


def _holds_arrays(value: object) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_holds_arrays, value))
    return arrays.is_array(value)
