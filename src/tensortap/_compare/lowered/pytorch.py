"""The mixes of a PyTorch model and its copy: a quantized one, a half one, or one under autocast."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import inspect
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from tensortap._compare import padding, widening
from tensortap._compare.auditing import restricted
from tensortap._compare.layouts import Fingerprint, is_numbers
from tensortap._compare.lowered import in_float32
from tensortap._compare.lowered.compared import Compared
from tensortap._compare.lowered.flows import FlowMix, Places, Switchable
from tensortap._compare.lowered.ranking import Mix, Place, Repair, listed
from tensortap._compare.precision import SHRUNK
from tensortap._core.dataflow import Dataflow, is_stored, stream
from tensortap._core.errors import Error
from tensortap._core.graph import Operation, Source
from tensortap._core.records import Value
from tensortap._models.pytorch import levels
from tensortap._models.pytorch.side import TorchSide
from tensortap._numerics.matching import Matched

_SWAP = """\
# `model` is the copy in lower precision.
for name in {names}:
    model.set_submodule(name, copy.deepcopy(reference.get_submodule(name)){cast})"""
_CASTS = """
    module = model.get_submodule(name)
    module.register_forward_pre_hook(
        lambda _, args: tuple(x.float() if x.is_floating_point() else x for x in args)
    )
    module.register_forward_hook(lambda _, args, result: result.to({dtype}))"""
_WITHIN = """

# `model` is the copy in lower precision. To deploy it, compute these in float32 in its source.
in_float32 = InFloat32({names}{models})
# with in_float32: model(...)"""


class Copies:
    """A model, its copy, and the calls of both, each made from the models' first state."""

    def __init__(self, compared: Compared) -> None:
        reference, other = compared.reference, compared.other
        assert isinstance(reference, TorchSide)
        assert isinstance(other, TorchSide)
        self.reference, self.other, self.turn_to = reference, other, compared.turn_to
        for side in (other, reference):
            side.rewind()
        count = len(compared.calls)
        self.calls = [compared.matched] if count == 1 else list(map(self._made, range(count)))
        # The copy may be wrapped, as in a module that turns autocast on.
        inside = other.root.named_modules() if other.root is not None else ()
        twins = (x for x in inside if type(x[1]) is type(reference.root))
        found: tuple[str, Any] = next(twins, ("", None))
        self.path, self.model = found

    def _made(self, call: int) -> Matched:
        self.turn_to(call)
        matched = Matched.of(self.reference.results(), self.other.results())
        return padding.left_out(matched, self.reference)

    def error(self, call: int) -> float:
        """That of the copy as it is now."""
        self.turn_to(call)
        matched, found = self.calls[call], self.other.advance(None, True)
        results = {**found.results, **found.cached}
        return matched.error_of({a: results[b] for a, b in matched.names.items() if b in results})

    def tried(self, kept: Sequence[Place], text: str) -> Iterator[Repair]:
        """Run code for the user to paste, and undo it. Nothing comes of code that fails."""
        names = {"model": self.model, "reference": self.reference.root, "__name__": "pasted"}
        self.error(0)  # from here on, `rewind` puts the model back
        with self.swapped({}), contextlib.suppress(Error):
            exec(text, names)
            with names.get("in_float32") or contextlib.nullcontext():
                error = max(map(self.error, range(len(self.calls))))
            yield Repair(kept, error, text)

    @contextlib.contextmanager
    def swapped(self, modules: Mapping[str, Any]) -> Iterator[None]:
        """With other submodules in the copy. Afterwards it has its own, whoever changed them."""
        parents = self.model.modules() if self.model is not None else ()
        before = [(x._modules, dict(x._modules)) for x in parents if x._modules]
        try:
            for name, module in modules.items():
                self.model.set_submodule(name, module)
            yield
        finally:
            for children, own in before:
                children.update(own)

    def swapping(self, kept: Sequence[Place], cast: str = "", casts: str = "") -> str:
        text = _SWAP.format(names=listed([place.name for place in kept]), cast=cast) + casts
        return f"import copy{', torch' * bool(cast or casts)}\n\n{text}"


@contextlib.contextmanager
def mix_of(compared: Compared) -> Iterator[Mix | None]:
    """None unless the copy runs in eager, and precision is what the two models differ in."""
    if compared.backend:
        yield None
        return
    copies = Copies(compared)
    with contextlib.ExitStack() as stack:
        stack.callback(copies.other.rewind)
        mix: Mix | None = None
        if compared.is_quantized:
            mix = _QuantizedModules(copies) if copies.model is not None else None
        elif copies.model is not None or copies.reference.root is copies.other.root is None:
            mix = stack.enter_context(_HalfOperations(copies))
        worst = max(range(len(copies.calls)), key=lambda at: copies.calls[at].error)
        is_cause = mix and mix.places and mix.error_with((), worst) < SHRUNK * mix.errors[worst]
        yield mix if is_cause else None


