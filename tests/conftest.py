import logging

import pytest
import torch
from gpu.device import KIND


def pytest_runtest_setup():
    if KIND == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no GPU")


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_call():
    """With pytest's handler on this logger, torch would serialize every graph that it compiles."""
    logging.getLogger("torch.__trace").handlers.clear()
    return (yield)
