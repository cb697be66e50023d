"""Defer the operations that build text, until the values that they need exist."""

import functools
import math
import operator
import warnings
from collections.abc import Callable
from typing import Any

from tensortap._printing import structure
from tensortap._printing.capture import Capture, Uncapturable
from tensortap._printing.deferred import Deferred, Postponed, Promise, is_deferred
from tensortap._printing.frames import can_catch
from tensortap._printing.leaves import NumberLeaf, ObjectLeaf, TensorLeaf
from tensortap._printing.recipe import Application, Recipe, evaluate
from tensortap._printing.session import Place, place_of, session_of
from tensortap._torch import compat

_PLAIN_RESULTS = (str, bool, int, float, complex, list, tuple)
ORDINARY = 1.0
AWKWARD = (0.0, math.nan, -math.inf)


def defer_text(tx: Any, function: Callable[..., str], args: list[Any], kwargs: Any = ()) -> Any:
    """A variable for a call that returns text, or None if Dynamo should handle the call."""
    capture = Capture(tx)
    try:
        recipe = capture.call(function, args, kwargs)
    except Uncapturable:
        return None
    if capture.has_objects and not _bet(capture):
        return None
    if capture.runs_user_code:
        return None if can_catch(tx) else _deferred(capture, recipe, str)
    example, error = rehearse(capture, recipe)
    if error is not None:
        _raise_in_program(tx, capture, error)
    leaves = capture.leaves.values()
    if not capture.has_objects and all(leaf.can_be_guarded(tx) for leaf in leaves):
        if not leaves:
            return compat.ConstantVariable.create(example)
        # Dynamo would fix the sizes in a postponed text even to return it, or at a graph break.
        has_sizes = any(isinstance(leaf, NumberLeaf) for leaf in leaves)
        if not (has_sizes and _bet(capture)):
            return Postponed.of(_promise(capture, recipe, str), example)
    if can_catch(tx) and may_fail_on_some_values(capture, recipe):
        return None
    return _deferred(capture, recipe, str)


def defer_value(
    tx: Any, function: Callable[..., Any], args: list[Any], kwargs: Any = (), bet: bool = False
) -> Any:
    """The same for a call on the way to text, such as `item` or `round`.

    `bet` says that Dynamo has its own way to make this call, should the result be computed with.
    """
    capture = Capture(tx)
    try:
        recipe = capture.call(function, args, kwargs)
    except Uncapturable:
        return None
    if bet and not _bet(capture):
        return None
    if capture.runs_user_code:
        example, error = _rehearse_on_text(function, args, kwargs)
    else:
        example, error = rehearse(capture, recipe)
    if error is not None or type(example) not in _PLAIN_RESULTS:
        return None
    if can_catch(tx) and may_fail_on_some_values(capture, recipe):
        return None
    result = _deferred(capture, recipe, type(example))
    if type(example) is list and _has_fixed_length(function, args):
        result.elements = functools.partial(_elements, result, len(example))
    return result


def defer_choice(tx: Any, condition: Any, if_true: Any, if_false: Any, bet: Place) -> Deferred:
    """One of two texts, as in `"bad" if x.isnan().any() else "good"`."""
    capture = Capture(tx)
    capture.bets.add(bet)
    recipe = capture.call(lambda test, a, b: a if test else b, [condition, if_true, if_false])
    return _deferred(capture, recipe, str)


def _rehearse_on_text(function: Any, args: list[Any], kwargs: Any) -> tuple[Any, Any]:
    """The user's `__repr__` must not run while tracing, so some text stands in for its result."""
    try:
        values = [
            each.python_type()(1) if is_deferred(each) else each.as_python_constant()
            for each in (*args, *dict(kwargs).values())
        ]
        keywords = dict(zip(kwargs, values[len(args) :], strict=True))
        return function(*values[: len(args)], **keywords), None
    except Exception as error:
        return None, error


def to_list(tensor: Any) -> Any:
    return tensor.tolist()


def _has_fixed_length(function: Any, args: list[Any]) -> bool:
    if function is to_list:
        return all(isinstance(size, int) for size in structure.fake_value(args[0]).shape)
    if function is operator.getitem and is_deferred(args[0]):
        return args[0].elements is not None and args[1].is_python_constant()
    return False


def _elements(sequence: Deferred, length: int) -> list[Any]:
    tx = compat.current_tracer().output.current_tx
    indices = map(compat.ConstantVariable.create, range(length))
    found = [defer_value(tx, operator.getitem, [sequence, index]) for index in indices]
    return sequence.refuse() if any(each is None for each in found) else found


def _bet(capture: Capture) -> bool:
    """Bet that what is computed here is only output, unless that has proved false."""
    place = place_of(capture.tx)
    allowed = session_of(capture.tx).may_bet_at(place)
    if allowed:
        capture.bets.add(place)
    return allowed


def _raise_in_program(tx: Any, capture: Capture, error: Exception) -> None:
    """Raise a format error where eager would, so that the user's `except` sees it."""
    # These follow from types and format strings, so the stand-in values did not cause them.
    if type(error) in (TypeError, ValueError, IndexError, KeyError) and not capture.has_objects:
        inputs = [leaf for leaf in capture.leaves.values() if isinstance(leaf, ObjectLeaf)]
        if not inputs and all(isinstance(each, str) for each in error.args):
            compat.raise_observed(type(error), tx, args=list(error.args))
    session_of(tx).decline(f"formatting this text raises {error!r}", "Correct the format.")


def _promise(capture: Capture, recipe: Recipe, kind: type) -> Promise:
    leaves = {
        part: leaf.snapshot(capture.tx) if isinstance(leaf, TensorLeaf) else leaf
        for part, leaf in capture.leaves.items()
    }
    return Promise(recipe, leaves, kind, frozenset(capture.bets), capture.runs_user_code)


def _deferred(capture: Capture, recipe: Application, kind: type) -> Deferred:
    session_of(capture.tx).has_deferred = True
    return Deferred(_promise(capture, recipe, kind))


def rehearse(capture: Capture, recipe: Recipe, fill: float = ORDINARY) -> tuple[Any, Any]:
    """Run a recipe on tensors full of `fill`. Gives its result or its exception, and a None."""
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
