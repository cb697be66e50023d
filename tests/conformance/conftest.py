"""The suite that every back end must pass.

A back end joins by its name in BACKENDS and a module `plant_<name>.py` with a context manager
`wrong_sine()`. Inside it, the compiler makes `torch.sin` 1% too large at some stage, while eager
PyTorch and the back end's own reference stay right. It yields the `options` to compile with.
"""

import importlib

import pytest
from conformance.models import Net, net_inputs

import tensortap as tt

BACKENDS = ["fx", "inductor", "onnxruntime", "tvm"]


@pytest.fixture(scope="session", params=BACKENDS)
def backend(request):
    pytest.importorskip("torch" if request.param in ("fx", "inductor") else request.param)
    return request.param


@pytest.fixture(scope="session")
def program(backend):
    return tt.load(Net(), net_inputs(), backend=backend)


@pytest.fixture
def wrong_sine(backend):
    return importlib.import_module(f"conformance.plant_{backend}").wrong_sine