class _QuantizedModules(Mix):
    """The copy, with the reference's modules in place of some of its quantized ones."""

    noun = "module"

    def __init__(self, copies: Copies) -> None:
        self._copies, self.errors = copies, [x.error for x in copies.calls]
        theirs, names = dict(copies.reference.root.named_modules()), list[str]()
        for name, module in copies.model.named_modules():
            is_inside = name.startswith(tuple(f"{x}." for x in names))
            if name and name in theirs and levels.is_quantized(module) and not is_inside:
                names += [name] * (not levels.is_quantized(theirs[name]))
        self.places = [Place(name, name) for name in names]
        dtypes = [_half_type(x) for x in (copies.model, copies.reference.root)]
        self._dtype = dtypes[0] if dtypes[0] != dtypes[1] else None
        self._in_float = {
            x: copy.deepcopy(theirs[x]).to(self._dtype) if self._dtype else theirs[x] for x in names
        }
        copies.error(0)  # so that the model is saved before any module is swapped

    def error_with(self, lowered: Collection[Place], call: int) -> float:
        kept = {x.name: self._in_float[x.name] for x in self.places if x not in lowered}
        with self._copies.swapped(kept):
            return self._copies.error(call)

    def repairs(self, kept: Sequence[Place]) -> Iterator[Repair]:
        cast = f".to({self._dtype})" if self._dtype else ""
        return self._copies.tried(kept, self._copies.swapping(kept, cast))


class _HalfOperations(FlowMix):
    """The copy's operations in float32 on the reference's weights, but for the lowered ones."""

    def __init__(self, copies: Copies) -> None:
        self._copies = copies
        self._modules = dict(copies.model.named_modules()) if copies.model is not None else {}
        self._places = Places(self._is_whole)
        super().__init__([self._switchable(at) for at in range(len(copies.calls))])

    def _is_whole(self, path: str) -> bool:
        module = self._modules.get(path)
        is_torchs = type(module).__module__.startswith("torch.nn.")
        return module is not None and (is_torchs or next(module.children(), None) is None)

    def _switchable(self, call: int) -> Switchable:
        copies, matched = self._copies, self._copies.calls[call]
        copies.turn_to(call)
        theirs, own = restricted(matched, copies.reference.dataflow(), copies.other.dataflow())
        needed = own.source.behind(own.results.values())
        made = stream(own.source, [x for op in needed for x in op.outputs], own.inputs)
        halves = {name: x.dtype for name, x in (*own.inputs.items(), *made) if widening.is_half(x)}
        exact = _Exact(theirs, set(halves.values()))
        wide, lowered = [], defaultdict[Place, dict[Operation, Operation]](dict)
        for op in needed:
            if halves.keys().isdisjoint((*op.inputs, *op.outputs)):
                wide.append(op)
            elif is_stored(op):
                wide.append(exact.weight(op))
            else:
                wide.append(widening.in_float32(op))
                module = f"{op.module}.".removeprefix(f"{copies.path}.")[:-1] if op.module else ""
                narrow = functools.partial(_as_recorded, op, list(map(halves.get, op.inputs)))
                place = self._places.of(op, module or None)
                lowered[place][wide[-1]] = dataclasses.replace(op, evaluate=narrow)
        inputs = {name: exact.input(x) for name, x in own.inputs.items()}
        results = dict(zip(theirs.results, own.results.values(), strict=True))
        return Switchable(Dataflow(Source(wide), inputs, results), lowered, matched)

    def repairs(self, kept: Sequence[Place]) -> Iterator[Repair]:
        copies = self._copies
        dtype = _half_type(copies.model) if copies.model is not None else None
        if not kept or (dtype and all(place.name in self._modules for place in kept)):
            yield from copies.tried(kept, copies.swapping(kept, casts=_CASTS.format(dtype=dtype)))
        source = inspect.getsource(in_float32)
        code = source[source.index("import os") :].replace("  # noqa: E401", "")
        models = ", model, reference" * (copies.model is not None)
        names = listed([place.name for place in kept])
        yield from copies.tried(kept, code + _WITHIN.format(names=names, models=models))


class _Exact:
    """The reference's weights and inputs, found by what they are when rounded to a half type."""

    def __init__(self, theirs: Dataflow, dtypes: Collection[np.dtype[Any]]) -> None:
        needed = theirs.source.behind(theirs.results.values())
        reads = [
            functools.partial(theirs.constant, op.outputs[0]) for op in needed if is_stored(op)
        ]
        reads += [functools.partial(theirs.inputs.get, name) for name in theirs.inputs]
        floats = (x for x in reads if is_numbers(x()) and x().dtype == np.float32)
        with np.errstate(all="ignore"):
            self._by_bits = {_key(x().astype(dtype)): x for x in floats for dtype in dtypes}

    def input(self, value: Value) -> Value:
        read = self._by_bits.get(_key(value)) if widening.is_half(value) else None
        return read() if read else widening.widened(value)

    def weight(self, op: Operation) -> Operation:
        read = self._by_bits.get(_key(op.evaluate((), False)[0]))
        if read is None:
            return widening.in_float32(op)
        return dataclasses.replace(op, evaluate=lambda *_: [read()])


def _key(value: Value) -> object:
    return value.shape, value.dtype, value.size and Fingerprint.of(value).bits


def _as_recorded(
    op: Operation, dtypes: Sequence[Any], inputs: Sequence[Value], precise: bool
) -> list[Value]:
    narrow = [x if to is None else x.astype(to) for x, to in zip(inputs, dtypes, strict=True)]
    return list(map(widening.widened, op.evaluate(narrow, False)))


def _half_type(model: Any) -> Any:
    dtypes = {x.dtype for x in model.parameters()} & {torch.float16, torch.bfloat16}
    return dtypes.pop() if len(dtypes) == 1 else None
