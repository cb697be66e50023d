"""Training steps in each precision, and the live cases, on the device of the tests."""

import contextlib
import itertools

import pytest
import torch
from benchmarks import measure, on_gpu
from compilers.dynamo import test_training
from compilers.dynamo.judging import assert_cleared
from gpu.device import DEVICE, IS_INTERPRETED, needs_triton
from gpu.support import CONVOLUTIONS, PRODUCTS, cnn, normal, tf32
from test_cases import CASES, load, marked_lines, plain_compiler_differs

import tensortap as tt

pytestmark = needs_triton

MODELS = ("GPT2LMHeadModel", "CNN", "LlamaForCausalLM")
PRECISIONS = {
    "float32": contextlib.nullcontext,
    "tf32": lambda: tf32(PRODUCTS | CONVOLUTIONS),
    "bfloat16": lambda: torch.autocast(DEVICE, torch.bfloat16),
}
MODES = ("default", "reduce-overhead", "default")
# The interpreter is slow, and gets each choice once.
STEPS = (zip if IS_INTERPRETED else itertools.product)(MODELS, PRECISIONS, MODES)


def build(name):
    if name == "CNN":
        layers = [cnn(2, 8), torch.nn.BatchNorm2d(8), torch.nn.MaxPool2d(2), torch.nn.Dropout(0.1)]
        return torch.nn.Sequential(*layers).to(DEVICE), {"input": normal(2, 8, 8, 8)}
    model, inputs = test_training.build(name)
    return model.to(DEVICE), {key: x.to(DEVICE) for key, x in inputs.items()}


@pytest.mark.filterwarnings("ignore:.*CUDA graphs are off")
@pytest.mark.parametrize(("name", "precision", "mode"), list(dict.fromkeys(STEPS)))
def test_a_training_step_is_cleared(name, precision, mode):
    model, inputs = build(name)
    with PRECISIONS[precision]():
        checked = tt.check(model, inputs, backward=True, options={"mode": mode}, budget=0)
        with tt.watch(check_every=1, nan=True) as watcher:
            output = torch.compile(model, mode=mode)(**inputs)
            (output.square().mean() if name == "CNN" else output.loss).backward()
    assert len(watcher.reports) == 1
    assert_cleared(checked, *watcher.reports)


def on_inductor():
    paths = [path for path in CASES if path.stem.startswith("inductor")]
    return paths[::6] if IS_INTERPRETED else paths


@pytest.mark.parametrize("path", on_inductor(), ids=lambda path: path.stem)
def test_a_case_is_located_if_this_device_shows_it(path):
    """The labels are from a CPU, whose kernels have other bugs."""
    case = load(path)
    if DEVICE != "cpu" and ".numpy()" in path.read_text():
        pytest.skip("it runs on a CPU only")
    keywords = {key: case.CASE[key] for key in ("backend", "options", "backward")}
    with torch.device(DEVICE):
        report = tt.check(*case.build(), **keywords, budget=30)
        is_shown = case.CASE["expect"] == "fault" and plain_compiler_differs(case)
    if case.CASE.get("disputed"):
        assert report.verdict != "inconclusive", report
    elif is_shown:
        assert report.verdict == "fault", report
        assert marked_lines(path) & {line.line for line in report.culprit.lines[:3]}, report
    else:
        assert_cleared(report)


@pytest.mark.skipif(not IS_INTERPRETED, reason="make test-gpu runs the benchmark itself")
def test_the_benchmark_of_a_gpu_runs(monkeypatch):
    monkeypatch.setattr(measure, "SECONDS_FOR_EACH", 0)
    monkeypatch.setattr(measure, "FEWEST_ROUNDS", 1)
    rows = on_gpu.rows(
        "MLP", torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh()), normal(4)
    )
    assert [row.remark for row in rows] == ["", "", "match"]
