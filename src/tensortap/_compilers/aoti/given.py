"""A package that the user has compiled, of which only the results and the weights can be told."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves, treespec_loads

from tensortap._compilers.aoti.archive import Archive, wrappers_like
from tensortap._compilers.aoti.package import Package, load_package
from tensortap._compilers.aoti.subject import AotiSubject
from tensortap._core import protected
from tensortap._core.crashes import Crash
from tensortap._core.errors import Error, first_line, reworded
from tensortap._core.results import Results
from tensortap._core.subject import Call
from tensortap._core.temporary import Folder
from tensortap._models.pytorch.files import without_python
from tensortap._numerics import results

_SIZES_UNKNOWN = (
    "A package that has been called before does not check the sizes of its inputs, and those that "
    "this one was compiled for could not be read. Give the path of its file."
)


class GivenPackage(AotiSubject):
    """`package` is a file, or what `aoti_load_package` made of one."""

    def __init__(self, model: Any, package: Any, call: Call, options: Mapping[str, Any]) -> None:
        super().__init__(model, call, options, backward=False)
        self._path = Path(package) if isinstance(package, str | os.PathLike) else None
        if self._path:
            protected.note(self._path)
        self._folder = Folder()
        self._own = Package(self._load if self._path else lambda: package)

    def _load(self) -> Any:
        def describe(error: Exception) -> Error:
            return Error(
                f"{self._path} cannot be loaded by torch {torch.__version__} "
                f"({first_line(error)}). Compare it on the kind of machine that it is for."
            )

        assert self._path is not None
        with reworded(describe), without_python(self._path):
            return load_package(self._path, self._folder)

    def package(self) -> Package:
        if self.state and not self._path:
            raise Error(
                f"The model changes {self.state[0]}, and a loaded package cannot be put back to "
                "its first state. Give the path of its file."
            )
        return self._own

    def plain(self) -> Results:
        if not self._path:
            self._check_sizes()
        # Otherwise it reads whatever lies behind an input of the wrong shape.
        with mock.patch.dict(os.environ, AOTI_RUNTIME_CHECK_INPUTS="1"):
            return super().plain()

    def _check_sizes(self) -> None:
        """A package asks only at its first call whether it should check them."""
        loaded, call = self._own.load(), self.model.call
        order = treespec_loads(loaded.loader.get_call_spec()[0]).child(1).context
        given = tree_leaves((call.args, [call.kwargs.get(name) for name in order]))
        refusals = {x.refusal(list(filter(torch.is_tensor, given))) for x in wrappers_like(loaded)}
        if refusals and None not in refusals:
            raise Crash("The package does not take these inputs.", str(refusals.pop()))
        if refusals != {None}:
            self.note(_SIZES_UNKNOWN)

    def with_weights(self, names: Sequence[str]) -> Results:
        """The results with some of the model's weights in place of the package's own."""
        weights = self._weights()

        def load() -> Any:
            loaded = self._load()
            loaded.load_constants({x: weights[x].clone() for x in names}, check_full_update=False)
            return loaded

        return Package(load).results(self.model)

    def _weights(self) -> dict[str, torch.Tensor]:
        exported = self.exported.program
        state = {**exported.state_dict, **exported.constants}
        return {name: x.detach() for name, x in state.items() if torch.is_tensor(x)}

    def replaceable(self) -> list[str]:
        """The weights that it holds in the model's own layout. Its loader does not check that."""
        if self._path is None or self.earlier:
            return []
        wrapper = Archive(self._path).wrapper
        return [name for name, x in self._weights().items() if wrapper.holds(name, x)]

    def changing(self, names: Sequence[str], own: Results) -> Iterator[str]:
        """Those of the model's weights that change the package's `own` results, in order."""
        if names and not results.identical(self.with_weights(names), own):
            if len(names) == 1:
                yield names[0]
            else:
                yield from self.changing(names[: len(names) // 2], own)
                yield from self.changing(names[len(names) // 2 :], own)
