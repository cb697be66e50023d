"""The pytest plugin. It is apart from the package, which it imports only for `--tensortap`."""

from __future__ import annotations

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("tensortap").addoption(
        "--tensortap",
        action="store_true",
        help="compare each call of torch.compile with eager, and fail a test if one is wrong",
    )


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("tensortap"):
        from tensortap._watch.suite import SuiteCheck

        config.pluginmanager.register(SuiteCheck())
