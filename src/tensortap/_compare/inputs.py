"""Which input of one model is which of the other."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from tensortap._core import arrays, decoders
from tensortap._core.errors import Error
from tensortap._core.records import Value
from tensortap._core.side import Side
from tensortap._core.subject import Call
from tensortap._core.text import listing

_Named: TypeAlias = list[tuple[str | None, Value]]
_PLAIN = bool | int | float | str | None


def give(call: Call, *sides: Side) -> None:
    """Turn models to a call, the reference first. Its inputs are matched by name, else in order."""
    given = _with_implied(_named(call, sides[0]), sides)
    for side in sides:
        try:
            if (fitted := _fitted(_with_cache_for(side, given, sides), side)) is None:
                raise Error("They match neither by name nor by position.")
            side.turn_to(fitted)
        except Error as error:
            shown = (f"{name or ''} {arrays.describe(x)}".lstrip() for name, x in given)
            roles = ("the reference", "the other model") if len(sides) > 1 else ("the model",)
            takes = (listing(x.parameters.names, 32) or "nothing" for x in sides)
            advice = "Give inputs that both take, or wrap a model in a function that adapts them."
            lines = [
                f"The inputs do not fit {side.title}. {error}",
                f"  given: {listing(list(shown), 32) or 'nothing'}",
                *(f"  {role} takes: {names}" for role, names in zip(roles, takes, strict=True)),
            ]
            raise Error("\n".join([*lines, *[advice] * (len(sides) > 1)])) from error


def by_name(call: Call, side: Side) -> dict[str, Value]:
    """The inputs that have a name."""
    return {name: value for name, value in _named(call, side) if name}


def is_object(value: Value) -> bool:
    """Whether it is of a class of the model's own, as a cache may be."""
    return not (arrays.is_array(value) or isinstance(value, _PLAIN | list | tuple | Mapping))


def _named(call: Call, side: Side) -> _Named:
    names = side.parameters.names
    given: _Named = [(names[i] if i < len(names) else None, x) for i, x in enumerate(call.args)]
    order = {name: position for position, name in enumerate(names)}
    return given + sorted(call.kwargs.items(), key=lambda item: order.get(item[0], len(names)))


def _with_implied(given: _Named, sides: Sequence[Side]) -> _Named:
    """An export needs positions and a mask. A model that could do without must get them too."""
    named = {name: value for name, value in given if name}
    for side in (x for x in sides if x.parameters.specs):
        flat = {name: x for name, x in _with_cache_for(side, given, sides) if name}
        made = decoders.implied(flat, side.parameters.specs)
        named |= {x: made[x] for x in made if all(x in y.parameters.names for y in sides)}
    return given + [(name, x) for name, x in named.items() if name not in dict(given)]


def _with_cache_for(side: Side, given: _Named, sides: Sequence[Side]) -> _Named:
    """A cache is one object in Python, and an array for each key and value in an export."""
    takes = [name for name in side.parameters.names if decoders.is_cache(name)]
    cache = {name: x for name, x in given if name and decoders.is_cache(name) and name not in takes}
    rest = [(name, value) for name, value in given if name not in cache]
    if not (takes and cache):
        return given
    if side.parameters.is_python:
        is_whole = len(cache) == 1 and not arrays.is_array(*cache.values())
        return [
            *rest,
            (takes[0], next(iter(cache.values())) if is_whole else side.cache_from(cache)),
        ]
    holder = next((x for x in sides if x.parameters.is_python), side)
    leaves = {k: x for item in cache.items() for k, x in holder.leaves_of(*item).items()} or cache
    by_meaning = {decoders.meaning(name): x for name, x in leaves.items()}
    found = [by_meaning.get(decoders.meaning(name)) for name in takes]
    if any(x is None for x in found):
        found = [x for x in leaves.values() if np.ndim(x) > 1]
    return [*rest, *zip(takes, found, strict=False)]


def _fitted(given: _Named, side: Side) -> Call | None:
    takes = side.parameters
    if not takes.is_python:
        given = list(_flat(given, takes.names))
        given += decoders.implied({k: x for k, x in given if k}, takes.specs).items()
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
        elif name in names or not isinstance(value, _PLAIN):
            yield name, value


def _holds_arrays(value: object) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_holds_arrays, value))
    return arrays.is_array(value)
