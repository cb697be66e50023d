"""A model under `torch.compile`, with a back end of our choosing."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch

from tensortap._compilers.dynamo.redirect import Backend, Redirect, is_inductor
from tensortap._core.errors import Error, first_line
from tensortap._models.pytorch.model import TorchModel
from tensortap._models.pytorch.run import Run

# Makes a back end from the Inductor settings that a compiled function asks for.
MakeBackend = Callable[[Mapping[str, Any]], Backend]


class Compiled:
    """A model that compiles at its first call. Compiled functions in it get the back end too."""

    def __init__(self, model: TorchModel, keywords: Mapping[str, Any], make: MakeBackend) -> None:
        self._model = model

        def in_place_of(own: Any) -> Backend | None:
            return make(own.config) if is_inductor(own) else None

        self._redirect = Redirect(in_place_of, apart=True)
        # torch.compile takes entries out of the options that it is given.
        keywords = {key: dict(x) if isinstance(x, dict) else x for key, x in keywords.items()}
        function = model.function
        if getattr(function, "_torchdynamo_disable", False) and inspect.isfunction(function):
            function = functools.partial(function)  # torch.compile would take the mark off
        try:
            self._function = torch.compile(function, backend="inductor", **keywords)
        except (TypeError, RuntimeError, AssertionError) as error:
            reason = first_line(error).partition(", known options")[0]
            raise Error(
                f"torch.compile does not accept these options ({reason}). Give its keywords, such "
                "as dynamic, fullgraph, mode or options."
            ) from error

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self._redirect.active():
            return self._function(*args, **kwargs)

    def results(self) -> Run:
        return self._model.results(self, "fails at run time once compiled")

    def close(self) -> None:
        self._redirect.close()


def run_once(model: TorchModel, keywords: Mapping[str, Any], make: MakeBackend) -> Run:
    with contextlib.closing(Compiled(model, keywords, make)) as compiled:
        return compiled.results()
