"""Copies of tensors that the compiler cannot tell from the originals."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch.utils import _pytree as pytree


class Copier:
    """Its copies keep their strides, and share memory and bases as the originals do."""

    def __init__(self) -> None:
        self._memo: dict[int, Any] = {}
        self._alive: list[torch.Tensor] = []  # the memo goes by id

    def tree(self, value: Any) -> Any:
        return pytree.tree_map_only(torch.Tensor, self.leaf, value)

    def leaf(self, tensor: torch.Tensor) -> torch.Tensor:
        """A copy without history, which needs a gradient if the original does."""
        if id(tensor) not in self._memo:
            self._alive += [tensor, tensor.detach()]
            base = tensor._base
            if base is not None and not (base.requires_grad or tensor.requires_grad):
                twin = tensor._view_func_unsafe(self.leaf(base))
            else:
                twin = copy.deepcopy(self._alive[-1], self._memo)
            vars(twin).update(vars(tensor))  # such as the marks of mark_dynamic
            self._memo[id(tensor)] = twin.requires_grad_(tensor.requires_grad)
        return self._memo[id(tensor)]
