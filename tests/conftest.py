import collections
import logging
import os

import pytest
import torch
from gpu.device import KIND

from tensortap._core import errors

# A test may import a runtime before it imports tensortap.
os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    seen = collections.Counter()
    for item in items:
        if sampled := item.get_closest_marker("sampled"):
            if seen[item.function] % sampled.kwargs["every"]:
                item.add_marker("long")
            seen[item.function] += 1


@pytest.fixture(autouse=True)
def internal_errors():
    """A running program is kept from our own bugs, so a test could pass in spite of one."""
    errors.internal_listeners.append((found := []).append)
    yield found
    errors.internal_listeners.pop()
    if found:
        raise found[0]


@pytest.fixture
def without_compiled_code():
    yield
    torch._dynamo.reset()


def pytest_runtest_setup():
    if KIND == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no GPU")


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_call():
    """With pytest's handler on this logger, torch would serialize every graph that it compiles."""
    logging.getLogger("torch.__trace").handlers.clear()
    return (yield)
