"""The kernels of a compiled module in the source model's terms, and the VM calls that run them."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tvm import relax

from tensortap._compilers.tvm.trace import Bound, Ref, Trace, flat, leaf_types
from tensortap._core.graph import Graph, Kernel, Operation, Source, UnusedNames
from tensortap._core.precision import HALF_ACCUMULATION, ReducedPrecision
from tensortap._core.records import Generated, Value
from tensortap._numerics.pairing import Pairing

CLOSURE_CALL = "vm.builtin.invoke_closure"
_WRITES_LAST_ARGUMENTS = ("call_tir", "call_tir_with_grad", "call_dps_packed")
_RETURNS = ("call_pure_packed", "call_inplace_packed")
_BUILT_INS = {
    "reshape": "vm.builtin.reshape",
    "to_vdevice": "vm.builtin.to_device",
    "invoke_closure": CLOSURE_CALL,
    "invoke_pure_closure": CLOSURE_CALL,
}


@dataclass(frozen=True)
class Origins:
    """The source model's operations, and where their values are in the module that TVM got."""

    source: Source
    refs: Mapping[str, Ref]
    # The name of each item of the function's result, flattened.
    outputs: Sequence[str | None]
    # What the operations read from outside, besides the arguments of a call.
    weights: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Launch:
    """A call that the VM makes, and how to find a kernel's values in it."""

    symbol: str
    kernel: Kernel
    # Which arguments are its results. None where it returns them.
    written: Sequence[int] | None
    result_of: Mapping[str, int]


@dataclass(frozen=True)
class VmPlan:
    """The steps of one path through a module, and the calls of the VM that run them."""

    graph: Graph
    launches: Sequence[Launch]
    # A last step for outputs that no kernel computes, with their places in the flattened result.
    returned: Launch | None
    weights: Mapping[str, Any]


@dataclass(frozen=True)
class _Call:
    bound: Bound
    symbol: str
    written: Sequence[int] | None


def plan(origins: Origins, first: Trace, last: Trace, prim_funcs: Mapping[str, Any]) -> VmPlan:
    """The traces are those of the module as it was given, and just before the lowering."""
    calls = [call for bound in last.bindings if bound.computes and (call := _vm_call(bound))]
    names = _names_by_ref(origins, last)
    # The first trace knows better: after fusion, a value's reader may cover many operations.
    owners = {**_owners(last, names, origins.source), **_owners(first, names, origins.source)}
    namer = UnusedNames(origins.source.producers)
    pairing = Pairing(origins.source)
    launches = []
    for call in calls:
        refs = flat(call.bound.ref)
        kinds = leaf_types(call.bound.var.ty)
        tensors = [i for i, kind in enumerate(kinds) if isinstance(kind, relax.TensorType)]
        held = {name: i for i in tensors for name in names.get(refs[i], ())}
        label = call.symbol.removeprefix("vm.builtin.")
        if held:
            kernel = pairing.kernel(list(held), label)
        else:
            owner = next((owners[ref] for ref in refs if ref in owners), None)
            stem = f"{owner.outputs[-1]}.{label}" if owner else label
            held = {namer.unused(stem): i for i in tensors}
            code = functools.partial(_part_code, tuple(held), label, owner)
            kernel = Kernel(tuple(held), (), label=label, describe=code, part_of=owner)
        if call.symbol in prim_funcs:
            tir = functools.partial(_tir, call.symbol, prim_funcs[call.symbol])
            kernel = replace(kernel, generated=tir)
        launches.append(Launch(call.symbol, kernel, call.written, held))

    unpaired = origins.source.producers.keys() - pairing.paired
    left = {name: i for i, name in enumerate(origins.outputs) if name and name in unpaired}
    returned = None
    if left:
        returned = Launch("", pairing.kernel(list(left), "return"), None, left)
    kernels = tuple(launch.kernel for launch in [*launches, returned] if launch)
    return VmPlan(Graph(kernels, precision=in_own_dtype), launches, returned, origins.weights)


def _tir(symbol: str, function: Any) -> list[Generated]:
    return [Generated(f"{symbol}, as TIR before its lowering", function.script(name=symbol))]


def _names_by_ref(origins: Origins, trace: Trace) -> Mapping[str, list[str]]:
    returned = dict(zip(origins.outputs, flat(trace.result), strict=False))
    names = defaultdict(list)
    for name, ref in origins.refs.items():
        if isinstance(ref, str) and name in origins.source.producers:
            # An output is whatever is returned for it, even if a pass has mixed them up.
            names[returned.get(name) or trace.current(ref)].append(name)
    return names


def _owners(
    trace: Trace, names: Mapping[str, list[str]], source: Source
) -> Mapping[str, Operation]:
    """For each value that the source model does not have, the operation that it is a part of."""
    owners = {ref: source.producers[found[0]] for ref, found in names.items()}
    for bound in reversed(trace.bindings):
        owner = next((owners[ref] for ref in flat(bound.ref) if ref in owners), None)
        if owner and bound.computes and isinstance(bound.value, relax.Call):
            for ref in flat(tuple(bound.frame.ref(arg) for arg in bound.value.args)):
                if ref not in names:
                    owners[ref] = owner
    return owners


def _part_code(values: Sequence[str], label: str, owner: Operation | None) -> str:
    whole = f" for {owner.code()}" if owner else ""
    return f"{', '.join(values) or '_'} = {label}(...){whole}"


def _vm_call(bound: Bound) -> _Call | None:
    """The call that a binding is lowered to. None for bookkeeping, like making a shape."""
    call = bound.value
    if not isinstance(call, relax.Call):
        return None
    if isinstance(call.op, relax.Var):
        return _Call(bound, CLOSURE_CALL, None)
    if isinstance(call.op, relax.GlobalVar | relax.ExternFunc):
        return _Call(bound, _symbol(call.op), None)
    name = call.op.name.removeprefix("relax.")
    if name in _WRITES_LAST_ARGUMENTS:
        return _Call(bound, _symbol(call.args[0]), range(-len(flat(bound.ref)), 0))
    if name == "call_tir_inplace":
        indices = [int(index) for index in call.attrs.inplace_indices]
        new = iter(range(-indices.count(-1), 0))
        return _Call(bound, _symbol(call.args[0]), [next(new) if i < 0 else i for i in indices])
    symbol = _symbol(call.args[0]) if name in _RETURNS else call.op.get_attr("FCallPacked")
    symbol = symbol or _BUILT_INS.get(name)
    return _Call(bound, str(symbol), None) if symbol else None


def _symbol(callee: Any) -> str:
    if isinstance(callee, relax.Var):
        return CLOSURE_CALL
    return str(callee.name_hint if isinstance(callee, relax.GlobalVar) else callee.global_symbol)


def in_own_dtype(op: Operation, inputs: Sequence[Value]) -> ReducedPrecision:
    """TVM's kernels keep a half type's partial sums in that type."""
    return ReducedPrecision(half_roundings=HALF_ACCUMULATION)
