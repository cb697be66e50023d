"""Where the models of the tests run. TEST_DEVICE is `cpu`, `cuda` or `interpreter`.

In the interpreter, Inductor writes Triton kernels, and tensortap takes the CPU for a GPU.
"""

import dataclasses
import os

import pytest
from gpu import interpreter

from tensortap._core import devices
from tensortap._torch import tensors

KIND = os.environ.get("TEST_DEVICE", "cpu")
DEVICE = "cuda" if KIND == "cuda" else "cpu"
IS_INTERPRETED = KIND == "interpreter"

needs_triton = pytest.mark.skipif(KIND == "cpu", reason="run make test-triton or make test-gpu")
imitates_cuda = pytest.mark.skipif(not IS_INTERPRETED, reason="run make test-triton")

if IS_INTERPRETED:
    interpreter.install()
    tensors.GPUS.add("cpu")
    devices.TYPES["cpu"] = dataclasses.replace(devices.TYPES["cpu"], flags="cuda")
