"""What is around a run and may change its numbers: versions, threads and flags."""

from __future__ import annotations

import os

import torch

from tensortap._report.about import libraries

_VARIABLES = ("PYTHONHASHSEED", "CUBLAS_WORKSPACE_CONFIG", "MKL_CBWR", "ONEDNN_MAX_CPU_ISA")


def surroundings() -> dict[str, str]:
    backends = torch.backends
    precisions = {"CPU matmul": backends.mkldnn.matmul, "CPU convolution": backends.mkldnn.conv}
    found = {
        **libraries(),
        "CPU": backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "deterministic algorithms": torch.are_deterministic_algorithms_enabled(),
        **{name: os.environ.get(name, "not set") for name in _VARIABLES},
    }
    if torch.cuda.is_initialized():
        precisions |= {"GPU matmul": backends.cuda.matmul, "GPU convolution": backends.cudnn.conv}
        found["GPU"] = torch.cuda.get_device_name()
        found["cuDNN"] = backends.cudnn.version()
        found["cuDNN's benchmark"] = backends.cudnn.benchmark
    found |= {f"{what} precision": x.fp32_precision for what, x in precisions.items()}
    return {key: str(value) for key, value in found.items()}
