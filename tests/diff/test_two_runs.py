"""Two runs whose every operation is recorded."""

import functools
import linecache
import shutil
import threading

import pytest
import torch
from diff import training

import tensortap as tt


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    @functools.cache
    def record(program, *on, **keywords):
        folder = tmp_path_factory.mktemp("run")
        with tt.watch(eager=True, record=folder):
            (getattr(training, program) if isinstance(program, str) else program)(*on, **keywords)
        return folder

    return record


def marks(report):
    """The words in the comments on the culprit's first lines."""
    texts = (linecache.getline(x.file, x.line) for x in report.culprit.lines[:3])
    return {word for text in texts for word in text.partition("#")[2].split()}


def words(text):
    return tuple(filter(None, text.split(", ")))


slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("program", "a", "b", "verdict"),
    [
        ("decoder", "", "evaluation", "match"),
        ("decoder", "dropout", "dropout, checkpoint", "match"),
        ("decoder", "", "scaler", "match"),
        ("decoder", "", "fused, by hand", "benign"),
        slow("decoder", "", "parts", "benign"),
        slow("decoder", "parts, fast", "fused", "benign"),
        ("decoder", "", "autocast", "benign"),
        slow("decoder", "", "parts, padded", "benign"),
        slow("decoder", "", "compiled", "benign"),
        pytest.param(
            "decoder",
            "autocast",
            "autocast, compiled",
            "benign",
            marks=[pytest.mark.slow, pytest.mark.long],
        ),
        ("convolutional", "", "workers, foreach, closure", "match"),
        ("convolutional", "", "channels last", "benign"),
        ("convolutional", "no norm", "no norm, parts", "benign"),
        ("convolutional", "own", "own, channels last", "benign"),
    ],
)
def test_a_harmless_change_is_cleared(recorded, program, a, b, verdict):
    report = tt.diff(recorded(program, *words(a)), recorded(program, *words(b)))
    assert report.verdict == verdict, report


@pytest.mark.parametrize(
    ("program", "a", "b", "kind", "iteration", "said"),
    [
        ("decoder", "", "seed", "random", 0, "draws other random numbers"),
        ("decoder", "dropout", "dropout, reseeded", "random", 3, "bernoulli draws"),
        ("decoder", "", "fused, epsilon", "number", 0, "eps is 1e-06, and 1e-05 in A"),
        ("decoder", "", "fused, decay", "number", 0, "weight_decay is 0.1, and 0.01 in A"),
        ("decoder", "", "fused, clip", "number", 0, "is 0.2, and 0.3 in A"),
        ("decoder", "", "fused, scale", "code", 0, "B computes scaled_dot_product"),
        ("decoder", "", "fused, tanh", "code", 0, "where A computes gelu"),
        slow("decoder", "", "parts, smoothing", "code", 6, "the loss"),
        slow("decoder", "loose", "loose, parts, summed", "code", 0, "summed where A averages"),
        ("decoder", "", "fused, python", "code", 5, "only B has"),
        ("decoder", "autocast", "autocast, fused, python", "code", 5, "only B has"),
        ("decoder", "", "frozen", "code", 0, "head.bias"),
        ("decoder", "", "detached", "code", 0, "A trains blocks.0.second.weight"),
        ("convolutional", "", "channels last, flipped", "input", 0, "the data that comes in"),
        ("decoder", "", "dropout", "code", 0, "only B has bernoulli"),
        ("convolutional", "", "order", "random", 4, "draws other random numbers"),
        ("convolutional", "averaged", "averaged, decay", "number", 1, "reaches average.0.weight"),
        ("convolutional", "", "statistics", "number", 0, "momentum is 0.2, and 0.1 in A"),
        ("convolutional", "", "parts", "code", 0, "One run gives it the whole"),
        ("convolutional", "own", "own, momentum", "number", 0, "weight is 0.2, and 0.1 in A"),
    ],
)
def test_the_change_that_matters_is_named(recorded, program, a, b, kind, iteration, said):
    report = tt.diff(recorded(program, *words(a)), recorded(program, *words(b)))
    assert report.verdict == "diverged", report
    assert (report.culprit.kind, report.culprit.iteration) == (kind, iteration), report
    assert words(b)[-1] in marks(report) and said in str(report), report


