"""Sentences that must fit what a report holds."""

import numpy as np

import tensortap as tt
from tensortap._report import about


def test_a_fault_without_a_line_is_not_advised_to_change_one():
    last = str(tt.Report("fault")).splitlines()[-1]
    assert last == "Next: Run it uncompiled, and report the bug upstream."


def test_a_library_that_does_not_tell_its_version_has_the_installed_one(monkeypatch):
    version = np.__version__
    monkeypatch.delattr(np, "__version__")
    assert about.libraries()["numpy"] == version
