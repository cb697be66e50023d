"""A compiled model that can be looked into."""

from __future__ import annotations

import contextlib
import itertools
import operator
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tensortap._core import arrays, progress
from tensortap._core.errors import Error
from tensortap._core.observer import Observer, Stop
from tensortap._core.records import Event, Step, Value
from tensortap._core.subject import Call, Subject
from tensortap._core.text import counted, listing, printable
from tensortap._numerics import results
from tensortap._observe.log import logged
from tensortap._observe.select import Catalog, closest_first
from tensortap._observe.stream import Stream, Subscription


class Program:
    """A compiled model, as `load` returns it. Its kernels are those of a plain compile."""

    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._calls = itertools.count()
        self._catalog = Catalog()
        weakref.finalize(self, subject.close)
        subject.trial(None, self._catalog)

    @property
    def steps(self) -> tuple[Step, ...]:
        """The steps that the example inputs take, in order."""
        return tuple(self._catalog.steps)

    def __repr__(self) -> str:
        return f"<Program: {counted(len(self.steps), 'step')} on {self._subject.name}>"

    def run(
        self,
        inputs: Any = None,
        *,
        kwargs: Mapping[str, Any] | None = None,
        callback: Callable[[str, Value], object] | None = None,
        on_event: Callable[[Event], object] | None = None,
        select: str | Sequence[str] | None = None,
        include_fused: bool = False,
        copy: bool = True,
    ) -> Any:
        """Run the model, by default on the example inputs, and return its outputs.

        `callback(name, value)` and `on_event(event)` are called for each value, in order. `select`
        keeps those whose name or module path matches a glob, or that come from a line such as
        `model.py:42`. With `copy=False` a value is lent for the length of the call.
        """
        call = _call(inputs, kwargs)
        subscription = Subscription(callback, on_event, select, include_fused, copy)
        if subscription.selection:
            subscription.selection.require_match(self._catalog.candidates)
        return self._subject.run(call, logged(subscription.observer(next(self._calls))))

    def get_output(
        self,
        name_or_index: str | int,
        inputs: Any = None,
        *,
        kwargs: Mapping[str, Any] | None = None,
        out: Any = None,
    ) -> Value:
        """One value, by its name or its step's index. Runs no further, and changes no state.

        Given `out`, a NumPy array or a torch or TVM tensor, it fills and returns that.
        """
        call = _call(inputs, kwargs)
        name = name_of(self, name_or_index)
        if call is None and all(known.name != name for known in self._catalog.candidates):
            raise self._unknown(name)
        outcome: list[Event | Error] = []

        def finish(found: Event | Error) -> None:
            outcome.append(found)
            raise Stop

        stream = Stream(finish, finish, wanted=lambda value: value.name == name, stops=True)
        with contextlib.suppress(Stop):
            self._subject.trial(call, logged(stream))
        found = outcome[0] if outcome else self._unknown(name)
        if isinstance(found, Error):
            raise found
        return found.value if out is None else _fill(out, found.value, name)

    def _unknown(self, name: str) -> Error:
        names = [known.name for known in self._catalog.candidates]
        if name in names:
            return Error(f"{printable(name)} is not computed for these inputs.")
        if any(step.name == name for step in self._catalog.steps):
            return Error(f"The step {printable(name)} yields no tensor. Choose another.")
        closest = listing(closest_first(name, names), most=5)
        return Error(f"No value is named {name!r}. The closest are: {closest}.")


def internals_of(program: Program) -> tuple[Subject, Catalog]:
    """They are private to users, and so not attributes."""
    return program._subject, program._catalog


def caveat_on(program: Program, unless_identical: bool = False) -> str | None:
    """A sentence, if the values are those of a stand-in for a closed program."""
    subject = program._subject
    if subject.stand_in is None:
        return None
    progress.announce(f"holding {subject.stand_in} to the real program")
    real = {name: x for name, x in subject.plain().items() if arrays.is_array(x)}
    observed = {name: x for name, x in subject.observed(Observer()).items() if name in real}
    if not results.identical(real, observed):
        how = (
            "differ from"
            if results.differing(observed, real)
            else "agree, but not to the bit, with"
        )
    elif unless_identical:
        return None
    else:
        how = "have the same bits as"
    return f"The values are those of {subject.stand_in}. Its results {how} the real program's."


def name_of(program: Program, name_or_index: Any) -> str:
    if isinstance(name_or_index, str):
        return name_or_index
    if isinstance(name_or_index, bool) or not hasattr(name_or_index, "__index__"):
        raise Error(f"Give a value's name or a step's index, not {name_or_index!r}.")
    index, steps = operator.index(name_or_index), program.steps
    if not -len(steps) <= index < len(steps):
        raise Error(f"There is no step {index}: the indices run from 0 to {len(steps) - 1}.")
    return steps[index].name


def _call(inputs: Any, kwargs: Mapping[str, Any] | None) -> Call | None:
    return None if inputs is None and kwargs is None else Call.of(inputs, kwargs)


def _fill(out: Any, value: Value, name: str) -> Any:
    is_tvm_tensor = hasattr(out, "copyfrom")
    if not (is_tvm_tensor or isinstance(out, np.ndarray) or arrays.is_tensor(out)):
        raise Error(
            f"out must be a NumPy array or a torch or TVM tensor, not {type(out).__name__}."
        )
    room = f"{arrays.dtype_name(out)}{[int(length) for length in out.shape]}"
    if room != arrays.describe(value):
        raise Error(
            f"out is {room}, but {printable(name)} is {arrays.describe(value)}. "
            "Pass an out of that dtype and shape."
        )
    if is_tvm_tensor:
        out.copyfrom(arrays.to_numpy(value))
    elif arrays.is_tensor(out):
        out.detach().copy_(value if arrays.is_tensor(value) else arrays.like(value, out))
    elif out.flags.writeable:
        out[...] = arrays.to_numpy(value)
    else:
        raise Error("out is read-only. Pass a writable array.")
    return out
