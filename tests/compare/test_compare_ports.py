"""A PyTorch model against another."""

import copy

import pytest
import torch
from compare.gpt2_port import Port
from compare.nets import Net, assert_cleared, assert_only, convolutions, tokens
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel

import tensortap as tt

IDS = torch.arange(10).reshape(2, 5) * 3


@pytest.fixture(scope="module")
def gpt2():
    torch.manual_seed(0)
    sizes = {"vocab_size": 40, "n_positions": 8, "n_embd": 16, "n_layer": 3, "n_head": 2}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).eval()
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) * 0.3
    return model


def test_a_port_with_other_names_projections_and_layout_is_cleared(gpt2):
    assert_cleared(report := tt.compare(gpt2, Port(gpt2), IDS))
    assert "only the reference returns" in report.warnings[0]
    assert_cleared(tt.compare(Port(gpt2), gpt2, IDS))


MISTAKES = {
    "activation": (lambda x: setattr(x, "bend", nn.GELU()), "mlp.act"),
    "epsilon": (lambda x: setattr(x.second, "epsilon", 1e-2), "ln_2"),
    "key": (lambda x: x.attend.k.weight.data.mul_(1.1), "attn.c_attn"),
    "untransposed": (
        lambda x: x.attend.mix.weight.data.copy_(x.attend.mix.weight.T.clone()),
        "attn.c_proj",
    ),
    "random": (lambda x: x.down.weight.data.normal_(), "mlp.c_proj"),
    "heads": (lambda x: setattr(x.attend, "heads", 4), "attn"),
}


@pytest.mark.parametrize("layer", [0, 2])
@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_in_a_port_has_the_references_module_and_both_lines(gpt2, mistake, layer):
    port, (edit, module) = Port(gpt2), MISTAKES[mistake]
    edit(port.stack[layer])
    report = tt.compare(gpt2, port, IDS)
    assert_only(report, f"transformer.h.{layer}.{module}")
    assert report.culprit.lines[0].file.endswith("gpt2_port.py")
    assert "transformers" in report.culprit.lines[-1].file


def test_writes_in_place_are_followed_through_views():
    def functional(x):
        return torch.cat([x[:, :2].sin() * 2, x[:, 2:].sin()], 1).cumsum(1).exp()

    def in_place(x, factor=2):
        y = x.sin()
        y[:, :2] *= factor
        return y.cumsum(1).exp_()

    x = torch.linspace(-1, 1, 20).reshape(4, 5)
    assert_cleared(tt.compare(functional, in_place, x))
    report = tt.compare(functional, lambda x: in_place(x, 3), x)
    assert report.verdict == "diverged" and "y[:, :2] *= factor" in str(report)


def test_a_difference_in_the_first_operation_on_an_input():
    report = tt.compare(lambda x: x.relu() + 1, lambda x: x.abs() + 1, torch.tensor([-1.0, 2.0]))
    assert report.verdict == "diverged", report


def test_another_return_value_is_a_divergence():
    def both(x):
        return (y := x.sin()), y.cos()

    report = tt.compare(both, lambda x: both(x)[::-1], tokens())
    assert report.verdict == "diverged" and "another value" in str(report)


def test_state_carries_over_and_is_put_back():
    class Total(nn.Module):
        def __init__(self, decay):
            super().__init__()
            self.decay, self.total = decay, nn.Buffer(torch.zeros(1, 9, 16))

        def forward(self, x):
            return self.total.mul_(self.decay).add_(x).tanh()

    reference, calls = Total(1.0), tt.Calls(tokens(), tokens(), tokens())
    assert tt.compare(reference, Total(1.0), calls).calls == 3
    assert tt.compare(reference, Total(0.5), calls).culprit.call == 1
    assert not reference.total.any()


def test_pytorchs_own_transformer_layer_is_taken_apart():
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    (other := copy.deepcopy(layer)).linear2.weight.data.mul_(1.1)
    assert_only(tt.compare(layer, other, tokens()), "linear2")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_another_dtype_is_rounding_and_hides_no_change(dtype):
    def cast(model):
        return lambda x: model.to(dtype)(x.to(dtype))

    assert_cleared(tt.compare(Net(), cast(Net()), tokens()))
    assert_only(tt.compare(Net("scale"), cast(Net()), tokens()), "blocks.1")


