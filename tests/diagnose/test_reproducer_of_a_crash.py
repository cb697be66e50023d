import pytest

import tensortap as tt
from tensortap._core.crashes import Crash
from tensortap._diagnose.reproducer import Reproducer

CRASH = Crash("The compiler fails.", "KeyError: no layout for 'buf12' of size [4, 8]")


def failing_with(error):
    return Reproducer(f"print('MISMATCH', {error!r})\nraise SystemExit(1)\n", {}, CRASH)


def test_the_same_error_may_have_other_names_and_sizes(tmp_path):
    failing_with("KeyError: no layout for 'buf0' of size [2]").save(tmp_path / "repro.py")
    assert (tmp_path / "repro.py").exists()


def test_another_error_is_not_a_reproduction(tmp_path):
    with pytest.raises(tt.Error, match="fails with another error"):
        failing_with("RuntimeError: 0 active drivers").save(tmp_path / "repro.py")
    assert not (tmp_path / "repro.py").exists()
