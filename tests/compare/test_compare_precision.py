"""An ONNX model against its quantized or half-precision copy."""

import numpy as np
import onnx
import pytest
import torch
from compare.nets import traced
from compilers.onnxruntime.graphs import model_of, normal, run_plainly
from compilers.onnxruntime.random_graphs import quantized, random_model
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType
from onnxruntime.transformers.float16 import convert_float_to_float16
from onnxruntime.transformers.onnx_model import OnnxModel

import tensortap as tt

FEEDS = [{"x": np.random.default_rng(seed).standard_normal((8, 32), "f")} for seed in (1, 2)]
CALLS = tt.Calls(*FEEDS)
STYLES = ["dynamic", "QDQ", "QOperator", "weights"]


def chain(bend="Tanh", gain=1.0, outlier=60):
    """An outlying weight makes h2 cost nearly all of the accuracy."""
    random = np.random.default_rng(0)
    weights = {f"w{i}": random.standard_normal((32, 32), "f") / 6 for i in range(4)}
    weights["w1"][:, 0], weights["w2"][0] = 0, outlier
    weights["w0"] *= gain
    body = f"""h0 = MatMul(x, w0) t = {bend}(h0)
        h1 = MatMul(t, w1) h2 = MatMul(h1, w2) y = MatMul(h2, w3)"""
    model = model_of(body, FEEDS[0], **weights)
    for node in model.graph.node:
        node.name = f"{node.output[0]}_node"
    return model


class Reader(quantization.CalibrationDataReader):
    def __init__(self, feeds):
        self.feeds = iter(feeds)

    def get_next(self):
        return next(self.feeds, None)


def lowered(model, style, folder, feeds=FEEDS, **keywords):
    path, unsigned = folder / "lowered.onnx", {"weight_type": QuantType.QUInt8}
    onnx.save(model, source := folder / "source.onnx")
    if style == "half":
        half = OnnxModel(convert_float_to_float16(onnx.load(source), **keywords))
        half.topological_sort()
        onnx.save(half.model, path)
    elif style == "weights":
        from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

        (quantizer := MatMulNBitsQuantizer(onnx.load(source), block_size=32, **keywords)).process()
        quantizer.model.save_model_to_file(str(path))
    elif style == "dynamic":
        quantization.quantize_dynamic(source, path, **unsigned, **keywords)
    else:
        unsigned |= {"activation_type": QuantType.QUInt8, "quant_format": QuantFormat[style]}
        quantization.quantize_static(source, path, Reader(feeds), **unsigned, **keywords)
    return path


def error_of(path, model):
    pairs = ((run_plainly(onnx.load(path), x)[0], run_plainly(model, x)[0]) for x in FEEDS)
    return max(np.linalg.norm(got - want) / np.linalg.norm(want) for got, want in pairs)


@pytest.mark.parametrize("style", STYLES)
def test_the_costly_node_is_ranked_first_with_its_real_effect(style, tmp_path):
    report = tt.compare(chain(), path := lowered(chain(), style, tmp_path), CALLS)
    assert (report.verdict, report.cause, report.calls) == ("benign", "quantization", 2), report
    assert report.error == pytest.approx(error_of(path, chain()), rel=1e-3)
    first, *others = report.to_dict()["losses"]
    alone = lowered(chain(), style, tmp_path, nodes_to_exclude=[x["node"] for x in others])
    assert first["node"] == "h2_node"
    assert first["effect"] == pytest.approx(error_of(alone, chain()), rel=0.05)


@pytest.mark.parametrize("style", STYLES)
def test_the_repair_holds_as_a_file_and_in_the_quantizer(style, tmp_path):
    bound = 0.2 if style == "weights" else 0.05
    report = tt.compare(chain(), lowered(chain(), style, tmp_path), CALLS, max_error=bound)
    assert (report.verdict, report.to_dict()["keep"]) == ("diverged", ["h2_node"]), report
    report.save_repaired(tmp_path / "mixed.onnx")
    assert report.workaround.verified and error_of(tmp_path / "mixed.onnx", chain()) <= bound
    assert len(tt.compare(chain(), tmp_path / "mixed.onnx", CALLS).losses) >= 3
    again = lowered(chain(), style, tmp_path, **eval(f"dict({report.workaround.text})"))
    assert error_of(again, chain()) <= bound


