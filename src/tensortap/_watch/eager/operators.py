"""One call of an operator, and what it reads and writes."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import xxhash

from tensortap._models.pytorch import traits
from tensortap._models.pytorch.origins import CallSite

_ALSO_VIEWS = {"unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "wait_tensor"}
_ALSO_VIEWS |= {"wrap_tensor_autograd", "resize"}
_WITHOUT_VALUES = {"barrier", "monitored_barrier", "record_stream", "is_pinned", "is_same_size"}
# In place, these take nothing from what they overwrite.
_FILLS = {"copy", "fill", "zero", "foreach_copy", "foreach_zero", "recv", "recv_any_source"}
# A batch norm updates these, though its schema does not say so.
_STATISTICS = ("running_mean", "running_var")


@dataclass(frozen=True, eq=False)
class Operator:
    """What is the same in every call of one. Arguments go by the names in its schema."""

    op: Any
    kind: str
    names: tuple[str, ...]
    is_view: bool = False
    is_allocating: bool = False
    is_seeded: bool = False
    is_collective: bool = False
    is_builtin: bool = False
    written: frozenset[str] = frozenset()
    unread: frozenset[str] = frozenset()
    unwritten: tuple[int, ...] = ()  # the positions of results that are only a generator's state


@functools.cache
def operator_of(op: Any) -> Operator | None:
    """None for one that has nothing to do with values."""
    kind = str(op.__name__).partition(".")[0].strip("_")
    if not isinstance(op, torch._ops.OpOverload):
        return Operator(op, kind, tuple(f"argument {at}" for at in range(64)))
    if op.namespace in ("profiler", "prim") or kind in _WITHOUT_VALUES or kind.startswith("sym_"):
        return None
    parameters, is_seeded = op._schema.arguments, traits.is_seeded(op)
    names = tuple(x.name for x in parameters)
    written = {x.name for x in parameters if x.alias_info and x.alias_info.is_write}
    unread = {x.name for x in parameters if x.kwarg_only} & written
    if op.namespace == "c10d" and kind != "send":
        written = {x for x in names if x.startswith(("out", "tensor"))}
        unread = {x for x in names if x.startswith("out")}
    is_filling = bool(written) and (kind in _FILLS or (is_seeded and "dropout" not in kind))
    if is_filling or kind.endswith("_like") or kind.startswith("new_"):
        unread.add(names[0])
    if kind.endswith("batch_norm"):
        written.update(_STATISTICS)
    is_builtin = op.namespace in ("aten", "prims") or "c10d" in op.namespace
    return Operator(
        op,
        kind,
        names,
        op.is_view or torch.Tag.inplace_view in op.tags or kind in _ALSO_VIEWS,
        traits.is_allocating(kind),
        is_seeded or not is_builtin,
        "c10d" in op.namespace,
        is_builtin,
        frozenset(written),
        frozenset(unread),
        traits.generator_state(op),
    )


class Dispatched:
    """One call of an operator. It has `outputs` once it has run."""

    __slots__ = ("arguments", "operator", "outputs", "place", "reads", "written")

    def __init__(self, operator: Operator, arguments: dict[str, Any], place: CallSite) -> None:
        self.operator, self.arguments, self.place = operator, arguments, place
        self.reads: list[torch.Tensor] = []
        self.written: list[torch.Tensor] = []
        self.outputs: list[torch.Tensor] = []
        for name, value in arguments.items():
            if found := tensors_in(value):
                self.reads += () if name in operator.unread else found
                is_kept = name in _STATISTICS and not arguments.get("training", True)
                self.written += found if name in operator.written and not is_kept else ()

    def returned(self, result: Any) -> None:
        if unwritten := self.operator.unwritten:
            result = [x for at, x in enumerate(result) if at not in unwritten]
        found = tensors_in(result)
        self.outputs = [*found, *(x for x in self.written if all(x is not y for y in found))]

    def each(self) -> Iterator[Dispatched]:
        """One on lists of tensors as the calls that it stands for, and any other as it is."""
        operator = self.operator
        if not operator.kind.startswith("foreach_"):
            yield self
            return
        for at in range(len(next(iter(self.arguments.values())))):
            own = {
                k: x[at] if isinstance(x, list | tuple) else x for k, x in self.arguments.items()
            }
            yield Dispatched(operator, own, self.place)

    def generator_state(self) -> int | None:
        """A hash of that of the generator which it would use, if it may draw."""
        if not self.operator.is_seeded:
            return None
        given = (x.device for x in (*self.reads, *self.written))
        device = self.arguments.get("device") or next(given, torch.device("cpu"))
        if generator := self.arguments.get("generator"):
            state = generator.get_state()
        elif device.type in ("cpu", "meta"):
            state = torch.get_rng_state()
        else:
            state = torch.get_device_module(device).get_rng_state(device)
        return int(xxhash.xxh3_64_intdigest(state.numpy()))

    def numbers(self) -> dict[str, Any]:
        """Its arguments that are plain Python. The device is not a part of what it computes."""
        found = ((name, as_plain(value)) for name, value in self.arguments.items())
        return {name: x for name, x in found if x is not None and name not in _PLACEMENT}


_PLACEMENT = {"device", "layout", "pin_memory", "memory_format", "non_blocking", "async_op"}
_PLACEMENT |= {"timeout", "group_name"}


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, list | tuple) and value and not isinstance(value[0], int):
        return [tensor for item in value for tensor in tensors_in(item)]
    return []


def as_plain(value: Any) -> Any:
    """As JSON can hold it, or None."""
    if isinstance(value, float):
        return float(value) if value - value == 0 else str(value)
    if isinstance(value, int | str):
        return value
    if isinstance(value, list | tuple):
        items = list(map(as_plain, value))
        return None if None in items else items
    return str(value) if isinstance(value, complex | torch.dtype) else None
