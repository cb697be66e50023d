"""Models on the device of the tests, and what CUDA's libraries do to them."""

import contextlib

import pytest
import torch
from gpu.device import DEVICE, IS_INTERPRETED
from torch import nn
from torch._inductor.codegen.triton import TritonKernelOverrides

# For each operator, the positions of the operands that tensor cores round.
PRODUCTS = {"mm": (0, 1), "mm.out": (0, 1), "addmm": (1, 2), "addmm.out": (1, 2)}
CONVOLUTIONS = {"convolution": (0, 1)}


def normal(*shape):
    return torch.randn(shape).to(DEVICE)


def mlp(depth, width=64):
    layers = ((nn.Linear(width, width), nn.GELU(), nn.RMSNorm(width)) for _ in range(depth))
    return nn.Sequential(*(module for layer in layers for module in layer)).to(DEVICE)


def cnn(depth, channels=16):
    layers = ((nn.Conv2d(channels, channels, 3, padding=1), nn.SiLU()) for _ in range(depth))
    return nn.Sequential(*(module for layer in layers for module in layer)).to(DEVICE)


@contextlib.contextmanager
def wrong_in_triton(name, factor=1.05):
    """One of Triton's functions is too large in every kernel that Inductor writes."""
    with pytest.MonkeyPatch.context() as patch:
        wrong = staticmethod(lambda x: f"(tl_math.{name}({x}) * {factor})")
        patch.setattr(TritonKernelOverrides, name, wrong)
        yield


@contextlib.contextmanager
def matmul_flag(name, value):
    before = getattr(torch.backends.cuda.matmul, name)
    setattr(torch.backends.cuda.matmul, name, value)
    try:
        yield
    finally:
        setattr(torch.backends.cuda.matmul, name, before)


@contextlib.contextmanager
def overridden(names, call):
    """These ATen operators go through `call(name, original, *args, **kwargs)` on the CPU."""

    def override(name):
        kernel = torch.library.get_kernel(f"aten::{name}", "CPU")

        def run(keys, *args, **kwargs):
            return call(name, lambda *a, **k: kernel.call_boxed(keys, *a, **k), *args, **kwargs)

        library.impl(name, run, "CPU", with_keyset=True)

    with torch.library._scoped_library("aten", "IMPL") as library:
        for name in names:
            override(name)
        yield


def in_tf32(operands, when=lambda args: True):
    """On the CPU, these operators round their operands to 10 bits as tensor cores do."""

    def rounded(x):
        is_single = x.dtype == torch.float32
        return ((x.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32) if is_single else x

    def call(name, original, *args, **kwargs):
        if when(args):
            args = [rounded(x) if at in operands[name] else x for at, x in enumerate(args)]
        return original(*args, **kwargs)

    return overridden(operands, call)


@contextlib.contextmanager
def tf32(operands, when=lambda args: True):
    """The flags are on, and are imitated where there is no GPU."""
    imitation = in_tf32(operands, when) if IS_INTERPRETED else contextlib.nullcontext()
    with matmul_flag("allow_tf32", True), imitation:
        yield
