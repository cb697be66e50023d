"""Models that do not go together, and the command."""

from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from cli.command import save_onnx, tensortap
from compare.nets import Net, tokens, traced
from compilers.onnxruntime.graphs import model_of
from torch import nn

import tensortap as tt

DIFFERENCE = "m (float[3] b, float[3] a) => (float[3] y) { y = Sub(a, b) }"
A, B = torch.rand(2, 3, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_inputs_go_by_name_and_else_in_order():
    model = save_onnx("m.onnx", DIFFERENCE)
    assert tt.compare(lambda a, b: a - b, model, (A, B)).verdict == "match"
    assert tt.compare(lambda p, q: q - p, model, (A, B)).verdict == "match"
    assert tt.compare(lambda **x: x["a"] - x["b"], model, {"a": A, "b": B}).verdict == "match"
    assert tt.compare(model, lambda p, q: q - p, {"a": A, "b": B}).verdict == "match"
    assert tt.compare(lambda pair, on: pair[1] - pair[0], model, ((A, B), True)).verdict == "match"


def test_an_input_that_one_model_does_not_take_is_told():
    report = tt.compare(lambda a, b, c: a - b, save_onnx("m.onnx", DIFFERENCE), (A, B, A))
    assert report.warnings == ("m.onnx does not take the input c.",)


@pytest.mark.parametrize("inputs", [(A,), (A, B[:2])])
def test_inputs_that_do_not_fit_list_both_sides(inputs):
    with pytest.raises(tt.Error, match=r"(?s)reference takes: p, q.*other model takes: b, a"):
        tt.compare(lambda p, q=0: p, save_onnx("m.onnx", DIFFERENCE), inputs)


def test_outputs_that_do_not_fit_list_both_sides():
    with pytest.raises(tt.Error, match=r"(?s)returns: output float32\[1, 9, 16\].*\[1, 9, 4\]"):
        tt.compare(Net(), nn.Linear(16, 4), tokens())
    with pytest.raises(tt.Error, match="cannot be matched"):
        tt.compare(lambda x: (x[0], x[1]), lambda x: x, A)


def test_unrelated_models_are_called_so():
    report = tt.compare(Net(), nn.Sequential(nn.Linear(16, 16), nn.Tanh()), tokens())
    assert report.verdict == "diverged" and report.culprit is None and "unrelated" in str(report)
    assert "unrelated" in str(tt.compare(Net(), Net(seed=1), tokens()))


def test_random_numbers_are_not_called_a_difference():
    report = tt.compare(nn.Dropout(), nn.Dropout().eval(), tokens())
    assert report.verdict == "inconclusive" and "eval mode" in str(report)


def test_the_same_random_numbers_are_a_match_that_leaves_the_generator_alone():
    state = torch.get_rng_state()
    report = tt.compare(nn.Dropout(), nn.Dropout(), tokens())
    assert report.verdict == "match" and "Only the results" in report.warnings[0]
    assert torch.get_rng_state().equal(state)


def test_an_operator_that_nothing_can_run_is_an_error_and_not_a_difference():
    model = onnx.load(save_onnx("m.onnx", "m (float[3] a) => (float[3] y) { y = mine.Bend(a) }"))
    model.opset_import.add(domain="mine", version=1)
    with pytest.raises(tt.Error, match=r"does not run.*Bend"):
        tt.compare(torch.sin, model, A)


def test_a_number_among_the_results_is_compared():
    assert tt.compare(lambda x: (x, 1), lambda x: (x, 2), A).verdict == "diverged"


@pytest.mark.parametrize(
    "keywords", [{"max_error": 0}, {"max_error": "1"}, {"budget": -1}, {"options": {"a": 1}}]
)
def test_bad_arguments(keywords):
    with pytest.raises(tt.Error, match=next(iter(keywords))):
        tt.compare(torch.sin, torch.sin, A, **keywords)


@pytest.fixture
def builder():
    source = "from compare.nets import *\ndef build():\n    return Net('scale'), (tokens(),)\n"
    Path("net.py").write_text(source)
    traced(Net(), "m.onnx")
    return "net.py:build"


def test_a_builder_on_either_side_brings_the_inputs(builder):
    assert tensortap("compare", builder, builder).status == 0
    for words in [(builder, "m.onnx"), ("m.onnx", builder)]:
        outcome = tensortap("compare", *words, "--json")
        assert (outcome.status, outcome.json["culprit"]["module"]) == (1, "blocks.1")


def test_no_output_replaces_an_input(builder):
    np.save("x.npy", tokens().numpy())
    before = Path("m.onnx").read_bytes()
    for path in ("m.onnx", "net.py", "x.npy"):
        for flags in (["--html", path], ["--max-error", "1", "--repaired", path]):
            words = [builder, "m.onnx", "--inputs", "x.npy", *flags]
            tensortap("compare", *words).refused(path, "one of the inputs")
    tensortap("check", "m.onnx", "--html", "m.onnx").refused("one of the inputs")
    with pytest.raises(tt.Error, match="one of the inputs"):
        tt.compare(Net(), "m.onnx", tokens()).save_html("./m.onnx")
    assert Path("m.onnx").read_bytes() == before


def test_repairing_needs_a_bound(builder):
    tensortap("compare", builder, "m.onnx", "--repaired", "r.onnx").refused("--max-error")
    with pytest.raises(tt.Error, match="max_error"):
        tt.compare(Net(), "m.onnx", tokens()).save_repaired("r.onnx")


@pytest.mark.parametrize(
    ("reference", "other", "words"),
    [
        (
            lambda x: x.argmax(1),
            lambda x: x.argmin(1),
            "computes argmax, and the other model argmin",
        ),
        (lambda x: torch.ones(3), lambda x: torch.zeros(3), "no tensor operations lead to it"),
        (torch.sin, lambda x: torch.from_numpy(np.cos(x.numpy())), "no tensor operations lead"),
        (lambda x: x.abs().log().exp(), lambda x: x.log().exp(), "lacks the reference's abs."),
        (torch.round, lambda x: x.round().long(), "The result output differs in dtype"),
    ],
)
def test_the_reason_is_true_of_unusual_results(reference, other, words):
    report = tt.compare(reference, other, tokens())
    assert report.verdict == "diverged" and words in str(report), report


def test_a_model_that_pytorch_quantized_is_not_called_unrelated():
    report = tt.compare(Net(), torch.ao.quantization.quantize_dynamic(Net()), tokens())
    assert report.verdict == "inconclusive" and "is quantized" in str(report)


def test_a_torchscript_module():
    scripted = torch.jit.trace(Net(), tokens())
    assert tt.compare(Net("scale"), scripted, tokens()).culprit.module == "blocks.1"


def test_a_cache_is_paired_by_its_layers_and_names_and_not_by_its_numbers():
    def cached(x):
        return {"logits": x.sin(), "key_cache": [x + 1, x + 2], "value_cache": [x + 3, x + 4]}

    def exported(*shifts):
        body = " ".join(f"r{i} = Add(x, k{i})" for i in range(4))
        constants = {f"k{i}": float(shift) for i, shift in enumerate(shifts)}
        names = [f"present.{layer}.{kind}" for layer in "01" for kind in ("key", "value")]
        model = model_of(
            f"{body} logits = Sin(x)", {"x": A.numpy()}, 18, ["logits", *names], **constants
        )
        for node, name in zip(model.graph.node, names, strict=False):
            node.output[0] = name
        return model

    assert tt.compare(cached, exported(1, 3, 2, 4), A).verdict == "match"
    assert tt.compare(cached, exported(3, 1, 4, 2), A).verdict == "diverged"


def test_only_whole_named_results_may_be_left_out():
    def named(x):
        return {"logits": x.sin(), "states": [x + 1, x + 2]}

    report = tt.compare(named, torch.sin, A)
    assert report.verdict == "match" and "output['states'][0]" in report.warnings[0]
    half = tt.compare(named, lambda x: {"logits": x.sin(), "states": [x + 1]}, A)
    assert (
        half.verdict == tt.compare(lambda x: (x.sin(), x), torch.sin, A).verdict == "inconclusive"
    )


def test_our_own_bug_is_not_a_remark_on_the_model(monkeypatch):
    monkeypatch.setattr("tensortap._compare.pairs.conformed", None)
    with pytest.raises(TypeError):
        tt.compare(Net(), Net("scale"), tokens())
