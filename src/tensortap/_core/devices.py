"""What each type of PyTorch's devices can do. Nothing here imports torch, or starts a device."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class DeviceType:
    """The functions take its module, such as `torch.cuda`."""

    out_of_memory: str  # a pattern for the ways in which its libraries say so
    # Once it is, it has generators to put back and launches to wait for, and fails in a fork.
    is_in_use: Callable[[Any], bool]
    has_float64: Callable[[Any, Any], bool] = lambda module, device: True
    # The part of `torch.backends` with the flags that let its products drop bits.
    flags: Literal["cuda", "mkldnn"] | None = None


TYPES = {
    # Its generator is always in use, and is not a module's.
    "cpu": DeviceType("can't allocate memory|not enough memory", lambda _: False, flags="mkldnn"),
    "cuda": DeviceType("out of memory|ALLOC_FAILED", lambda x: x.is_initialized(), flags="cuda"),
    "mps": DeviceType("out of memory", lambda x: x.is_available(), lambda *_: False),
    "xpu": DeviceType(
        "out of memory|OUT_OF_(DEVICE|HOST)_MEMORY",
        lambda x: x.is_initialized(),
        lambda x, device: x.get_device_properties(device).has_fp64,
    ),
}


def in_use() -> list[Any]:
    """The modules of the accelerators that this process has started."""
    modules = ((sys.modules.get(f"torch.{name}"), kind) for name, kind in TYPES.items())
    return [module for module, kind in modules if module and kind.is_in_use(module)]


def has_float64(device: Any) -> bool:
    kind = TYPES.get(device.type)
    return kind is None or kind.has_float64(sys.modules.get(f"torch.{device.type}"), device)


def flags_of(device: Any) -> str | None:
    return getattr(TYPES.get(device.type), "flags", None)


def synchronize() -> None:
    """Wait for all launches. After a failed assertion in a kernel, this raises for good."""
    for module in in_use():
        module.synchronize()