def test_channels_last():
    model, x = convolutions()
    other = copy.deepcopy(model).to(memory_format=torch.channels_last)
    other[1][0].weight.data.mul_(1.1)
    assert_only(tt.compare(model, other, x), "1.0")


def test_a_model_of_pytorchs_layers_alone_gets_their_lines():
    model = nn.Sequential(nn.Linear(8, 8), nn.GELU())
    text = str(tt.compare(model, model[0], torch.randn(2, 8)))
    assert text.splitlines()[0].endswith(", in module 1")
    assert "F.gelu(" in text and "F.linear(" in text


def test_the_other_model_runs_on_its_back_end():
    assert_cleared(tt.compare(Net(), Net(), tokens(), backend="fx"))
    assert_only(tt.compare(Net("scale"), Net(), tokens(), backend="fx"), "blocks.1")


def test_max_error_bounds_a_harmless_difference():
    assert tt.compare(Net(), Net().bfloat16(), tokens(), max_error=0.1).verdict == "benign"
    assert tt.compare(Net(), Net().bfloat16(), tokens(), max_error=1e-5).verdict == "diverged"


def test_a_relax_module():
    from tvm.relax.frontend.torch import from_exported_program

    module = from_exported_program(torch.export.export(Net(), (tokens(),)))
    assert_cleared(tt.compare(module, Net(), tokens()))
    report = tt.compare(module, Net("scale"), tokens())
    assert report.verdict == "diverged" and "h * 1.3" in str(report)


def test_a_faithful_half_copy_with_an_outlier_channel_is_benign():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32), nn.LayerNorm(32))
    model[2].weight.data[3] *= 700
    assert_cleared(tt.compare(model, copy.deepcopy(model).half(), torch.randn(400, 32)))


@pytest.mark.parametrize("is_given", [False, True])
def test_positions_that_a_half_type_cannot_count_are_a_finding(is_given):
    def waves(dtype):
        def model(x, positions):
            positions = positions if is_given else torch.arange(len(x))
            return x + (positions.to(dtype).float() * 0.3).sin()

        return model

    inputs = torch.linspace(0, 1, 1000), torch.arange(1000)
    assert_cleared(tt.compare(waves(torch.float32), waves(torch.float16), inputs))
    report = tt.compare(waves(torch.float32), waves(torch.bfloat16), inputs)
    assert report.verdict == "diverged" and "257 becomes 256" in str(report), str(report)


def test_a_channel_too_small_for_float16_is_rounding():
    gains = torch.tensor([1e-7, *[1.0] * 15])
    report = tt.compare(lambda x: x * gains, lambda x: (x * gains).half(), tokens(200))
    assert report.verdict == "benign" and "unstable" not in str(report), str(report)


def test_an_overflow_of_float16_is_a_finding():
    def norm(x):
        return x / (x * x).sum(-1, keepdim=True).sqrt()

    report = tt.compare(norm, lambda x: norm(x.half()), tokens() * 300)
    assert report.verdict == "diverged" and "mul overflows float16" in str(report), str(report)


@pytest.mark.parametrize(("mean", "verdict"), [(10, "benign"), (1000, "diverged")])
def test_a_formula_that_cancels_is_a_finding_once_it_loses_most_digits(mean, verdict):
    def variance(x):
        return (x * x).mean(-1) - x.mean(-1) ** 2

    report = tt.compare(lambda x: x.var(-1, correction=0), variance, tokens() + mean)
    assert report.verdict == verdict and ("loses digits" in str(report)) == (mean > 10), str(report)


def test_a_weight_that_is_scaled_on_purpose_is_not_said_to_differ():
    weight = torch.randn(16, 16, generator=torch.Generator().manual_seed(0))
    folded = weight / 4
    report = tt.compare(lambda x: (x @ weight / 4).tanh(), lambda x: (x @ folded).sin(), tokens())
    assert report.verdict == "diverged" and "weight" not in "".join(str(report).splitlines()[-4:])