@pytest.mark.parametrize("style", [*STYLES, "half"])
@pytest.mark.parametrize(("change", "value"), [({"bend": "Sin"}, "t"), ({"gain": 2.0}, "h0")])
def test_a_copy_of_another_model_is_not_blamed_on_precision(style, change, value, tmp_path):
    report = tt.compare(
        chain(outlier=1), lowered(chain(outlier=1, **change), style, tmp_path), CALLS
    )
    assert report.verdict == "diverged" and f"From the same inputs, {value} differs" in str(report)


def test_a_repair_is_the_next_step_and_the_headline_has_no_name_of_the_quantizers(tmp_path):
    report = tt.compare(chain(), lowered(chain(), "dynamic", tmp_path), CALLS, max_error=0.05)
    headline, *_, last = str(report).splitlines()
    assert headline == "DIVERGED  h2" and last.startswith("Next: Use the workaround"), report


def test_a_copy_within_the_bound_is_saved_as_it_is(tmp_path):
    report = tt.compare(chain(), path := lowered(chain(), "dynamic", tmp_path), CALLS, max_error=9)
    assert (report.verdict, report.keep, report.workaround) == ("benign", (), None)
    report.save_repaired(tmp_path / "mixed.onnx")
    assert error_of(tmp_path / "mixed.onnx", chain()) == pytest.approx(error_of(path, chain()))
    with pytest.raises(tt.Error, match="one of the inputs"):
        report.save_repaired(path)


def test_without_time_nothing_is_ranked_or_called_verified(tmp_path):
    path = lowered(chain(), "dynamic", tmp_path)
    report = tt.compare(chain(), path, CALLS, max_error=0.05, budget=0)
    assert (report.verdict, report.losses, report.workaround) == ("diverged", (), None)
    assert "ran out, with 0 of 4 nodes ranked" in report.warnings[0]
    with pytest.raises(tt.Error, match="none was found"):
        report.save_repaired(tmp_path / "mixed.onnx")


def test_a_bound_that_cannot_be_met_says_how_near_it_came(tmp_path):
    """With all nodes in float, the runtime's fusions still round differently."""
    body = "h = MatMul(x, w) a = Sigmoid(h) b = Mul(h, a) c = Div(b, k) y = MatMul(c, w)"
    model = model_of(body, FEEDS[0], w=FEEDS[1]["x"].T @ FEEDS[0]["x"], k=3.3)
    report = tt.compare(model, lowered(model, "dynamic", tmp_path), CALLS, max_error=1e-12)
    assert report.verdict == "diverged" and not report.workaround.verified
    assert "is lowest" in str(report)
    with pytest.raises(tt.Error, match="none was found"):
        report.save_repaired(tmp_path / "mixed.onnx")


@pytest.mark.parametrize("keep_io_types", [True, False])
def test_half_precision_is_rounding_and_gets_a_block_list(keep_io_types, tmp_path):
    path = lowered(chain(), "half", tmp_path, keep_io_types=keep_io_types)
    report = tt.compare(chain(), path, CALLS)
    assert (report.verdict, report.cause, len(report.losses)) == ("benign", "rounding", 5), report
    report = tt.compare(chain(), path, CALLS, max_error=report.error / 2)
    assert report.workaround.verified and report.workaround.text.startswith("node_block_list=[")


def test_an_overflow_that_the_runtime_hides_is_named_in_any_call(tmp_path):
    model = model_of("a = Mul(x, k) b = Mul(a, a) y = Sqrt(b)", FEEDS[0], k=3.3)
    path, large = lowered(model, "half", tmp_path, keep_io_types=True), {"x": 100 * FEEDS[0]["x"]}
    assert "Mul overflows float16" in str(tt.compare(model, path, large))
    report = tt.compare(model, path, tt.Calls(*FEEDS, large))
    [warning] = [x for x in report.warnings if "overflow in true float16" in x]
    assert " b (" in warning and " a (" not in warning


