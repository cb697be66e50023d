"""How to compute a Python value, such as a line of text, once the graph has produced its parts."""

import dataclasses
from collections.abc import Callable
from typing import Any


class Unknown:
    """A part that is only known at run time."""


@dataclasses.dataclass(frozen=True, eq=False)
class Literal:
    value: Any


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Application:
    function: Callable[..., Any]
    args: tuple["Recipe", ...] = ()
    kwargs: dict[str, "Recipe"] = dataclasses.field(default_factory=dict)


Recipe = Unknown | Literal | Application


def evaluate(recipe: Recipe, known: dict[Recipe, Any]) -> Any:
    """Compute `recipe`. `known` holds its inputs, and keeps every part that gets computed."""
    # No recursion: `text += ...` in a loop makes a recipe as deep as the loop is long.
    waiting = [recipe]
    while waiting:
        part = waiting[-1]
        if isinstance(part, Literal):
            known[part] = part.value
        elif isinstance(part, Application) and part not in known:
            missing = [each for each in (*part.args, *part.kwargs.values()) if each not in known]
            if missing:
                waiting.extend(reversed(missing))
                continue
            args = [known[each] for each in part.args]
            kwargs = {name: known[each] for name, each in part.kwargs.items()}
            known[part] = part.function(*args, **kwargs)
        elif part not in known:
            raise AssertionError("an input of the recipe has no value")
        waiting.pop()
    return known[recipe]
