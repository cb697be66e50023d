"""A model under `torch.compile`, with a back end of our choosing."""

from __future__ import annotations

import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch

from tensortap._compilers.dynamo.history import History
from tensortap._compilers.dynamo.redirect import Backend, Learned, Redirect, is_inductor
from tensortap._core import arrays
from tensortap._core.crashes import native
from tensortap._core.errors import Error, first_line
from tensortap._models.pytorch.failures import copying
from tensortap._models.pytorch.model import TorchModel
from tensortap._models.pytorch.run import Run
from tensortap._torch import compat

# Makes a back end from the Inductor settings that a compiled function asks for.
MakeBackend = Callable[[Mapping[str, Any]], Backend]

FAILS = "fails at run time once compiled"
_RUNS_BEFORE_REPLAY = 2  # one warms a CUDA graph up, and one records it


class Compiled:
    """A model that compiles at its first call. Compiled functions in it get the back end too.

    Before it gives the results of a call, it makes those earlier calls that it has missed.
    """

    def __init__(self, history: History, keywords: Mapping[str, Any], make: MakeBackend) -> None:
        self._history, self._keywords, self._make = history, keywords, make
        self._backends: list[tuple[Mapping[str, Any], Backend]] = []
        self._has_run: weakref.WeakSet[TorchModel] = weakref.WeakSet()
        self._runs = 0
        self.learned = Learned(history.shapes)
        self._redirect = Redirect(self._in_place_of, self.learned)
        self._source = history.model.function
        self._function = self._compile()

    def _in_place_of(self, own: Any) -> Backend | None:
        """Functions with equal settings share a back end, and so their code, as without us."""
        if not is_inductor(own):
            return None
        if all(settings != own.config for settings, _ in self._backends):
            self._backends.append((own.config, self._make(own.config)))
        return next(backend for settings, backend in self._backends if settings == own.config)

    def _compile(self) -> Any:
        # torch.compile takes entries out of the options that it is given.
        keywords = {key: dict(x) if isinstance(x, dict) else x for key, x in self._keywords.items()}
        function = self._source
        if getattr(function, "_torchdynamo_disable", False) and inspect.isfunction(function):
            function = functools.partial(function)  # torch.compile would take the mark off
        try:
            return torch.compile(function, backend="inductor", **keywords)
        except (TypeError, RuntimeError, AssertionError) as error:
            reason = first_line(error).partition(", known options")[0]
            raise Error(
                f"torch.compile does not accept these options ({reason}). Give its keywords, such "
                "as dynamic, fullgraph, mode or options."
            ) from error

    def function_for(self, model: TorchModel) -> Callable[..., Any]:
        """Calls of a script that share their code may be to different modules."""
        if model.function is not self._source:
            self._source = model.function
            self._function = self._compile()
        self._has_run.add(model)
        return functools.partial(self._call, self._function)

    def _call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self._redirect.active():
            return function(*args, **kwargs)

    @property
    def has_cuda_graphs(self) -> bool:
        return any(getattr(backend, "has_cuda_graphs", False) for _, backend in self._backends)

    def catch_up(self) -> None:
        for call in self._history.earlier:
            if call.model not in self._has_run:
                with call.revisited():
                    call.model.results(self.function_for(call.model), FAILS)

    def results(self) -> Run:
        return native.run(self._results)

    def _results(self) -> Run:
        """With CUDA graphs, those of a run that replays them."""
        from torch._inductor.cudagraph_trees import MarkStepBox

        self.catch_up()
        # Once a step has been marked, torch waits for the next mark, which the caller never makes.
        with compat.patched(MarkStepBox, "mark_step_counter", lambda count: count):
            return self._replayed(self._history.model)

    def _replayed(self, model: TorchModel) -> Run:
        while True:
            if self.has_cuda_graphs:
                torch.compiler.cudagraph_mark_step_begin()
            found = model.results(self.function_for(model), FAILS)
            self._runs += 1
            if not self.has_cuda_graphs:
                return found
            if self._runs > _RUNS_BEFORE_REPLAY:
                return detached(found)
            del found

    def close(self) -> None:
        self._redirect.close()


@copying()
def detached(found: Run) -> Run:
    """With copies of its values, which the next replay of a CUDA graph would overwrite."""
    found.update({name: arrays.copy(value) for name, value in found.items()})
    return found


def run_once(history: History, keywords: Mapping[str, Any], make: MakeBackend) -> Run:
    with contextlib.closing(Compiled(history, keywords, make)) as compiled:
        return compiled.results()
