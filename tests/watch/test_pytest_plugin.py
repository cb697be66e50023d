"""`pytest --tensortap` on a suite that knows nothing of it."""

import re

import pytest
from watch.support import python

SUITE = """\
import pytest, torch

def drifting(module, examples):
    return lambda *inputs: [y + 1 for y in module(*inputs)]

def test_healthy():
    compiled = torch.compile(lambda x: x.cos(), backend="eager")
    assert compiled(torch.ones(3)).shape == compiled(torch.zeros(3)).shape

def wrong():
    torch.compile(lambda x: x.sin(), backend=drifting)(torch.ones(3))

def test_wrong():
    wrong()

def test_wrong_in_a_later_subtest(subtests):
    for call in (int, wrong):
        with subtests.test():
            call()

@pytest.fixture
def resource():
    yield
    wrong()

def test_wrong_in_teardown(resource):
    pass

attempts = []

@pytest.mark.flaky(reruns=1)
def test_wrong_in_a_rerun():
    attempts.append(None)
    assert len(attempts) > 1
    wrong()

@pytest.mark.xfail
def test_wrong_behind_an_xfail():
    wrong()
    raise KeyError

def test_expects_an_error():
    with pytest.raises(RuntimeError):
        torch.compile(lambda x: x.view(2), backend="eager")(torch.ones(3))

def test_expects_a_refusal():
    with pytest.raises(torch._dynamo.exc.Unsupported):
        torch.compile(lambda: torch._dynamo.graph_break(), backend="eager", fullgraph=True)()

def test_inconclusive():
    assert torch.compile(lambda name: name.upper())("a") == "A"

def test_without_a_compiler():
    assert torch.ones(3).sum() == 3
"""


def run_suite(text, folder, *flags):
    (folder / "test_mine.py").write_text(text)
    return python("-m", "pytest", "-q", *flags, cwd=folder)


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
def test_a_test_fails_for_a_wrong_call_and_for_nothing_else(workers, tmp_path):
    done = run_suite(SUITE, tmp_path, "--tensortap", f"--numprocesses={workers}")
    failed = set(re.findall(r"(?m)^(?:FAILED|ERROR).*::(\w+)", done.stdout))
    assert failed == set(re.findall(r"test_wrong\w*", SUITE)), done.stdout
    assert "in 7 tests: 5 fault, 1 match, 1 inconclusive" in done.stdout
    assert "RuntimeWarning: tensortap is inconclusive" in done.stdout


@pytest.mark.slow
def test_an_inconclusive_call_can_be_made_an_error(tmp_path):
    flags = "--tensortap", "-k", "inconclusive", "-W", "error:tensortap is inconclusive"
    assert run_suite(SUITE, tmp_path, *flags).returncode == 1


def test_without_the_flag_nothing_is_imported(tmp_path):
    suite = "import sys\ndef test(): assert not {'tensortap', 'numpy', 'torch'} & set(sys.modules)"
    done = run_suite(suite, tmp_path)
    assert done.returncode == 0 and "tensortap" not in done.stdout, done.stdout


def test_a_suite_that_compiles_nothing_is_told_so(tmp_path):
    done = run_suite("def test(): ...", tmp_path, "--tensortap")
    assert done.returncode == 0 and "nothing was judged" in done.stdout, done.stdout
