"""Run a recipe on stand-in values while tracing, to learn its type and meet its errors early."""

import math
import warnings
from typing import Any

from tensortap._printing.capture import Capture
from tensortap._printing.recipe import Recipe, evaluate
from tensortap._printing.session import session_of
from tensortap._torch import compat

ORDINARY = 1.0
AWKWARD = (0.0, math.nan, -math.inf)


def rehearse(capture: Capture, recipe: Recipe, fill: float = ORDINARY) -> tuple[Any, Any]:
    """The result and None, or None and the exception, with every tensor full of `fill`."""
    known = session_of(capture.tx).rehearsals.setdefault(fill, {})
    with compat.outside_transforms(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the real run will give them
        for part, leaf in capture.leaves.items():
            if part not in known:
                known[part] = leaf.stand_in(fill)
        try:
            return evaluate(recipe, known), None
        except Exception as error:
            return None, error


def may_fail_on_some_values(capture: Capture, recipe: Recipe) -> bool:
    return capture.runs_user_code or any(
        rehearse(capture, recipe, fill)[1] is not None for fill in (ORDINARY, *AWKWARD)
    )
