"""Loading a transformers model from its folder or by its name. Code of its own is never run."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from tensortap._core.errors import Error, first_line, reworded
from tensortap._core.text import listing

_OWN_CODE = (
    "{} needs code of its own, which tensortap never runs. If you trust that code, load the model "
    "in a function that returns (model, inputs), and give file.py:function."
)


def load(name: str) -> Any:
    """The model, of the class that its config names, in float32 and eval mode."""
    with reading(name):
        settings = transformers.PretrainedConfig.get_config_dict(name)[0]
        names = settings.get("architectures") or []
        kind: Any = getattr(transformers, str(names[0]), None) if names else None
        if transformers.PreTrainedModel not in getattr(kind, "__mro__", ()):
            if settings.get("auto_map"):
                raise Error(_OWN_CODE.format(name))
            raise Error(
                f"The config of {name} names no model of transformers {transformers.__version__}: "
                f"its architectures are {listing(list(map(str, names))) or 'missing'}. Upgrade "
                "transformers, or load the model in a function and give file.py:function."
            )
        # A config may name a repository of kernels, which would be fetched and run.
        kernels = [k for k, x in settings.items() if k.endswith("implementation") and "/" in str(x)]
        if kernels:
            raise Error(_OWN_CODE.format(name))
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        keywords = {"config": config, "dtype": torch.float32, "trust_remote_code": False}
        return kind.from_pretrained(name, **keywords).eval()


@contextlib.contextmanager
def reading(name: str) -> Iterator[None]:
    """Without the library's progress bars, and with its errors in one line."""

    def describe(error: Exception) -> Error:
        if "trust_remote_code" in str(error):
            return Error(_OWN_CODE.format(name))
        return Error(f"transformers cannot load {name}: {first_line(error)}")

    had_bars = transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()
    try:
        with reworded(describe):
            yield
    finally:
        if had_bars:
            transformers.logging.enable_progress_bar()
