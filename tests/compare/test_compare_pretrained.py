"""Pretrained models against files that others exported, and against a port."""

import contextlib

import pytest
import torch
import transformers
from benchmarks import models
from compare.gpt2_port import Port
from compare.nets import assert_cleared, assert_only, optimized, traced
from huggingface_hub import hf_hub_download
from onnxruntime.transformers.optimizer import optimize_model
from torch import nn

import tensortap as tt

pytestmark = pytest.mark.slow
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


@contextlib.contextmanager
def changed(model, path, key, value):
    """`value` is a factor for a weight."""
    module = model.get_submodule(path)
    before = getattr(module, key)
    setattr(module, key, nn.Parameter(before * value) if key == "weight" else value)
    yield
    setattr(module, key, before)


def assert_traces(model, other, inputs, changes):
    assert_cleared(tt.compare(model, other, inputs))
    for path, key, value in changes:
        with changed(model, path, key, value):
            module = f"{path}.{key}" if isinstance(value, nn.Module) else path
            assert_only(tt.compare(model, other, inputs), module)


@pytest.mark.parametrize("is_fused", [False, True])
def test_minilm_against_its_published_file(is_fused):
    texts = ["The ferry leaves the harbour at seven.", "Is it raining?"]
    inputs = transformers.AutoTokenizer.from_pretrained(MINILM)(
        texts, padding=True, return_tensors="pt"
    )
    other = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    other = optimize_model(other, "bert", 12, 384).model if is_fused else other
    changes = [
        ("encoder.layer.2.intermediate", "intermediate_act_fn", nn.GELU("tanh")),
        ("encoder.layer.0.attention.output.LayerNorm", "eps", 1e-3),
        ("encoder.layer.4.attention.self.key", "weight", 1.1),
    ]
    assert_traces(
        transformers.AutoModel.from_pretrained(MINILM).eval(), other, dict(inputs), changes
    )


def test_a_healthy_fused_attention_gets_no_warning():
    inputs = transformers.AutoTokenizer.from_pretrained(MINILM)(
        ["The ferry leaves the harbour at seven.", "Is it late?"], padding=True, return_tensors="np"
    )
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    report = tt.check(optimize_model(path, "bert", 12, 384, opt_level=0).model, dict(inputs))
    assert report.verdict in ("match", "benign") and "slightly off" not in str(report), report


@pytest.mark.long
def test_resnet_against_an_export_with_folded_norms(tmp_path):
    model, x = models.in_torch("resnet-50")[0], torch.from_numpy(models.example("resnet-50", 96))
    stages = "inner.resnet.encoder.stages"
    changes = [
        (f"{stages}.1.layers.2.layer.1", "activation", nn.LeakyReLU(0.1)),
        (f"{stages}.2.layers.3.layer.0.normalization", "eps", 1.0),
        (f"{stages}.3.layers.0.shortcut.convolution", "weight", 1.2),
    ]
    assert_traces(model, optimized(traced(model, tmp_path / "m.onnx", x)), x, changes)


@pytest.mark.parametrize("other", ["port", "fused attention"])
@pytest.mark.sampled(every=2)
def test_distilgpt2(other, tmp_path):
    model, x = models.in_torch("distilgpt2")[0], torch.from_numpy(models.example("distilgpt2", 12))
    if other == "port":
        other = Port(model.inner)
    else:
        other = torch.onnx.export(
            model, (x,), dynamo=True, opset_version=23, verbose=False
        ).model_proto
        assert any(node.op_type == "Attention" for node in other.graph.node)
    changes = [
        ("inner.transformer.h.2.mlp", "act", nn.GELU()),
        ("inner.transformer.h.3.ln_2", "eps", 1e-2),
        ("inner.transformer.h.1.attn.c_attn", "weight", 1.1),
    ]
    assert_traces(model, other, x, changes)
