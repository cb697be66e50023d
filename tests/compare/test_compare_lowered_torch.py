"""A PyTorch model against its copy of lower precision, in PyTorch or as a quantized file."""

import copy

import onnx
import pytest
import torch
from compare import language_models as lm
from compare.language_models import Fragile, error
from compare.nets import Net, convolutions, tokens, traced
from compare.test_compare_precision import lowered
from torch import nn

import tensortap as tt
from tensortap._compare.lowered.ranking import Mix, Place, Ranking, Repair


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def pasted(report, reference, model):
    exec(report.workaround.text, names := {"model": model, "reference": reference})
    return names


class Int8(nn.Module):
    """A linear layer whose weight is quantized for each row."""

    def __init__(self, linear):
        super().__init__()
        self.scale, self.bias = linear.weight.data.abs().amax(1) / 127, linear.bias
        self.register_buffer("levels", (linear.weight.data / self.scale[:, None]).round().char())

    def forward(self, x):
        return x @ self.levels.T.to(x.dtype) * self.scale + self.bias


def by_hand(model):
    for block in model:
        block[0] = Int8(block[0])


def by_torchao(model):
    torchao = pytest.importorskip("torchao.quantization")
    torchao.quantize_(model, torchao.Int8WeightOnlyConfig())


def with_outliers():
    """Huge weights on an input that is always 0 coarsen all the others, in 1.0 and in 4.0."""
    blocks = (nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32), nn.GELU()) for _ in range(6))
    model = nn.Sequential(*blocks).eval()
    for index, size in (1, 8.0), (4, 30.0):
        model[index - 1][1].weight.data[0] = 0
        model[index][0].weight.data[:, 0] = size
    return model, torch.randn(16, 32)


@pytest.mark.parametrize("quantize", [by_hand, by_torchao])
def test_quantized_modules_are_judged_ranked_and_repaired(quantize):
    model, x = with_outliers()
    quantize(other := copy.deepcopy(model))
    before, alone = other(x), copy.deepcopy(model)
    alone[4][0] = other[4][0]
    report = tt.compare(model, other, x)
    assert (report.verdict, report.cause) == ("benign", "quantization"), report
    assert [loss.node for loss in report.losses[:2]] == ["4.0", "1.0"]
    assert report.losses[0].effect == pytest.approx(error(model(x), alone(x)), rel=1e-3)

    report = tt.compare(model, other, x, max_error=0.03)
    assert (report.culprit.module, set(report.keep)) == ("4.0", {"4.0", "1.0"}), report
    assert report.workaround.verified and other(x).equal(before)
    pasted(report, model, repaired := copy.deepcopy(other))
    assert error(model(x), repaired(x)) <= 0.03

    model[3][2].approximate = "tanh"  # far less than the levels around it
    assert "in 3.2" in str(tt.compare(model, other, x)).replace("module ", "")
    model[2][0].weight.data *= 1.3
    assert tt.compare(model, other, x).culprit.module == "2.0"


@pytest.mark.parametrize(("dtype", "length"), [("bfloat16", 400), ("float16", 4)])
def test_the_line_that_cannot_stand_a_half_type(dtype, length):
    model, x = Fragile().eval(), torch.randn(400 // length, length, 16)
    half = copy.deepcopy(model).to(getattr(torch, dtype))
    report = tt.compare(model, half, x, max_error=0.06)
    right = {f"{lm.HERE.name}:{line}" for line in lm.marked(dtype)}
    assert report.losses[0].node in right and right & set(report.keep), report
    assert len(report.keep) <= 4 and report.workaround.verified
    x_half = x.to(getattr(torch, dtype))
    with pasted(report, model, half)["in_float32"]:
        repaired = half(x_half)
    assert error(model(x), repaired) <= 0.06 < error(model(x), half(x_half))


def cancelling():
    """The third layer takes the difference of two large and nearly equal numbers."""
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.Linear(8, 8)).eval()
    model[0].weight.data[1], model[0].bias.data[1] = model[0].weight[0], model[0].bias[0]
    model[2].weight.data[:, 0], model[2].weight.data[:, 1] = 100.3, -100.1
    return model, torch.randn(32, 8)


def test_a_module_of_a_half_copy_is_kept_by_a_swap():
    model, x = cancelling()
    half = copy.deepcopy(model).bfloat16()
    report = tt.compare(model, half, x, max_error=0.02)
    assert report.keep == ("2",) and half[2].weight.dtype == torch.bfloat16, report
    assert "in_float32" not in pasted(report, model, half)
    assert error(model(x), half(x.bfloat16())) <= 0.02


def test_autocast_is_ranked_over_several_calls():
    model, x = cancelling()

    def cast(input):
        with torch.autocast("cpu", torch.bfloat16):
            return model(input)

    report = tt.compare(model, cast, tt.Calls(x, x[:5] * 2), max_error=0.02)
    assert (report.losses[0].node, report.keep) == ("2", ("2",)), report
    with pasted(report, model, model)["in_float32"]:
        repaired = cast(x)
    assert error(model(x), repaired) <= 0.02


def test_a_half_copy_of_another_model_is_not_ranked():
    report = tt.compare(Net(), Net("scale").bfloat16(), tokens())
    assert (report.culprit.module, report.losses) == ("blocks.1", ())


@pytest.mark.parametrize("style", ["dynamic", "QDQ", "QOperator"])
@pytest.mark.parametrize(
    ("make", "module"), [(lambda: (Net().eval(), tokens()), "blocks.1.down"), (convolutions, "1.0")]
)
def test_a_quantized_file_is_held_to_its_pytorch_model(make, module, style, tmp_path):
    """It is calibrated on smaller inputs, so that it clips these."""
    model, x = make()
    export = onnx.load(traced(model, tmp_path / "m.onnx", x))
    path = lowered(export, style, tmp_path, [{"x": 0.7 * x.numpy()}])
    report = tt.compare(model, path, x)
    assert (report.verdict, report.cause) == ("benign", "quantization"), report
    assert 0.1 * report.error < report.losses[0].effect < 2 * report.error
    model.get_submodule(module).weight.data *= 1.5
    report = tt.compare(model, path, x)
    assert report.verdict == "diverged" and report.culprit.module == module, report


class Overlapping(Mix):
    """`a` and `b` lose the same digits, so keeping either gains nothing until both are kept."""

    places = tuple(Place(name, None) for name in "abcde")
    errors = (1.0,)

    def error_with(self, lowered, call):
        names = {place.name for place in lowered}
        shared = 0.3 * bool(names & {"a", "b", "e"})
        return shared + 0.25 * ("c" in names) + 0.2 * ("d" in names)

    def repairs(self, kept):
        yield Repair(kept, self.error_with(set(self.places) - set(kept), 0), "")


def test_each_next_place_is_chosen_given_those_that_are_kept():
    """The head of the ranking would keep a, b, e and c."""
    (ranking := Ranking(Overlapping(), 0.31, 60)).repair()
    assert ranking.completed(tt.Report("diverged")).keep == ("c", "d")
