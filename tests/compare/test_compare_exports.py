"""A PyTorch model against its ONNX file."""

import copy

import numpy as np
import onnx
import pytest
import torch
from compare.nets import Net, assert_cleared, assert_only, convolutions, optimized, tokens, traced
from compilers.onnxruntime.graphs import model_of
from compilers.onnxruntime.test_ort_faults import LIVE_BUGS, live_bug
from torch import nn

import tensortap as tt


@pytest.fixture(scope="module", params=["traced", "dynamo", "optimized", "nameless"])
def export(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "m.onnx"
    if request.param == "dynamo":
        torch.onnx.export(Net(), (tokens(),), path, dynamo=True, verbose=False)
        return path
    model = onnx.load(traced(Net(), path))
    if request.param == "nameless":
        numbers = {"": ""}
        for node in model.graph.node:
            node.name = ""
            for names in (node.input, node.output):
                names[:] = [numbers.setdefault(x, f"v{len(numbers)}") for x in names]
        for value in (*model.graph.initializer, *model.graph.input, *model.graph.output):
            value.name = numbers[value.name]
        return model
    return optimized(path) if request.param == "optimized" else path


def test_a_faithful_export_is_a_match_either_way_round(export):
    for report in (tt.compare(Net(), export, tokens()), tt.compare(export, Net(), tokens())):
        assert report.verdict == "match" and report.warnings == (), report
        assert report.coverage.checked == report.coverage.steps > 0


CHANGES = {
    "activation": (lambda x: setattr(x, "bend", nn.GELU()), ".bend", "computes gelu"),
    "epsilon": (lambda x: setattr(x.norm, "eps", 1e-3), ".norm", "0.001 in the reference"),
    "weight": (lambda x: x.up.weight.data[3, 4].add_(0.1), ".up", "up.weight differs"),
    "new weight": (lambda x: x.down.weight.data.normal_(), ".down", "down.weight differs"),
    "bias": (lambda x: x.down.bias.data[0].add_(0.1), ".down", "down.bias differs"),
    "scale": (lambda x: setattr(x, "change", "scale"), "", "lacks the reference's mul"),
    "order": (lambda x: setattr(x, "change", "order"), "", "in another order"),
}


@pytest.mark.parametrize("block", [0, 3])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_traced_to_its_module_alone(export, change, block):
    model, (edit, inner, words) = Net(), CHANGES[change]
    edit(model.blocks[block])
    report = tt.compare(model, export, tokens())
    assert_only(report, f"blocks.{block}{inner}", words)
    assert any(line.file.endswith("nets.py") for line in report.culprit.lines)


def test_every_place_is_reported_in_order(tmp_path):
    report = tt.compare(Net(), traced(Net("scale", blocks=(1, 3)), tmp_path / "m.onnx"), tokens())
    assert (report.culprit.module, report.culprit.ops) == ("blocks.1", ("Mul",))
    assert report.culprit.values == ("/blocks/blocks.1/Mul_output_0",)
    assert [x[:24] for x in str(report).splitlines() if "Also" in x] == ["Also differs in blocks.3"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("baked length", "3 is the square root of the size of axis 1 of x"),
        ("baked branch", "Tracing bakes in the branch"),
        ("baked shape", "baked in a shape"),
    ],
)
def test_what_tracing_baked_in_is_named_with_its_call(change, words, tmp_path):
    model = Net(change)
    report = tt.compare(model, traced(model, tmp_path / "m.onnx"), tt.Calls(tokens(4), tokens(9)))
    assert_only(report, "blocks.1", words)
    assert report.to_dict()["culprit"]["call"] == 1


FOLDED = {
    "weight": (lambda x: x[0].weight.data.mul_(1.2), "1.0"),
    "epsilon": (lambda x: setattr(x[1], "eps", 1e-2), "1.1"),
    "mean": (lambda x: x[1].running_mean.add_(0.1), "1.1"),
    "activation": (lambda x: x.__setitem__(2, nn.SiLU()), "1.2"),
}


@pytest.mark.parametrize("is_fused", [False, True])
def test_a_change_is_found_inside_a_folded_norm(is_fused, tmp_path):
    model, x = convolutions()
    path = traced(model, tmp_path / "m.onnx", x)
    path = optimized(path) if is_fused else path
    assert_cleared(tt.compare(model, path, x))
    for edit, module in FOLDED.values():
        edit((changed := copy.deepcopy(model))[1])
        assert_only(tt.compare(changed, path, x), module)


def test_two_onnx_models():
    feed = {"x": np.random.default_rng(0).standard_normal((4, 8), "f")}
    a, b = (model_of(f"s = Softmax<axis = {axis}>(x) y = Exp(s)", feed) for axis in (0, 1))
    assert tt.compare(a, a, feed).verdict == "match"
    assert tt.compare(a, b, feed).culprit.values == ("s",)


def test_a_right_file_on_a_wrong_runtime_is_the_runtimes_fault():
    model, feed, *_ = live_bug(next(iter(LIVE_BUGS)))
    report = tt.compare(model, model, feed)
    assert report.verdict == "fault" and report.workaround.verified
    assert "As written, the other model computes what the reference does" in str(report)
    assert_cleared(tt.compare(model, model, feed, options={"optimization_level": "disable"}))


def test_a_weight_is_found_among_those_that_an_exporter_stacked(tmp_path):
    torch.manual_seed(0)
    model = nn.LSTM(16, 8, batch_first=True, bidirectional=True).eval()
    assert_cleared(
        tt.compare(model, path := traced(model, tmp_path / "m.onnx", tokens()), tokens())
    )
    model.weight_hh_l0.data.mul_(1.5)
    assert "The weight weight_hh_l0 differs" in str(tt.compare(model, path, tokens()))
