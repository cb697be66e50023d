"""`check` and `load`: where a model meets its back end."""

from __future__ import annotations

import contextlib
import numbers
from collections.abc import Mapping
from typing import Any

from tensortap._core import progress
from tensortap._core.errors import Error
from tensortap._core.subject import Call
from tensortap._diagnose import check as diagnosis
from tensortap._pipeline.choice import open_subject
from tensortap._program import Program
from tensortap._report.report import Report


def check(
    model: Any,
    inputs: Any,
    *,
    kwargs: Mapping[str, Any] | None = None,
    backend: str | None = None,
    options: Mapping[str, Any] | None = None,
    backward: bool = False,
    budget: float = 120,
) -> Report:
    """Compile `model`, compare it with its reference, and say where it goes wrong, if it does.

    `inputs` is a tuple, a mapping by name, or one array. `backward` checks the gradients too.
    `budget` is the seconds that may go to narrowing a fault, naming its pass and finding a
    workaround. The model, its inputs and the random state are left as they were.
    """
    if not isinstance(budget, numbers.Real) or not budget >= 0:
        raise Error(f"budget must be a number of seconds, 0 or more, not {budget!r}.")
    with progress.shown_on_terminal():
        subject = open_subject(model, Call.of(inputs, kwargs), backend, options, backward)
        with contextlib.closing(subject):
            return diagnosis.check(subject, float(budget))


def load(
    model: Any,
    inputs: Any,
    *,
    kwargs: Mapping[str, Any] | None = None,
    backend: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Program:
    """Compile `model` for the example `inputs`, in such a way that its steps can be observed."""
    with progress.shown_on_terminal():
        subject = open_subject(model, Call.of(inputs, kwargs), backend, options, backward=False)
        progress.announce(f"compiling and running with {subject.name}")
        return Program(subject)
