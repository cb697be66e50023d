"""Pretrained models with seeded inputs."""

import warnings
from pathlib import Path

import numpy as np

# The name on Hugging Face, its class in transformers, and the shape of its input.
MODELS = {
    "distilgpt2": ("distilbert/distilgpt2", "AutoModelForCausalLM", (1, 128)),
    "resnet-50": ("microsoft/resnet-50", "AutoModelForImageClassification", (1, 3, 224, 224)),
    "MiniLM": ("sentence-transformers/all-MiniLM-L6-v2", "AutoModel", (8, 128)),
    "SmolLM2": ("HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM", (1, 512)),
}


def example(name, size=None):
    """Given `size`, one sequence of that length, or tokens of that shape, or one such image."""
    shape, random = MODELS[name][2], np.random.default_rng(0)
    if len(shape) == 2:
        return random.integers(1000, 20000, (1, size) if isinstance(size, int) else size or shape)
    return random.standard_normal((1, 3, size, size) if size else shape, np.float32)


def in_torch(name):
    """The model, returning its first output alone, and its input."""
    import torch
    import transformers

    class FirstOutput(torch.nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, x):
            return self.inner(x)[0]

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    repository, kind, _ = MODELS[name]
    model = getattr(transformers, kind).from_pretrained(repository, dtype=torch.float32)
    model.config.use_cache = False
    return FirstOutput(model).eval(), torch.from_numpy(example(name))


def in_onnx(name, folder, size=None):
    """The path of the model, exported where it is not published, and its inputs by name."""
    x = example(name, size)
    if name == "MiniLM":
        from huggingface_hub import hf_hub_download

        path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
        return path, {"input_ids": x, "attention_mask": np.ones_like(x), "token_type_ids": 0 * x}
    import torch

    from tensortap._convert.to_onnx.export import quiet_exporter

    path = str(Path(folder, "model.onnx"))
    model, inputs = in_torch(name)[0], (torch.from_numpy(x),)
    with quiet_exporter(), warnings.catch_warnings(action="ignore", category=FutureWarning):
        torch.onnx.export(model, inputs, path, input_names=["x"], dynamo=True, verbose=False)
    return path, {"x": x}
