"""A first run of a model in eager, to learn what no look at its objects can tell."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from tensortap._core import arrays
from tensortap._core.arrays import Array
from tensortap._core.errors import Error, Unrepeatable, first_line
from tensortap._core.precision import ReducedPrecision, operand_roundoff
from tensortap._core.results import Results
from tensortap._models.pytorch import flags, origins, traits
from tensortap._models.pytorch.draws import Drawn
from tensortap._models.pytorch.objects import Child, memory_of, parts_of
from tensortap._models.pytorch.origins import ModulePaths
from tensortap._models.pytorch.precise import written_arguments
from tensortap._models.pytorch.state import SavedTensor


@dataclass(frozen=True)
class Surveyed:
    """What a survey found. `unwritten`, `coarsest` and `reduced` are as in `Reference`."""

    draws: bool = True  # random numbers, from PyTorch's generator
    unwritten: Mapping[str, Array] = field(default_factory=dict)
    coarsest: float = 0.0
    reduced: float = 0.0
    warnings: tuple[str, ...] = ()

    @staticmethod
    def by(run: Callable[[Survey], Drawn]) -> Surveyed:
        survey = Survey(marks=True)
        try:
            marked = run(survey)
            may_show = survey.may_show_in(marked)
            unwritten = _unwritten(marked, run(Survey(marks=False))) if may_show else {}
        except Unrepeatable:
            raise
        except Error as error:  # if the model is to blame, its next run says so
            unseen = "Writes to tensors outside the model were not checked"
            return Surveyed(warnings=(f"{unseen}: {first_line(error)}",))
        has_drawn = marked.draws.start != marked.draws.end
        return Surveyed(
            has_drawn, unwritten, coarsest_of(survey.dtypes), operand_roundoff(survey.declared)
        )


def coarsest_of(dtypes: Iterable[torch.dtype]) -> float:
    """The largest roundoff of the half types among these, or 0."""
    halves = {torch.float16, torch.bfloat16}.intersection(dtypes)
    return max((float(torch.finfo(dtype).eps) / 2 for dtype in halves), default=0.0)


class Survey(TorchDispatchMode):  # type: ignore[misc]
    """The mode that fills fresh memory with zeros, or with `marks`: NaN in floats, else ones.

    A tensor that the run writes to and did not make is put back when the survey ends.
    """

    supports_higher_order_operators = True

    def __init__(self, marks: bool) -> None:
        super().__init__()
        self.may_draw = False
        self.freed: set[Any] = set()  # the nodes of autograd that a backward pass has used up
        self.written: list[Child] = []
        self.dtypes: set[torch.dtype] = set()
        self.declared: set[ReducedPrecision | None] = set()
        self.allocated: set[torch.dtype] = set()
        self._marks = marks
        self._known: set[int] = set()
        self._saved: list[SavedTensor] = []

    def leave_alone(self, tensors: Iterable[torch.Tensor]) -> None:
        """These are in a snapshot already, or new."""
        self._known.update(memory_of(part) for x in tensors for _, part in parts_of("", x))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_operator = isinstance(op, torch._ops.OpOverload)
        for tensor in written_arguments(op, args, kwargs) if is_operator else ():
            self._save(tensor)
        self.declared.add(flags.allowed_for(op.__name__.partition(".")[0], args))
        self.may_draw |= traits.may_draw(op)
        node = origins.autograd_node()
        if node is not None and not torch._C._autograd._get_current_graph_task_keep_graph():
            self.freed.add(node)
        result = op(*args, **kwargs)
        is_view = is_operator and op.is_view and op is not torch.ops.aten.lift_fresh.default
        for tensor in () if is_view else pytree.tree_leaves(result):
            if isinstance(tensor, torch.Tensor):
                self.dtypes.add(tensor.dtype)
                self.leave_alone([tensor])
        if traits.is_allocating(op.__name__) and _is_plain(result):
            self.allocated.add(result.dtype)
            result.fill_((math.nan if arrays.is_inexact(result) else 1) if self._marks else 0)
        return result

    def _save(self, tensor: torch.Tensor) -> None:
        if _is_plain(tensor) and memory_of(tensor) not in self._known:
            self._known.add(memory_of(tensor))
            whole = tensor if tensor._base is None else tensor._base
            where = "".join(f" at {line}" for line in origins.here(ModulePaths()).lines[:1])
            self.written.append((f"the tensor that is written{where}", whole))
            self._saved.append(SavedTensor(whole, copied=True))

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        for saved in self._saved:
            saved.restore()

    def may_show_in(self, results: Results) -> bool:
        """Whether marked memory may have reached a result of the run."""
        if any(not (dtype.is_floating_point or dtype.is_complex) for dtype in self.allocated):
            return True
        values = (arrays.on_device(x) for x in results.values() if arrays.is_inexact(x))
        return bool(self.allocated) and any(np.isnan(value).any() for value in values)


def _unwritten(marked: Results, zeroed: Results) -> dict[str, Array]:
    """The elements that show a mark where fresh memory was marked, and none where it was zero."""
    found = {}
    for name in marked:
        if arrays.is_tensor(marked[name]) and arrays.is_tensor(zeroed.get(name)):
            one, other = arrays.to_numpy(marked[name]), arrays.to_numpy(zeroed[name])
            if one.shape == other.shape:
                is_float = arrays.is_inexact(one)
                shows = np.isnan(one) & ~np.isnan(other) if is_float else (one == 1) & (other == 0)
                found[name] = np.asarray(shows)
    return {name: elements for name, elements in found.items() if elements.any()}


def _is_plain(value: Any) -> bool:
    is_dense = type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided
    return is_dense and not (value.is_quantized or value.is_meta or value.is_nested)
