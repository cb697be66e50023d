"""Trains a small GPT-2 with Trainer, or generates with a static cache. One layer is our own."""

import sys

import torch
import transformers
from train_faulty import plant_fault

WORDS, WIDTH = 64, 32


class Wavy(torch.nn.Module):
    def __init__(self, mlp):
        super().__init__()
        self.mlp = mlp

    def forward(self, x):
        wave = torch.atan(x)  # culprit
        return self.mlp(x) + wave


def train():
    sizes = {"vocab_size": WORDS, "n_embd": WIDTH, "n_layer": 2, "n_head": 2, "n_positions": 16}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
    model.transformer.h[1].mlp = Wavy(model.transformer.h[1].mlp)
    settings = transformers.TrainingArguments(
        "trained", per_device_train_batch_size=4, max_steps=3, torch_compile=True, use_cpu=True
    )
    texts = [{"input_ids": x, "labels": x} for x in torch.randint(WORDS, (12, 8))]
    transformers.Trainer(model, settings, train_dataset=texts).train()


def generate():
    sizes = {"vocab_size": WORDS, "hidden_size": WIDTH, "intermediate_size": WIDTH}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=2, num_attention_heads=2)
    model = transformers.LlamaForCausalLM(config).eval()
    model.model.layers[1].mlp = Wavy(model.model.layers[1].mlp)
    model.forward = torch.compile(model.forward, fullgraph=True)
    prompt, lengths = torch.randint(3, WORDS, (1, 5)), {"min_new_tokens": 4, "max_new_tokens": 4}
    print(model.generate(prompt, cache_implementation="static", **lengths))


if "--fault" in sys.argv:
    plant_fault("atan")
torch.manual_seed(0)
{"train": train, "generate": generate}[sys.argv[1]]()
