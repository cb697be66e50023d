"""Healthy training of small transformers stays clear, with dropout on."""

import pytest
import torch
from compilers.dynamo.judging import assert_cleared

import tensortap as tt

pytestmark = pytest.mark.slow

BERT = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
BART = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in [("layers", 1), ("attention_heads", 2), ("ffn_dim", 48)]
}
# For each class: its configuration, and the inputs that it takes.
ARCHITECTURES = {
    "BartForConditionalGeneration": ({**BART, "d_model": 32, "attention_dropout": 0.1}, "text"),
    "BertForMaskedLM": ({**BERT, "attn_implementation": "eager"}, "text"),
    "GPT2LMHeadModel": ({"n_embd": 32, "n_layer": 1, "n_head": 2, "use_cache": False}, "text"),
    "LlamaForCausalLM": ({**BERT, "attention_dropout": 0.1, "num_key_value_heads": 1}, "text"),
    "T5ForConditionalGeneration": (
        {"d_model": 32, "d_kv": 16, "d_ff": 48, "num_layers": 1, "num_heads": 2}
        | {"decoder_start_token_id": 0, "use_cache": False},
        "text",
    ),
    "ViTForImageClassification": (
        {**BERT, "image_size": 16, "patch_size": 4, "hidden_dropout_prob": 0.1},
        "image",
    ),
}


def build(name):
    import transformers

    torch.manual_seed(0)
    architecture, (settings, kind) = getattr(transformers, name), ARCHITECTURES[name]
    model = architecture(architecture.config_class(vocab_size=96, **settings)).train()
    if kind == "image":
        return model, {"pixel_values": torch.randn(2, 3, 16, 16), "labels": torch.tensor([0, 1])}
    tokens, mask = torch.randint(3, 96, (2, 12)), torch.ones(2, 12, dtype=torch.int64)
    mask[0, 9:] = 0
    return model, {"input_ids": tokens, "attention_mask": mask, "labels": tokens}


@pytest.mark.parametrize("is_half", [False, True], ids=["float32", "autocast"])
@pytest.mark.parametrize("name", ARCHITECTURES)
@pytest.mark.sampled(every=14)
def test_a_training_step_is_cleared_by_a_check_and_by_a_watch(name, is_half):
    torch.compiler.reset()
    model, inputs = build(name)
    autocast = torch.autocast("cpu", torch.bfloat16, is_half)
    with autocast:
        checked = tt.check(model, inputs, backward=True, budget=0)
    compiled = torch.compile(model)
    with tt.watch(check_every=1) as watcher:
        for _ in range(2):
            with autocast:
                loss = compiled(**inputs).loss
            loss.backward()
    assert len(watcher.reports) == 2
    assert_cleared(checked, *watcher.reports)
