"""PyTorch's settings that let kernels compute with fewer bits."""

from __future__ import annotations

import contextlib
import importlib
import warnings
from collections.abc import Iterable, Iterator, Sequence

import torch

from tensortap._core import devices, literals
from tensortap._core.graph import Operation
from tensortap._core.precision import (
    HALF_ACCUMULATION,
    TF32_ROUNDOFF,
    ReducedPrecision,
    in_narrower_type,
)
from tensortap._core.records import Value
from tensortap._models.pytorch import traits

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
    floats = [x for x in operands if isinstance(x, torch.Tensor) and x.is_floating_point()]
    if not (floats and (traits.sums(kind) == "product" or kind.startswith("flex_attention"))):
        return None
    first = next((x for x in floats if not x.is_cpu), floats[0])
    on_device = {"cuda": _on_cuda, "mkldnn": _in_onednn}.get(devices.flags_of(first.device) or "")
    return on_device(kind, first.dtype) if on_device else None


def _in_onednn(kind: str, dtype: torch.dtype) -> ReducedPrecision | None:
    """It heeds its flags only on a processor that has instructions for that type."""
    library = "conv" if "conv" in kind else "matmul"
    asked = getattr(torch.backends.mkldnn, library).fp32_precision
    setting = f"torch.backends.mkldnn.{library}.fp32_precision"
    if dtype == torch.float32 and asked == "bf16" and torch.ops.mkldnn._is_mkldnn_bf16_supported():
        return in_narrower_type(setting, "bfloat16")
    if dtype == torch.float32 and asked == "tf32" and torch.cpu._is_amx_fp16_supported():
        return ReducedPrecision(setting, operand_roundoff=TF32_ROUNDOFF)
    return None


def _on_cuda(kind: str, dtype: torch.dtype) -> ReducedPrecision | None:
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


def statements(on_gpu: bool) -> Iterator[str]:
    """Python that sets each flag which is not at its default."""
    for library in ("matmul", "conv"):
        if reduced := _in_onednn(library, torch.float32):
            yield f"{reduced.setting} = {getattr(torch.backends.mkldnn, library).fp32_precision!r}"
    if not on_gpu:
        return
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
