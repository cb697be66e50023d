"""Runs the examples in the docstrings of the public names."""

import doctest
import inspect

import pytest
import torch

import tensortap as tt
from tensortap.testing import assert_compiles_correctly

PUBLIC = [*(getattr(tt, name) for name in tt.__all__), assert_compiles_correctly]
WITH_EXAMPLE = [x for x in PUBLIC if inspect.isfunction(x) or ">>>" in x.__doc__]


@pytest.mark.parametrize("thing", WITH_EXAMPLE, ids=lambda thing: thing.__name__)
def test_its_example_runs_as_shown(thing, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"tt": tt, "torch": torch, "__name__": "__main__"}
    example = doctest.DocTestParser().get_doctest(thing.__doc__, names, thing.__name__, None, 0)
    failed, tried = doctest.DocTestRunner().run(example)
    assert tried and not failed
