import logging

import pytest


@pytest.fixture(autouse=True)
def fresh_compiler():
    import torch

    torch._dynamo.reset()
    # PyTorch logs each operator that fails while it traces; some programs do that on purpose.
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    yield
    logger.setLevel(level)
