import logging

import pytest


@pytest.fixture(autouse=True)
def fresh_compiler():
    import torch

    torch._dynamo.reset()
    # PyTorch's own advice about graph breaks and failed operators would mix with what is printed.
    loggers = [
        logging.getLogger(f"torch.{name}") for name in ("_dynamo", "_subclasses.fake_tensor")
    ]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.CRITICAL)
    yield
    for logger, level in zip(loggers, levels, strict=True):
        logger.setLevel(level)
