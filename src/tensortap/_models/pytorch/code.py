"""Spelling the nodes of an FX graph as Python, for people and for scripts that need only torch."""

from __future__ import annotations

import keyword
import math
import operator
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch._higher_order_ops import triton_kernel_wrap
from torch.fx import Node

from tensortap._core import literals
from tensortap._core.errors import Error
from tensortap._models.pytorch import code

Namer = Callable[[Node], str]
_PUBLIC_HOMES = {
    "torch": torch,
    "torch.nn.functional": torch.nn.functional,
    "torch.linalg": torch.linalg,
    "torch.special": torch.special,
    "torch.fft": torch.fft,
    "operator": operator,
    "math": math,
}


def kind_of(node: Node) -> str:
    """The short name of what a node does, such as `amin`."""
    if node.op == "call_module":
        return type(node.graph.owning_module.get_submodule(node.target)).__name__
    if node.op == "call_function":
        function = getattr(node.target, "func", node.target)
        return str(getattr(function, "__name__", type(function).__name__)).partition(".")[0]
    return str(node.target if node.op == "call_method" else node.op)


def is_launch(node: Node) -> bool:
    """Whether it launches a user's own Triton kernel."""
    return node.target is triton_kernel_wrap.triton_kernel_wrapper_mutation


def kernel_name(launch: Node) -> str:
    kernel = triton_kernel_wrap.kernel_side_table.get_kernel(launch.kwargs["kernel_idx"])
    while hasattr(kernel, "fn"):  # an autotuner holds the kernel, which holds the function
        kernel = kernel.fn
    return str(kernel.__name__)


def function_name(target: Any) -> str:
    if isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return f"torch.ops.{target}"
    if isinstance(target, torch._ops.HigherOrderOperator):
        return f"torch.ops.higher_order.{target.name()}"
    module = getattr(target, "__module__", None)
    name = getattr(target, "__name__", type(target).__name__)
    return name if module in (None, "builtins") else f"{module}.{name}"


def attribute_path(path: str) -> str:
    """A module's path as Python reads it: `h.3.mlp` is `.h[3].mlp`."""
    return "".join(f"[{part}]" if part.isdigit() else f".{part}" for part in path.split("."))


def statement(node: Node, name_of: Namer) -> str:
    if is_launch(node):
        given = (f"{key}={literal(x, name_of)}" for key, x in node.kwargs["kwargs"].items())
        grid = literal(node.kwargs["grid"][0], name_of)
        return f"{kernel_name(node)}[{grid}]({', '.join(given)})"
    return f"{name_of(node)} = {expression(node, name_of)}"


def expression(node: Node, name_of: Namer, function: Callable[[Any], str] = function_name) -> str:
    if node.op == "placeholder":
        return f"{name_of(node)}()"
    if node.op == "get_attr":
        return f"self.{node.target}"
    args = node.args
    if node.op == "output" and isinstance(args[0], tuple | list) and len(args[0]) == 1:
        args = args[0]
    shown = [literal(argument, name_of) for argument in args]
    shown.extend(f"{key}={literal(value, name_of)}" for key, value in node.kwargs.items())
    if node.op == "call_method":
        return f"{shown[0]}.{node.target}({', '.join(shown[1:])})"
    callee = {"call_module": f"self.{node.target}", "output": "output"}.get(node.op)
    return f"{callee or function(node.target)}({', '.join(shown)})"


def literal(value: Any, name_of: Namer) -> str:
    if isinstance(value, Node):
        return name_of(value)
    if isinstance(value, tuple | list):
        items = ", ".join(literal(item, name_of) for item in value)
        if isinstance(value, list):
            return f"[{items}]"
        return f"({items},)" if len(value) == 1 else f"({items})"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{key!r}: {literal(x, name_of)}' for key, x in value.items())}}}"
    if isinstance(value, slice):
        return f"slice{literal((value.start, value.stop, value.step), name_of)}"
    if isinstance(value, torch.device):
        return repr(str(value))
    if isinstance(value, float) and repr(value) in ("inf", "-inf", "nan"):
        return f"float('{value}')"
    return "..." if value is Ellipsis else repr(value)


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


def literals_of(values: Sequence[Any]) -> list[str] | None:
    """Python for each value, if they are numbers and few tensors, of which it says everything."""
    tensors = [x for x in values if isinstance(x, torch.Tensor)]
    others = {type(x) for x in values if not isinstance(x, torch.Tensor)}
    if not (others <= {bool, int, float, str, type(None)} and all(map(_is_ordinary, tensors))):
        return None
    memory = {x.untyped_storage().data_ptr() for x in tensors}
    if len(memory) < len(tensors) or not literals.fit_inline(tensors):
        return None
    return [_tensor_literal(x) if isinstance(x, torch.Tensor) else literal(x, str) for x in values]


def _is_ordinary(tensor: torch.Tensor) -> bool:
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
        return False
    if tensor.is_complex() or tensor.is_quantized or tensor.is_nested or tensor.is_meta:
        return False
    fresh = torch.empty(tensor.shape, device="meta")
    return tensor.stride() == fresh.stride() and not (tensor.storage_offset() or vars(tensor))


def _tensor_literal(tensor: torch.Tensor) -> str:
    arguments = [literals.numbers_of(tensor), f"dtype={tensor.dtype}"]
    arguments += [f'device="{tensor.device}"'] * (tensor.device.type != "cpu")
    if isinstance(tensor, torch.nn.Parameter):
        return f"torch.nn.Parameter(torch.tensor({', '.join(arguments)}), {tensor.requires_grad})"
    return f"torch.tensor({', '.join(arguments + ['requires_grad=True'] * tensor.requires_grad)})"