def test_a_rewritten_gemm_is_excluded_by_the_quantizers_name_too(tmp_path):
    torch.manual_seed(0)
    layers = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.Linear(32, 32))
    model = onnx.load(traced(layers, tmp_path / "m.onnx", torch.from_numpy(FEEDS[0]["x"])))
    report = tt.compare(model, lowered(model, "dynamic", tmp_path), CALLS, max_error=1e-4)
    assert sorted(report.keep) == ["/0/Gemm", "/1/Gemm"]
    again = lowered(model, "dynamic", tmp_path, **eval(f"dict({report.workaround.text})"))
    assert error_of(again, model) < 1e-4


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("style", ["unsigned", "operators", "dynamic"])
def test_a_healthy_copy_of_a_random_graph_is_not_called_another_model(seed, style, tmp_path):
    model, feed = random_model(seed)
    options = {"optimization_level": "disable"}
    report = tt.compare(model, quantized(model, feed, style, tmp_path), feed, options=options)
    assert report.verdict in ("match", "benign"), report


@pytest.mark.parametrize("style", ["QDQ", "QOperator"])
def test_a_range_may_stand_for_a_clip_and_be_too_narrow_as_well(style, tmp_path):
    body, weight = "h = MatMul(x, w) c = Clip(h, low, high) y = MatMul(c, w)", normal(32, 32) / 6
    model = model_of(body, FEEDS[0], w=weight, low=-0.5, high=6.0)
    path = lowered(model, style, tmp_path)
    assert "Clip" not in [node.op_type for node in onnx.load(path).graph.node]
    report = tt.compare(model, path, {"x": 2 * FEEDS[0]["x"]})
    assert (report.verdict, report.cause) == ("benign", "quantization"), report


@pytest.mark.parametrize("gain", [0.8, 1.25])
def test_a_wrong_scale_does_not_hide_among_few_levels(gain, tmp_path):
    other = lowered(chain(gain=gain, outlier=1), "weights", tmp_path)
    report = tt.compare(chain(outlier=1), other, CALLS)
    assert report.verdict == "diverged" and "From the same inputs, h0 differs" in str(report)


class Bent(torch.nn.Module):
    """Each change is about as small as what the levels make."""

    def __init__(self, change=None):
        super().__init__()
        torch.manual_seed(0)
        self.change, self.layers = (
            change,
            torch.nn.ModuleList(torch.nn.Linear(32, 32) for _ in "abc"),
        )
        with torch.no_grad():
            self.layers[1].bias *= change != "no bias"
            self.layers[1].bias[3] += 0.06 * (change == "one bias")
            self.layers[1].weight[3, 4] += 0.1 * (change == "one weight")

    def forward(self, x):
        h = self.layers[1](self.layers[0](x).tanh())
        h = h * 1.05 if self.change == "a factor" else h + 0.01 if self.change == "a term" else h
        h = h * (1.702 * h).sigmoid() if self.change == "a bend" else torch.nn.functional.gelu(h)
        return self.layers[2](h)


@pytest.mark.parametrize("style", STYLES)
def test_a_small_change_does_not_hide_among_the_levels(style, tmp_path):
    x = torch.from_numpy(FEEDS[0]["x"])[None]
    exported = traced(Bent().eval(), tmp_path / "float.onnx", x)
    feeds = [{onnx.load(exported).graph.input[0].name: x.numpy()}]
    changes = [None, "no bias", "one bias", "a factor", "a term", "a bend"]
    for change in changes + ["one weight"] * (style != "weights"):
        copy = onnx.load(traced(Bent(change).eval(), tmp_path / "changed.onnx", x))
        path = lowered(copy, style, tmp_path, feeds)
        for reference in (exported, Bent().eval()):
            report = tt.compare(reference, path, x.numpy(), budget=0)
            assert report.verdict == ("diverged" if change else "benign"), f"{change}: {report}"


@pytest.mark.parametrize(("grid", "said"), [("twice, z", "scale 0.1"), ("s, off", "zero point 9")])
def test_levels_that_are_read_on_another_grid_are_named(grid, said):
    grids = {"s": 0.05, "twice": 0.1, "z": np.int8(0), "off": np.int8(9)}
    body = f"q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, {grid}) y = Tanh(d)"
    models = model_of("y = Tanh(x)", FEEDS[0]), model_of(body, FEEDS[0], **grids)
    report = tt.compare(*models, FEEDS[0])
    assert report.verdict == "diverged" and f"q is read with the {said}, but" in str(report)
