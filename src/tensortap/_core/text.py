"""Small pieces of wording that every view shares."""

from __future__ import annotations

from collections.abc import Sequence


def printable(text: str) -> str:
    """Text from a model, with control characters spelled out so that a terminal shows them."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def printable_code(code: str) -> str:
    """Like `printable`, but lines and tabs stay."""
    return "\n".join("\t".join(map(printable, line.split("\t"))) for line in code.split("\n"))


def listing(items: Sequence[str], most: int = 8) -> str:
    shown = ", ".join(printable(item) for item in items[:most])
    return shown if len(items) <= most else f"{shown} and {len(items) - most} more"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"
