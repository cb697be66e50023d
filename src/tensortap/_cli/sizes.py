"""Sizes and shapes as people type them."""

from __future__ import annotations

import re
from collections.abc import Iterable
from fractions import Fraction

from tensortap._core.errors import Error

MOST_AXES = 32

_SIZE = re.compile(r"([0-9]{1,18}(?:\.[0-9]{1,18})?) ?(?:([KMGT])(I?))?B?", re.ASCII)
_SHAPE = re.compile(r"[\s,;]*(?:([^\[\]]+?)\s*[:=]\s*)?\[([^\[\]]*)\][\s,;]*")
_LENGTH = re.compile(r"[0-9]{1,18}")


def parse_size(text: str) -> int:
    """Bytes, from `500MB` (powers of 1000), `2GiB` (powers of 1024) or a plain number."""
    found = _SIZE.fullmatch(text.strip().upper())
    if not found:
        raise Error(f"{text!r} is not a size. Write it like 500MB or 2GiB.")
    power = " KMGT".index(found[2] or " ")
    unit: int = (1024 if found[3] else 1000) ** power
    return int(Fraction(found[1]) * unit)


def parse_shapes(texts: Iterable[str]) -> dict[str | None, tuple[int, ...]]:
    """Shapes by name, from texts such as `x:[1,3,224,224]`. One without a name is under None."""
    shapes: dict[str | None, tuple[int, ...]] = {}
    for text in texts:
        position = 0
        while position < len(text) or not text:
            found = _SHAPE.match(text, position)
            if not found:
                raise Error(f"--input-shapes {text[:80]!r} is not NAME:[SIZES], as in x:[1,3,8,8].")
            if found[1] in shapes:
                raise Error(f"--input-shapes gives {found[1] or 'a shape'!r} twice. Give it once.")
            shapes[found[1]] = _lengths(found[2], text)
            position = found.end()
    return shapes


def _lengths(inside: str, text: str) -> tuple[int, ...]:
    lengths = [part.strip() for part in inside.rstrip(", ").split(",")] if inside.strip() else []
    if len(lengths) > MOST_AXES:
        raise Error(
            f"--input-shapes has {len(lengths):,} axes in a shape. The limit is {MOST_AXES}."
        )
    for length in lengths:
        if not _LENGTH.fullmatch(length):
            raise Error(
                f"--input-shapes {text[:80]!r}: {length[:30]!r} is not a size. "
                "Give whole numbers from 0 up, of at most 18 digits."
            )
    return tuple(map(int, lengths))
