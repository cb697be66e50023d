import logging

import pytest


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_call():
    """With pytest's handler on this logger, torch would serialize every graph that it compiles."""
    logging.getLogger("torch.__trace").handlers.clear()
    return (yield)
