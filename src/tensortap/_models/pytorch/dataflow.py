"""Writing down an eager run as operations that change nothing, whatever it does in place."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from tensortap._core import arrays
from tensortap._core.dataflow import Dataflow
from tensortap._core.graph import Operation, Source, UnusedNames
from tensortap._core.levels import OnLevels
from tensortap._core.records import Value
from tensortap._models.pytorch import code, levels, objects, origins, traits
from tensortap._models.pytorch.evaluation import ANY_LAYOUT
from tensortap._models.pytorch.model import TorchModel, input_names
from tensortap._models.pytorch.precise import InFloat64, written_arguments
from tensortap._models.pytorch.run import named_outputs, storage_of


def dataflow_of(model: TorchModel, is_quantized: bool = False) -> Dataflow:
    """That of the example call."""
    recorder, results = _Recorder(model.function), {}

    def function(*args: Any, **kwargs: Any) -> Any:
        given = {**dict(zip(input_names(model.function, model.call), args, strict=True)), **kwargs}
        for name, value in given.items():
            recorder.add_inputs(dict(objects.reachable([(name, value)])))
        with _NoFastPath(), recorder:
            returned = model.function(*args, **kwargs)
        tensors = {k: x for k, x in named_outputs(returned).items() if arrays.is_tensor(x)}
        results.update({name: recorder.name_of(tensor) for name, tensor in tensors.items()})
        return returned

    model.in_eager(function)
    declared = recorder.levels if is_quantized else {}
    return Dataflow(Source(recorder.operations), recorder.inputs, results, declared)


def outermost_module(model: Any) -> Any:
    """A module itself, or the one that a function calls. None if it has none or several."""
    if isinstance(model := getattr(model, "__self__", model), torch.nn.Module):
        return model
    reached = (x for _, x in objects.reachable([("", model)]))
    modules = [x for x in reached if isinstance(x, torch.nn.Module)]
    inside = set(modules[0].modules()) if modules else set()
    outside = (x for x in modules if x not in inside)
    return modules[0] if modules and not any(list(x.parameters()) for x in outside) else None


class _NoFastPath(TorchFunctionMode):  # type: ignore[misc]
    """Under any such mode, PyTorch's transformer layers run as their parts."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}))


class _Window(NamedTuple):
    """The part of a storage that a tensor shows."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @staticmethod
    def of(x: torch.Tensor) -> _Window:
        return _Window(tuple(x.shape), x.stride(), int(x.storage_offset()), x.dtype)

    def positions(self) -> arrays.Array:
        axes = np.indices(self.shape, sparse=True)
        steps = (axis * stride for axis, stride in zip(axes, self.strides, strict=True))
        return np.asarray(sum(steps, self.offset))


@dataclasses.dataclass
class _Memory:
    """What is known of one storage."""

    # The name of what each window showed, and after how many of the writes.
    seen: dict[_Window, tuple[str, int]] = dataclasses.field(default_factory=dict)
    writes: list[tuple[_Window, str]] = dataclasses.field(default_factory=list)
    constants: list[str] = dataclasses.field(default_factory=list)


class _Read(NamedTuple):
    """Stands for a tensor among an operator's arguments."""

    name: str
    device: torch.device

    def __repr__(self) -> str:
        return self.name


