"""The pass that follows each binding of a Relax function with a call to a callback."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import tvm
import tvm_ffi
from tvm import relax

from tensortap._core.errors import Error

_PARAMETER = "debug_callback"


class InjectionError(Error):
    """The pass cannot be applied to this module."""


# An exception that TVM does not know would leave a pass as a RuntimeError.
tvm_ffi.register_error(InjectionError.__name__, InjectionError)


def InjectDebugCallback() -> Any:
    """A module pass that follows `B = R.add(A, A)` with `debug_callback("B", B)`.

    Each externally exposed function gains the parameter `debug_callback`: last, or before the
    weights if it has `num_input`. A private function reports nothing, and gains the parameter only
    if it must pass it on. The VM reuses buffers, so a callback copies what it wants to keep.
    """
    return tvm.transform.module_pass(_inject, opt_level=0, name="InjectDebugCallback")


def _inject(module: Any, context: Any) -> Any:
    functions = {
        var.name_hint: function
        for var, function in module.functions_items()
        if isinstance(function, relax.Function)
    }
    changed = _in_need_of_callback(functions)
    if not changed:
        return module
    # A dataflow block may hold no side effect.
    flat = relax.transform.ToNonDataflow()(relax.transform.Normalize()(module))
    rest = module.clone()
    for name in changed:
        del rest[name]

    # A global variable carries its function's type, so all are declared anew before any is called.
    builder = relax.BlockBuilder(rest)
    signatures = {name: _with_callback(flat[name]) for name in changed}
    callees = {
        name: (builder.add_func(_declaration(name, signature), name), _position(flat[name]))
        for name, signature in signatures.items()
    }
    for name, signature in signatures.items():
        var, position = callees[name]
        rewriter = _Rewriter(name, signature.params[position], callees, _is_exposed(signature))
        body = rewriter.sequence(signature.body)
        builder.update_func(
            var, relax.Function(signature.params, body, signature.ret_ty, False, signature.attrs)
        )
    return relax.transform.Normalize()(builder.get())


def _is_exposed(function: Any) -> bool:
    # One with "Codegen" is a description for an external compiler, and never runs on the VM.
    return "global_symbol" in function.attrs and "Codegen" not in function.attrs


def _has_callback(function: Any) -> bool:
    return any(p.name == _PARAMETER and isinstance(p.ty, relax.FuncType) for p in function.params)


def _in_need_of_callback(functions: Mapping[str, Any]) -> list[str]:
    """The exposed functions that have none yet, and all that call them, however indirectly."""
    calls = {
        name: {var.name_hint for var in relax.analysis.all_global_vars(function)}
        for name, function in functions.items()
    }
    found = {name for name, f in functions.items() if _is_exposed(f) and not _has_callback(f)}
    while callers := {name for name in functions if calls[name] & found} - found:
        found |= callers
    for name in found:
        if any(param.name == _PARAMETER for param in functions[name].params):
            raise InjectionError(f"{name!r} already has a parameter named {_PARAMETER}. Rename it.")
    return sorted(found)


def _position(function: Any) -> int:
    return int(function.attrs.get("num_input", len(function.params)))


def _with_callback(function: Any) -> Any:
    """The function with its new signature and its old body."""
    # Calls of a pure callback would be deleted as dead code.
    kind = relax.FuncType([relax.AnyType(), relax.AnyType()], relax.TupleType([]), purity=False)
    params = list(function.params)
    params.insert(_position(function), relax.Var(_PARAMETER, kind))
    result = relax.Function(params, function.body, function.ret_ty, False, function.attrs)
    if "num_input" in function.attrs:
        result = result.with_attr("num_input", _position(function) + 1)
    return result.without_attr("relax.force_pure")


def _declaration(name: str, function: Any) -> Any:
    empty = relax.Function.create_empty(function.params, function.ret_ty, is_pure=False)
    # The builder would merge two declarations that look alike.
    return empty.with_attr("global_symbol", name)


class _Rewriter:
    """Rewrites one function's body. `callees` has each new function and its callback's position."""

    def __init__(
        self, name: str, callback: Any, callees: Mapping[str, tuple[Any, int]], reports: bool
    ) -> None:
        self._name = name
        self._callback = callback
        self._callees = callees
        self._reports = reports

    def sequence(self, sequence: Any) -> Any:
        bindings = []
        for binding in (binding for block in sequence.blocks for binding in block.bindings):
            var, value = binding.var, self._value(binding.value)
            if isinstance(binding, relax.MatchCast):
                bindings.append(relax.MatchCast(var, value, binding.ty, binding.span))
            else:
                bindings.append(relax.VarBinding(var, value, binding.span))
            if self._reports:
                report = relax.Call(self._callback, [tvm.ir.StringImm(var.name), var])
                bindings.append(relax.VarBinding(relax.Var("_", relax.TupleType([])), report))
        return relax.SeqExpr([relax.BindingBlock(bindings)], self._value(sequence.body))

    def _value(self, value: Any) -> Any:
        if isinstance(value, relax.If):
            branches = self.sequence(value.true_branch), self.sequence(value.false_branch)
            return relax.If(value.cond, *branches, value.span)
        called = value.op if isinstance(value, relax.Call) else None
        if isinstance(called, relax.GlobalVar) and called.name_hint in self._callees:
            callee, position = self._callees[called.name_hint]
            args = [self._value(arg) for arg in value.args]
            args.insert(position, self._callback)
            return relax.Call(callee, args, value.attrs, value.ty_args, value.span)
        for var in relax.analysis.all_global_vars(value):
            if var.name_hint in self._callees:
                raise InjectionError(
                    f"{self._name!r} uses {var.name_hint!r} as a value or in a local function, "
                    "where no callback can be passed on. Call it directly, or make it private."
                )
        return value
