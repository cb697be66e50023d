"""The inputs of a fragment in its script: spelled out if they are few, and else in a file."""

from __future__ import annotations

import io
import pickle
import pkgutil
import types
from collections.abc import Sequence
from typing import Any

import torch

from tensortap._compilers.dynamo.fragments.definitions import STANDS_ALONE, source_of
from tensortap._compilers.dynamo.fragments.storages import Trimmed
from tensortap._core import literals
from tensortap._core.experiments import Code
from tensortap._models.pytorch import code

_SUFFIX = ".data.pt"


def function_giving(calls: Sequence[Sequence[Any]]) -> tuple[list[str], Code]:
    """The definitions that the data need, and `load(call)`, which makes a call's inputs anew."""
    spelled = [code.literals_of(call) for call in calls]
    if all(texts is not None for texts in spelled) and literals.fit_inline(
        x for call in calls for x in call if isinstance(x, torch.Tensor)
    ):
        rows = (["    (", *(f"        {text}," for text in x or ()), "    ),"] for x in spelled)
        listed = [f"    {line}" for row in rows for line in row]
        return [], Code(["def load(call):", "    return [", *listed, "    ][call]"])
    definitions, content = _saved(calls)
    is_plain = not torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(content))
    lines = [
        "def load(call):",
        f'    data = pathlib.Path(__file__).with_suffix("{_SUFFIX}")',
        f"    return torch.load(data, weights_only={is_plain})[call]",
    ]
    return definitions, Code(lines, ["import pathlib"], data={_SUFFIX: content})


def as_loaded(calls: Sequence[Sequence[Any]], script: types.ModuleType) -> list[Sequence[Any]]:
    """The inputs of each call, as `script` would load them."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if (module, name) == ("pkgutil", "resolve_name"):
                return lambda path: getattr(script, path.partition(":")[2])
            return super().find_class(module, name)

    content, reader = (
        _saved(calls)[1],
        types.SimpleNamespace(__name__="pickle", Unpickler=Unpickler),
    )
    return [
        torch.load(io.BytesIO(content), pickle_module=reader, weights_only=False)[at]
        for at in range(len(calls))
    ]


def _saved(calls: Sequence[Sequence[Any]]) -> tuple[list[str], bytes]:
    definitions: list[str] = []
    storages = Trimmed(calls)

    class Pickler(pickle.Pickler):
        def reducer_override(self, part: Any) -> Any:
            """The script has a copy of each class or function of the user's."""
            if isinstance(part, torch.Tensor):
                return storages.recipe(part)
            is_global = isinstance(part, type | types.FunctionType)
            if not is_global or part.__module__.partition(".")[0] in STANDS_ALONE:
                return NotImplemented
            definitions.extend(source_of(part))
            return pkgutil.resolve_name, (f"__main__:{part.__qualname__}",)

    data, module = io.BytesIO(), types.SimpleNamespace(__name__="pickle", Pickler=Pickler)
    torch.save([tuple(call) for call in calls], data, pickle_module=module)
    return definitions, data.getvalue()
