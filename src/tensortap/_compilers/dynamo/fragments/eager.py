"""The text of a fragment as a module, and what it gives in eager."""

from __future__ import annotations

import contextlib
import functools
import itertools
import linecache
import random
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from tensortap._core.errors import Error, first_line, is_out_of_memory, reworded
from tensortap._models.pytorch.generators import RandomState

_serial = itertools.count()
# The inputs of each call, made anew, with the classes of the module that is given.
Load = Callable[[types.ModuleType], Sequence[Sequence[Any]]]


@contextlib.contextmanager
def defined(statements: Sequence[str]) -> Iterator[types.ModuleType]:
    """In a module that can be imported, since Dynamo looks for the globals of a helper there."""
    text = "\n".join([*statements, ""])
    serial = next(_serial)
    file, module = f"<fragment {serial}>", types.ModuleType(f"fragment_{serial}")
    linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
    sys.modules[module.__name__] = module
    try:
        with reworded(lambda error: Error(f"This part cannot stand alone: {first_line(error)}")):
            exec(compile(text, file, "exec", dont_inherit=True), vars(module))
        yield module
    finally:
        del sys.modules[module.__name__]


class OriginalFragment:
    """A fragment, to which others are held that should compute the very same."""

    def __init__(self, statements: Sequence[str], load: Load, backward: bool) -> None:
        self._backward = backward
        self._results = functools.cache(lambda: self._run(statements, load))

    def is_matched_by(self, statements: Sequence[str], load: Load) -> bool:
        try:
            for got, want in zip(self._run(statements, load), self._results(), strict=True):
                if isinstance(want, torch.Tensor | np.ndarray | int | float | complex):
                    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)
                elif isinstance(want, str | bytes | None) and got != want:
                    return False
        except Exception as error:  # this is how it shows that it needs what it was not given
            if is_out_of_memory(error):
                raise
            return False
        return True

    def _run(self, statements: Sequence[str], load: Load) -> list[Any]:
        results: list[Any] = []
        with contextlib.ExitStack() as stack:
            stack.callback(RandomState().restore)
            stack.callback(random.setstate, random.getstate())
            stack.callback(np.random.set_state, np.random.get_state())
            stack.enter_context(torch.set_grad_enabled(self._backward))
            module = stack.enter_context(defined(statements))
            for inputs in load(module):
                outputs = tree_leaves(module.model(*inputs))
                roots = [x for x in outputs if torch.is_tensor(x) and x.requires_grad]
                if roots and self._backward:
                    torch.autograd.backward(roots, [torch.ones_like(root) for root in roots])
                tensors = [x for x in inputs if torch.is_tensor(x)]
                results += [*outputs, *tensors, *(x.grad for x in tensors if x.is_leaf)]
        return results
