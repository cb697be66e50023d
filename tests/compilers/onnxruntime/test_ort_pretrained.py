import huggingface_hub
import numpy as np
import pytest
import torch
import transformers
from compilers.onnxruntime.graphs import planted

import tensortap as tt

pytestmark = pytest.mark.slow
MINILM = "Xenova/all-MiniLM-L6-v2"
TEXTS = ["A debugger that lies is worse than none.", "So each step is judged alone."]


@pytest.fixture(scope="module")
def tokens():
    tokenizer = transformers.AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    return tokenizer(TEXTS, padding=True, return_tensors="np")


def assert_cleared(report):
    assert report.verdict in ("match", "benign") and report.undisturbed, report
    assert report.coverage.checked == report.coverage.steps and not report.warnings, report


@pytest.mark.parametrize("file", ["onnx/model.onnx", "onnx/model_quantized.onnx"])
def test_minilm_is_cleared(file, tokens):
    assert_cleared(tt.check(huggingface_hub.hf_hub_download(MINILM, file), tokens))


def test_a_fault_in_minilm_is_traced_to_its_layer(tokens):
    path = huggingface_hub.hf_hub_download(MINILM, "onnx/model.onnx")
    name = "/encoder/layer.3/intermediate/intermediate_act_fn/Erf_output_0"
    with planted(name, "Erf", "Tanh"):
        report = tt.check(path, tokens)
    assert report.culprit.values == (name,), report
    assert report.culprit.module == "encoder.layer.3.intermediate.intermediate_act_fn"
    assert report.workaround.scope == "operation"


def test_resnet_50_from_pytorch_is_cleared():
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    image = np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)
    assert_cleared(tt.check(model.eval(), torch.from_numpy(image), backend="onnxruntime"))
