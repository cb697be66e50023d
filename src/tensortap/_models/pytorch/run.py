"""The results of one run of a PyTorch model, taken out before its effects are undone."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from tensortap._core import arrays
from tensortap._core.records import Value
from tensortap._core.results import Fact, Results
from tensortap._models.pytorch import facts, objects
from tensortap._models.pytorch.draws import Drawn, Draws
from tensortap._models.pytorch.state import Snapshot


class Run(Drawn):
    """The results of a run, and in `memory` where each was then, since it may be a copy."""

    def __init__(self, results: Results, draws: Draws, live: Mapping[str, Value]) -> None:
        super().__init__(results, draws)
        self.memory = {name: storage_of(x) for name, x in live.items() if arrays.is_tensor(x)}

    def emptied(self) -> Run:
        return Run({}, self.draws, {})


def named_outputs(outputs: Any) -> dict[str, Value]:
    """A model's outputs under the names that `Results` gives them."""
    return dict(objects.named_leaves(outputs, "output"))


def collect(
    returned: Any, gradients: Results, snapshot: Snapshot, draws: Draws, with_facts: bool
) -> Run:
    """What a model returned, what it changed since `snapshot`, and its gradients."""
    outputs, changed = _parts(named_outputs(returned)), dict(snapshot.changes())
    given = {path: x for path, x in snapshot.tensors.items() if not objects.is_wrapper(x)}
    restored = {objects.memory_of(tensor) for tensor in given.values()}

    def kept(value: Value) -> Value:
        """An output may be a view of something that is about to be restored."""
        is_own = arrays.is_tensor(value) and objects.memory_of(value) not in restored
        return value.detach() if is_own else arrays.copy(value)

    found = {name: kept(value) for name, value in outputs.items()}
    found |= {name: arrays.copy(value) for name, value in changed.items()}
    # The backward pass of a check is not the model's: its gradients take no other result's name.
    gradients = {name + "'" * (name in found): x for name, x in _parts(gradients).items()}
    if with_facts:
        stored = {name: x for name, x in changed.items() if not snapshot.is_saved(x)}
        found |= facts.of_structure(returned, "output")
        found |= facts.of_memory(given, stored, outputs)
        python = ((f"the new value of {name}", text) for name, text in snapshot.python_changes())
        found |= {name: Fact(text, is_minor=True) for name, text in python}
    return Run({**found, **gradients}, draws, {**outputs, **changed, **gradients})


def storage_of(tensor: torch.Tensor) -> StorageWeakRef:
    dense = tensor if tensor.layout == torch.strided else torch.empty(0)
    return StorageWeakRef(dense.untyped_storage())


def _parts(values: Results) -> dict[str, Value]:
    return dict(part for name, value in values.items() for part in objects.parts_of(name, value))