class _Recorder(TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    def __init__(self, root: Any) -> None:
        super().__init__()
        self.operations: list[Operation] = []
        self.inputs: dict[str, Value] = {}
        self.levels: dict[Operation, OnLevels] = {}
        self._paths = origins.ModulePaths(outermost_module(root))
        self._names = UnusedNames(())
        self._held = {id(x): path.lstrip(".") for path, x in objects.reachable([("", root)])}
        self._memories: defaultdict[Any, _Memory] = defaultdict(_Memory)
        self._constants: dict[str, torch.Tensor] = {}
        self._others: dict[int, tuple[str, torch.Tensor]] = {}  # those without a plain storage

    def add_inputs(self, values: Mapping[str, Any]) -> None:
        for path, value in values.items():
            if isinstance(value, torch.Tensor):
                self.inputs[self._note(value, path)] = arrays.to_numpy(value).copy()

    def _note(self, tensor: torch.Tensor, stem: str, is_written: bool = False) -> str:
        name = self._names.unused(stem)
        if not _is_strided(tensor):
            self._others[id(tensor)] = name, tensor
            return name
        memory, window = self._memories[storage_of(tensor)], _Window.of(tensor)
        memory.writes += [(window, name)] * is_written
        memory.seen[window] = name, len(memory.writes)
        return name

    def name_of(self, tensor: torch.Tensor) -> str:
        """The value that a tensor holds now."""
        if not _is_strided(tensor):
            return (
                self._others[id(tensor)][0] if id(tensor) in self._others else self._store(tensor)
            )
        memory, window = self._memories[storage_of(tensor)], _Window.of(tensor)
        if window not in memory.seen:
            return self._store(tensor)
        name, writes = memory.seen[window]
        if later := memory.writes[writes:]:  # they went through other windows
            return self._assemble(tensor, [(window, name), *later], "updated")
        return name

    def _store(self, tensor: torch.Tensor) -> str:
        name = self._note(tensor, self._held.get(id(tensor), "constant"))
        constants = self._constants
        constants[name] = tensor
        self._memories[storage_of(tensor)].constants.append(name)

        def evaluate(_: Sequence[Value], precise: bool) -> list[Value]:
            return [_to_numpy(constants[name])]

        stored = Operation("constant", (), (name,), evaluate, lambda: name, internal=True)
        self.operations.append(stored)
        self._note_levels(tensor)
        return name

    def _assemble(self, tensor: torch.Tensor, parts: list[tuple[_Window, str]], kind: str) -> str:
        windows, reads = zip(*parts, strict=True)
        name, place = self._note(tensor, kind), origins.here(self._paths)
        evaluate = functools.partial(_assembled, windows, _Window.of(tensor))
        text = f"{name} = {kind}({', '.join(reads)})"
        self.operations.append(
            Operation(kind, reads, (name,), evaluate, lambda: text, place.lines, place.module)
        )
        return name

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, kind = kwargs or {}, op.__name__.partition(".")[0]
        is_operator = isinstance(op, torch._ops.OpOverload)
        written = written_arguments(op, args, kwargs) if is_operator else []
        read = functools.cache(lambda x: _Read(self.name_of(x), x.device))
        arguments = pytree.tree_map_only(torch.Tensor, read, (args, kwargs))
        windows = [_Window.of(x) for x in written if _is_strided(x)]
        for tensor in written:
            constants = self._memories[storage_of(tensor)].constants
            self._constants.update({name: self._constants[name].clone() for name in constants})
            constants.clear()
        result = op(*args, **kwargs)
        outputs = _outputs(result, written)
        if kind == "as_strided":
            self._assemble(result, [(_Window.of(args[0]), read(args[0]).name)], kind)
        elif outputs and not (is_operator and op.is_view and self._shows_the_same(result, args[0])):
            # An operator like `unsqueeze_` moves a window, and writes nothing.
            is_written = windows == [_Window.of(x) for x in written if _is_strided(x)]
            names = tuple(
                self._note(x, kind.strip("_"), is_written and any(x is each for each in written))
                for x in outputs
            )
            self.operations.append(self._operation(op, kind, arguments, names))
            if any(torch.is_tensor(x) and x.element_size() > 1 for x in args[:1]):
                self._note_levels(outputs[0])
        return result

    def _note_levels(self, made: torch.Tensor) -> None:
        if _is_strided(made) and not made.is_quantized and levels.holds_levels(made):
            self.levels[self.operations[-1]] = levels.declared(self.operations[-1], made.dtype)

    @staticmethod
    def _shows_the_same(view: Any, base: torch.Tensor) -> bool:
        if not (_is_strided(view) and _is_strided(base)) or view.is_conj() != base.is_conj():
            return False
        return _Window.of(view) == _Window.of(base) and storage_of(view) == storage_of(base)

    def _operation(self, op: Any, kind: str, arguments: Any, names: tuple[str, ...]) -> Operation:
        leaves = pytree.tree_leaves(arguments, _is_read)
        reads = tuple(dict.fromkeys(x.name for x in leaves if _is_read(x)))
        place = origins.here(self._paths)

        def text() -> str:
            shown = [*map(repr, arguments[0]), *(f"{k}={x!r}" for k, x in arguments[1].items())]
            return f"{', '.join(names)} = {code.function_name(op)}({', '.join(shown)})".replace(
                "torch.ops.", "", 1
            )

        evaluate = functools.partial(_evaluate, op, arguments, reads)
        where, sums = (place.lines, place.module), traits.sums(kind)
        return Operation(
            kind, reads, names, evaluate, text, *where, sums=sums, site=place.innermost
        )


def _is_read(value: object) -> bool:
    return isinstance(value, _Read)


def _is_strided(value: object) -> bool:
    if not isinstance(value, torch.Tensor) or objects.is_wrapper(value):
        return False
    return value.layout == torch.strided and not value.is_nested


def _outputs(result: Any, written: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    leaves = [result] if isinstance(result, torch.Tensor) else pytree.tree_leaves(result)
    tensors = (x for x in (*leaves, *written) if isinstance(x, torch.Tensor))
    return list({id(x): x for x in tensors}.values())


def _evaluate(
    op: Any, arguments: Any, reads: Sequence[str], inputs: Sequence[Value], precise: bool
) -> list[Value]:
    given = dict(zip(reads, inputs, strict=True))
    writes = isinstance(op, torch._ops.OpOverload) and op._schema.is_mutable

    def filled(item: Any) -> Any:  # a walk runs each operation many times, and pytree is slow
        if isinstance(item, _Read):
            return _to_torch(given[item.name], item.device, writes)
        return type(item)(map(filled, item)) if type(item) in (list, tuple) else item

    args, kwargs = filled(arguments[0]), {name: filled(x) for name, x in arguments[1].items()}
    with torch.no_grad(), InFloat64() if precise else contextlib.nullcontext():
        result = ANY_LAYOUT.get(op, op)(*args, **kwargs)
    if traits.is_allocating(op.__name__):
        result.zero_()
    return list(
        map(_to_numpy, _outputs(result, written_arguments(op, args, kwargs) if writes else []))
    )


def _to_numpy(tensor: torch.Tensor) -> Value:
    """What NumPy cannot stand for, such as a sparse or a quantized tensor, stays as it is."""
    return arrays.to_numpy(tensor) if _is_strided(tensor) and not tensor.is_quantized else tensor


def _to_torch(value: Value, device: torch.device, copied: bool) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value.clone() if copied else value
    if copied or value.dtype.isbuiltin != 1 or min(value.strides, default=0) < 0:
        return arrays.like(value, torch.empty(0, device=device))
    with warnings.catch_warnings(action="ignore"):  # that it is read-only
        return torch.from_numpy(value).to(device)


def _assembled(
    windows: Sequence[_Window], wanted: _Window, inputs: Sequence[Value], precise: bool
) -> list[Value]:
    """What a window shows after these values were put into others of its storage, in order."""
    places = [window.positions() for window in (*windows, wanted)]
    flat = np.zeros(max(x.max(initial=0) for x in places) + 1, inputs[0].dtype)
    for place, value in zip(places, inputs, strict=False):
        flat[place] = value
    return [np.asarray(flat[places[-1]])]
