"""Which result of one model is which of another."""

from __future__ import annotations

import re

from tensortap._core import arrays
from tensortap._core.errors import Error
from tensortap._core.results import Results
from tensortap._core.text import listing
from tensortap._numerics import measure


def matched(expected: Results, actual: Results) -> dict[str, str]:
    """The other's result for each of the reference's that has one: by name, shape, and order."""
    by_name = {_last_word(name): name for name in actual}
    pairs = {x: by_name[_last_word(x)] for x in expected if _last_word(x) in by_name}
    pairs = pairs if len(set(pairs.values())) == len(pairs) else {}
    pairs |= {name: name for name in expected if name in actual}
    left = [name for name in expected if name not in pairs]
    right = [name for name in actual if name not in pairs.values()]
    is_even = len(left) == len(right)
    if is_even and [expected[x].shape for x in left] == [actual[x].shape for x in right]:
        return pairs | dict(zip(left, right, strict=True))
    near = (
        (measure.relative_error(actual[b], expected[a], 9.0), i, j, a, b)
        for i, a in enumerate(left)
        for j, b in enumerate(right)
        if actual[b].shape == expected[a].shape
    )
    for *_, a, b in sorted(near):
        if a in left and b in right:
            pairs[a] = b
            left.remove(a)
            right.remove(b)
    if is_even:
        pairs |= dict(zip(left, right, strict=True))
    if not pairs:
        raise unmatched(expected, actual)
    return pairs


def _last_word(name: str) -> str:
    """`output.logits` and `output['logits']` go by `logits`. A position is not a name."""
    word = re.search(r"(?:^|\.|\[')([A-Za-z_]\w*)(?:'\])?$", name)
    return word[1] if word and word[1] != "output" else f"[{name}"


def unmatched(expected: Results, actual: Results) -> Error:
    def listed(found: Results) -> str:
        return listing([f"{name} {arrays.describe(x)}" for name, x in found.items()], 32)

    return Error(
        "The outputs of the two models cannot be matched by name, shape or order.\n"
        f"  the reference returns: {listed(expected) or 'no array'}\n"
        f"  the other model returns: {listed(actual) or 'no array'}\n"
        "Check that they are the same model, or wrap one in a function that adapts its outputs."
    )
