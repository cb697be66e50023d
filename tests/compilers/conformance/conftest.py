"""The suite that every compiler in the registry must pass, if it takes a PyTorch model.

Each brings a module `plant_<name>.py` with context managers that plant a fault in the sine, while
eager PyTorch and the back end's own reference stay right:

- `wrong_sine()` makes it 1% too large at some stage, and yields the `options` to compile with.
- `wrong_pass()`, where the compiler has passes, does it in one. It yields those and its name.
- `crashing_sine()` makes the compiler or its code raise "out of sines" instead.
"""

import contextlib
import importlib
import re

import pytest
from compilers.conformance.models import Net, net_inputs
from compilers.openvino.plainly import in_float32
from compilers.toy.compiler import REGISTRATION

import tensortap as tt
from tensortap._core import registry

# Each package takes a C++ compiler ten seconds.
BACKENDS = [
    pytest.param(name, marks=[pytest.mark.slow] * (name == "aoti"))
    for name, entry in registry.COMPILERS.items()
    if entry.takes("PyTorch")
]


_OF_AOTI_IN_CI = re.compile("looking_inside|healthy_model|planted_fault")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        is_of_aoti = "conformance" in item.nodeid and "aoti" in item.name
        if is_of_aoti and not _OF_AOTI_IN_CI.search(item.nodeid):
            item.add_marker("long")


@pytest.fixture(scope="module", params=[*BACKENDS, "toy"])
def backend(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(registry.COMPILERS, "toy", REGISTRATION)
        pytest.importorskip(registry.COMPILERS[request.param].package)
        with in_float32() if request.param == "openvino" else contextlib.nullcontext():
            yield request.param


@pytest.fixture(scope="module")
def program(backend):
    return tt.load(Net(), net_inputs(), backend=backend)


@pytest.fixture
def plant(backend):
    return importlib.import_module(f"compilers.conformance.plant_{backend}")
