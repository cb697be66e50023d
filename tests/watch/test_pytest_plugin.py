"""`pytest --tensortap` on a suite that knows nothing of it."""

import pytest
from watch.support import python

SUITE = """\
import pytest, torch

def drifting(module, examples):
    return lambda *inputs: [y + 1 for y in module(*inputs)]

def test_healthy():
    compiled = torch.compile(lambda x: x.cos(), backend="eager")
    assert compiled(torch.ones(3)).shape == compiled(torch.zeros(3)).shape

def test_wrong():
    assert torch.compile(lambda x: x.sin(), backend=drifting)(torch.ones(3)).shape == (3,)

def test_expects_an_error():
    with pytest.raises(RuntimeError):
        torch.compile(lambda x: x.view(2), backend="eager")(torch.ones(3))

def test_without_a_compiler():
    assert torch.ones(3).sum() == 3
"""


def run_suite(text, folder, *flags):
    (folder / "test_mine.py").write_text(text)
    return python("-m", "pytest", "-q", *flags, cwd=folder)


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
def test_a_test_with_a_wrong_call_fails(workers, tmp_path):
    done = run_suite(SUITE, tmp_path, "--tensortap", f"--numprocesses={workers}")
    assert "1 failed, 3 passed" in done.stdout and "::test_wrong" in done.stdout, done.stdout
    assert "tensortap: judged 3 calls in 2 tests: 1 match, 1 " in done.stdout


def test_without_the_flag_nothing_is_imported(tmp_path):
    suite = "import sys\ndef test(): assert not {'tensortap', 'numpy', 'torch'} & set(sys.modules)"
    done = run_suite(suite, tmp_path)
    assert done.returncode == 0 and "tensortap" not in done.stdout, done.stdout


def test_a_suite_that_compiles_nothing_is_told_so(tmp_path):
    done = run_suite("def test(): ...", tmp_path, "--tensortap")
    assert done.returncode == 0 and "nothing was judged" in done.stdout, done.stdout
