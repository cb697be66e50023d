"""OpenVINO's own files, as a model to check and as the other side of a comparison."""

import numpy as np
import openvino
import pytest
import torch
from cli.command import tensortap
from compilers.conformance.plant_openvino import crashing_sine, wrong_sine
from compilers.onnxruntime.graphs import model_of, normal
from openvino import opset13
from torch import nn

import tensortap as tt
from tensortap._compilers.openvino.ir.graph import IrGraph

CLEARED = ("match", "benign")


class Net(nn.Module):
    def __init__(self, approximate="none"):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.depthwise = nn.Conv2d(3, 8, 3, 2, 1), nn.Conv2d(8, 8, 3, groups=4)
        self.norm, self.act = nn.LayerNorm(8), nn.GELU(approximate)
        self.head = nn.Linear(8, 5)

    def forward(self, x):
        h = nn.functional.avg_pool2d(self.depthwise(self.stem(x).relu()), 2)
        h = self.act(self.norm(h.flatten(2).transpose(1, 2)))
        h = nn.functional.scaled_dot_product_attention(h, h, h, is_causal=True)
        return self.head(h.mean(1)).softmax(-1)


X = torch.from_numpy(normal(2, 3, 16, 16))


def saved(model, path, **keywords):
    openvino.save_model(model, path, **keywords)
    return path


def converted(module, folder, **keywords):
    model = openvino.convert_model(module.eval(), example_input=X)
    return saved(model, folder / "model.xml", **keywords)


@pytest.fixture(scope="module")
def net(tmp_path_factory):
    return converted(Net(), tmp_path_factory.mktemp("ir"), compress_to_fp16=False)


@pytest.fixture
def sines(tmp_path):
    text = "a = MatMul(x, w) b = Tanh(a) c = Sin(b) d = MatMul(c, w) y = Add(d, b)"
    model = model_of(text, {"x": normal(4, 16)}, w=normal(16, 16) / 4)
    return saved(openvino.Core().read_model(model.SerializeToString()), tmp_path / "sines.xml")


def test_the_reference_has_all_the_bits_of_float64(net):
    graph = IrGraph(net)
    (found,) = graph.compute(graph.output_names, {"x": X.numpy()}, precise=True).values()
    np.testing.assert_allclose(found, Net().double()(X.double()).detach(), rtol=1e-7)


def test_a_file_is_checked_step_by_step(net):
    report = tt.check(net, X)
    assert report.verdict in CLEARED and report.coverage.checked == report.coverage.steps > 4
    assert tensortap("check", net, "--input-shapes", "x:[2,3,16,16]").status == 0


def test_a_wrong_kernel_is_named_and_cut_out(sines, tmp_path):
    with wrong_sine():
        report = tt.check(sines, normal(4, 16))
    assert (report.verdict, report.culprit.ops) == ("fault", ("Sin",)), report
    with pytest.raises(tt.Error, match="does not reproduce"):  # the fresh process has no plant
        report.save_repro(tmp_path / "repro.py")


def test_a_crash_is_named(sines):
    with crashing_sine(), pytest.raises(tt.CompileError) as caught:
        tt.check(sines, normal(4, 16))
    assert caught.value.report.culprit.ops == ("Sin",)


def test_a_file_is_compared_with_its_model(net, tmp_path):
    assert tt.compare(Net().eval(), net, X).verdict in CLEARED
    assert tt.compare(Net().eval(), converted(Net(), tmp_path), X).verdict == "benign"
    report = tt.compare(Net("tanh").eval(), net, X)
    assert (report.verdict, report.culprit.ops) == ("diverged", ("Gelu",)), report


def test_weights_of_four_bits_are_read():
    levels = opset13.constant(np.arange(256).reshape(16, 16) % 13, openvino.Type.u4)
    x = opset13.parameter([4, 16], np.float32, "x")
    y = opset13.add(x, opset13.reduce_sum(opset13.convert(levels, "f32"), np.array([0])))
    model = openvino.Model([y], [x])
    assert tt.check(model, normal(4, 16)).verdict == "match"
    assert not levels.output(0).get_names()  # only a copy gets our names


def test_state_is_said_to_be_left_out(tmp_path):
    x = opset13.parameter([2], np.float32, "x")
    total = opset13.add(opset13.read_value(np.ones(2, np.float32), "total"), x)
    model = openvino.Model([opset13.result(total)], [opset13.assign(total, "total")], [x])
    report = tt.check(saved(model, tmp_path / "model.xml"), normal(2))
    assert report.verdict == "match" and "the state total" in report.warnings[0], report


def test_a_file_without_its_weights_is_refused(sines):
    sines.with_suffix(".bin").unlink()
    with pytest.raises(tt.Error, match=r"It needs sines\.bin beside it"):
        tt.check(sines, normal(4, 16))
