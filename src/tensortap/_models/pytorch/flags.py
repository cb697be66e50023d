"""PyTorch's settings that let kernels compute with fewer bits. Only a GPU heeds the flags."""

from __future__ import annotations

import contextlib
import importlib
import warnings
from collections.abc import Iterable, Iterator, Sequence

import torch

from tensortap._core import literals
from tensortap._core.graph import Operation
from tensortap._core.precision import HALF_ACCUMULATION, TF32_ROUNDOFF, ReducedPrecision
from tensortap._core.records import Value
from tensortap._models.pytorch import traits
from tensortap._torch.tensors import is_on_gpu

_MATMUL, _CUDNN = "torch.backends.cuda.matmul", "torch.backends.cudnn"
_OF_THE_PROCESS = ("compile_threads", "donated_buffer")  # which torch, or we, set
# A long sum is split into a few, which together add about half a rounding.
_SPLIT_SUM = 0.5
# For each dtype its flags, the coarsest first, with the roundings that they add.
_HALF_FLAGS = {
    torch.float16: {
        "allow_fp16_accumulation": HALF_ACCUMULATION,
        "allow_fp16_reduced_precision_reduction": _SPLIT_SUM,
    },
    torch.bfloat16: {"allow_bf16_reduced_precision_reduction": _SPLIT_SUM},
}


def precision(op: Operation, inputs: Sequence[Value]) -> ReducedPrecision | None:
    """As in `Graph`. Libraries read the flags at each call, and so does this."""
    return allowed_for(op.kind, inputs) if op.sums else None


def allowed_for(kind: str, operands: Iterable[Value]) -> ReducedPrecision | None:
    dtype = next((x.dtype for x in operands if is_on_gpu(x) and x.is_floating_point()), None)
    if dtype is None or not (traits.sums(kind) == "product" or kind.startswith("flex_attention")):
        return None
    library = _CUDNN if "conv" in kind else _MATMUL
    if dtype == torch.float32 and _allows_tf32(library):
        return ReducedPrecision(f"{library}.allow_tf32", operand_roundoff=TF32_ROUNDOFF)
    for flag, roundings in _HALF_FLAGS.get(dtype, {}).items() if library == _MATMUL else ():
        if getattr(torch.backends.cuda.matmul, flag):
            return ReducedPrecision(f"{library}.{flag}", half_roundings=roundings)
    return None


def _allows_tf32(library: str) -> bool:
    """Reading `allow_tf32` is an error once `fp32_precision` has been set."""
    flags = torch.backends.cudnn.conv if library == _CUDNN else torch.backends.cuda.matmul
    return bool(flags.fp32_precision == "tf32")


def statements() -> Iterator[str]:
    """Python that sets each flag which is not at its default."""
    for library, default in [(_MATMUL, False), (_CUDNN, True)]:
        if _allows_tf32(library) != default:
            yield f"{library}.allow_tf32 = {not default}"
    for flag in (flag for flags in _HALF_FLAGS.values() for flag in flags):
        default = flag.endswith("reduction")
        if getattr(torch.backends.cuda.matmul, flag) != default:
            yield f"{_MATMUL}.{flag} = {not default}"


def compiler_settings() -> Iterator[str]:
    """Python that sets what has been changed in the configs of `torch.compile`."""
    for package in ("_dynamo", "_functorch", "_inductor"):
        config = importlib.import_module(f"torch.{package}.config")
        for key, entry in config._config.items():
            if key.startswith("_") or key in _OF_THE_PROCESS or entry.alias:
                continue
            with warnings.catch_warnings(action="ignore"):  # some are deprecated
                value = getattr(config, key)
            is_changed = type(value) in (bool, int, float, str) and value != entry.default
            if is_changed and literals.shareable({key: value}):
                yield f"torch.{package}.config.{key} = {value!r}"


def autocasts() -> dict[str, torch.dtype]:
    """The device types for which autocast is on, each with its dtype."""
    enabled = filter(torch.is_autocast_enabled, ("cpu", "cuda", "xpu", "mps"))
    return {device: torch.get_autocast_dtype(device) for device in enabled}


class Modes:
    """Whether this thread records gradients, infers and autocasts, at one moment."""

    def __init__(self) -> None:
        self.records_gradients: bool = torch.is_grad_enabled()
        self.autocasts = autocasts()
        self._infers = torch.is_inference_mode_enabled()

    @contextlib.contextmanager
    def entered(self, with_autocast: bool = True) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.inference_mode(self._infers))
            stack.enter_context(torch.set_grad_enabled(self.records_gradients))
            for device in {*autocasts(), *self.autocasts}:
                dtype = self.autocasts.get(device)
                is_on = with_autocast and dtype is not None
                stack.enter_context(torch.autocast(device, dtype, is_on, cache_enabled=False))
            yield
