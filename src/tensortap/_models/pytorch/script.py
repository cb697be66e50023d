"""Spelling the values and functions of an FX graph in a script that needs only torch."""

from __future__ import annotations

import keyword
import math
import operator
import re
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from tensortap._core.errors import Error
from tensortap._models.pytorch import code

_PUBLIC_HOMES = {
    "torch": torch,
    "torch.nn.functional": torch.nn.functional,
    "torch.linalg": torch.linalg,
    "torch.special": torch.special,
    "torch.fft": torch.fft,
    "operator": operator,
    "math": math,
}


class Identifiers:
    """How the values are spelled: each under a name of its own that can be nothing but a name."""

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self.spelling: dict[str, str] = {}
        self._taken = {"torch", "math", "operator", "slice", "float", *reserved, *keyword.kwlist}

    def __getitem__(self, name: str) -> str:
        if name not in self.spelling:
            word = re.sub(r"^(?=\d|$)", "v", re.sub(r"[^0-9A-Za-z]+", "_", name).strip("_"))
            while word in self._taken:
                word += "_"
            self._taken.add(word)
            self.spelling[name] = word
        return self.spelling[name]


def public_name(target: Any) -> str:
    """A function as a script can call it, after importing torch, math and operator."""
    own = getattr(target, "__name__", "")
    for home, module in _PUBLIC_HOMES.items():
        for name in (own, own.partition("_")[2]):  # as torch.linalg.inv is called linalg_inv
            if vars(module).get(name) is target:
                return f"{home}.{name}"
    name = code.function_name(target)
    is_path = all(part.isidentifier() for part in name.split("."))
    if not is_path or ("." in name and not name.startswith("torch.")):
        raise Error(f"{name!r} cannot be called from a script that imports only torch.")
    return name


def tuple_of(items: Sequence[str]) -> str:
    return f"({items[0]},)" if len(items) == 1 else f"({', '.join(items)})"