def test_gradients_that_were_not_zeroed(recorded):
    report = tt.diff(recorded("decoder"), recorded("decoder", "fused", "stale"))
    assert (report.verdict, report.culprit.iteration) == ("diverged", 3), report
    assert "summed" in marks(report), report


def test_a_batch_from_a_worker_is_put_down_to_the_loader(recorded):
    report = tt.diff(*(recorded("convolutional", "workers", *x) for x in [(), ("flipped",)]))
    assert (report.culprit.kind, report.culprit.iteration) == ("input", 0), report
    assert "loader" in marks(report)


def test_exact_names_the_first_bit(recorded):
    report = tt.diff(recorded("decoder"), recorded("decoder", "by hand"), exact=True)
    assert (report.verdict, report.culprit.kind) == ("diverged", "code")
    assert "torch.erf" in str(report)


def test_iterations_that_a_lacks_are_not_cleared(recorded):
    whole, short = recorded("decoder"), recorded("decoder", steps=3)
    assert tt.diff(whole, short).verdict == "match"
    report = tt.diff(short, whole)
    assert report.verdict == "inconclusive" and "B's iterations 3 to 7" in str(report)


def chaotic(order):
    weight = torch.nn.Parameter(torch.linspace(0.1, 0.9, 64))
    optimizer = torch.optim.SGD([weight], 1.0)
    for _ in range(60):
        following = 3.9 * weight * (1 - weight) if order else 3.9 * (weight * (1 - weight))
        (weight * (weight - following).detach()).sum().backward()
        optimizer.step()
        optimizer.zero_grad()


def test_rounding_that_outgrows_all_says_how_far_the_runs_agree(recorded):
    report = tt.diff(recorded(chaotic, 0), recorded(chaotic, 1))
    assert report.verdict == "inconclusive" and "known to agree up to iteration" in str(report)


def inference(position, in_thread=False):
    def run():
        torch.manual_seed(0)
        model = Pooled(position)
        with torch.inference_mode():
            for _ in range(40):
                print(model(torch.randn(2, 5, 8)))

    thread = threading.Thread(target=run)
    (thread.start(), thread.join()) if in_thread else run()


class Pooled(torch.nn.Linear):
    def __init__(self, position):
        super().__init__(8, 8)
        self.position = position

    def forward(self, x):
        return super().forward(x)[:, self.position]  # slice


def test_without_an_optimizer_the_outputs_are_the_results(recorded):
    assert tt.diff(recorded(inference, 0), recorded(inference, 0, True)).verdict == "match"
    report = tt.diff(recorded(inference, 0), recorded(inference, -1))
    assert report.verdict == "diverged" and "slice" in marks(report), report


def test_recording_changes_no_bit(tmp_path):
    def gradient():
        torch.manual_seed(0)
        x = torch.rand(50, 30).add(0.5).requires_grad_()
        (x.prod(1).sum() + x.cumprod(1).sum() + x[:30].det()).backward()
        return x.grad

    with tt.watch(eager=True, record=tmp_path, nan=True):
        watched = gradient()
    assert torch.equal(watched, gradient())


def test_a_cut_off_log_is_named_and_not_cleared(recorded, tmp_path):
    copy = shutil.copytree(recorded("decoder"), tmp_path / "copy")
    log = copy / "rank-0" / "operations.jsonl"
    log.write_bytes(log.read_bytes()[: log.stat().st_size // 2])
    report = tt.diff(recorded("decoder"), copy)
    assert report.verdict == "inconclusive" and "operations.jsonl is" in str(report)
