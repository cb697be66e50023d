"""A model under `torch.compile`, with a back end of our choosing."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch

from tensortap._compilers.dynamo.redirect import Backend, Redirect, is_inductor
from tensortap._core import arrays
from tensortap._core.errors import Error, first_line
from tensortap._models.pytorch.model import TorchModel
from tensortap._models.pytorch.run import Run

# Makes a back end from the Inductor settings that a compiled function asks for.
MakeBackend = Callable[[Mapping[str, Any]], Backend]

_RUNS_BEFORE_REPLAY = 2  # one warms a CUDA graph up, and one records it


class Compiled:
    """A model that compiles at its first call. Compiled functions in it get the back end too."""

    def __init__(self, model: TorchModel, keywords: Mapping[str, Any], make: MakeBackend) -> None:
        self._model = model
        self._backends: list[Backend] = []
        self._runs = 0

        def in_place_of(own: Any) -> Backend | None:
            if not is_inductor(own):
                return None
            self._backends.append(make(own.config))
            return self._backends[-1]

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

    @property
    def has_cuda_graphs(self) -> bool:
        return any(getattr(backend, "has_cuda_graphs", False) for backend in self._backends)

    def results(self) -> Run:
        """With CUDA graphs, those of a run that replays them."""
        while True:
            if self.has_cuda_graphs:
                torch.compiler.cudagraph_mark_step_begin()
            found = self._model.results(self, "fails at run time once compiled")
            self._runs += 1
            if not self.has_cuda_graphs:
                return found
            if self._runs > _RUNS_BEFORE_REPLAY:
                # The next replay overwrites them.
                found.update({name: arrays.copy(value) for name, value in found.items()})
                return found
            del found

    def close(self) -> None:
        self._redirect.close()


def run_once(model: TorchModel, keywords: Mapping[str, Any], make: MakeBackend) -> Run:
    with contextlib.closing(Compiled(model, keywords, make)) as compiled:
        return compiled.results()
