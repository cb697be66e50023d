"""Small random models of several architectures, and what a converter does for each."""

import functools

import numpy as np
import torch
import transformers as hf
from compilers.llama import to_gguf

ROWS = torch.randint(320, (2, 13), generator=torch.Generator().manual_seed(0))
IDS = {"input_ids": ROWS[:1]}
PADDED = {
    "input_ids": ROWS,
    "attention_mask": (torch.arange(13) >= torch.tensor([[0], [4]])).long(),
}
_SIZES = {
    "vocab_size": 320,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500000.0},
}
_CONFIGS = {
    "llama": lambda: hf.LlamaConfig(**_SIZES),
    "qwen2": lambda: hf.Qwen2Config(**_SIZES, tie_word_embeddings=True),
    "gemma2": lambda: hf.Gemma2Config(
        **_SIZES,
        head_dim=64,
        query_pre_attn_scalar=64,
        sliding_window=8,
        attn_logit_softcapping=2.0,
    ),
    "qwen3moe": lambda: hf.Qwen3MoeConfig(
        **_SIZES,
        num_experts=4,
        num_experts_per_tok=2,
        moe_intermediate_size=64,
        norm_topk_prob=True,
    ),
    "gpt2": lambda: hf.GPT2Config(
        vocab_size=320, n_embd=256, n_layer=2, n_head=4, bos_token_id=0, eos_token_id=0
    ),
}
NAMES = list(_CONFIGS)


@functools.cache
def model_of(architecture):
    keywords = {"attn_implementation": "eager"} if architecture == "gemma2" else {}  # for its cap
    model = hf.AutoModelForCausalLM.from_config(_CONFIGS[architecture](), **keywords)
    return to_gguf.randomized(model)


def convert(model, path, kind="F32", mistake=None):
    config, architecture = model.config, model.config.model_type.replace("_", "")
    if architecture == "llama":
        return to_gguf.convert(model, path, kind, mistake)
    tensors = to_gguf.tensors_of(model, architecture)
    settings = _of_gpt2(config, tensors) if architecture == "gpt2" else to_gguf.settings_of(config)
    if architecture == "gemma2":
        settings["attention.sliding_window"] = config.sliding_window
        settings["attn_logit_softcapping"] = config.attn_logit_softcapping
        settings["final_logit_softcapping"] = config.final_logit_softcapping
        tensors |= {name: x + 1 for name, x in tensors.items() if name.endswith("norm.weight")}
    if architecture == "qwen3moe":
        settings["expert_count"] = config.num_experts
        settings["expert_used_count"] = config.num_experts_per_tok
        settings["expert_feed_forward_length"] = config.moe_intermediate_size
        tensors = {name: x for name, x in tensors.items() if x.ndim < 3}
        for at, layer in enumerate(model.model.layers):
            experts = layer.mlp.experts
            parts = (*experts.gate_up_proj.chunk(2, 1), experts.down_proj)
            for role, weight in zip(("gate", "up", "down"), parts, strict=True):
                tensors[f"blk.{at}.ffn_{role}_exps.weight"] = weight.detach().numpy()
    if mistake:
        mistake(settings, tensors)
    return to_gguf.write(path, architecture, settings, tensors, kind)


def _of_gpt2(config, tensors):
    for name, weight in tensors.items():
        tensors[name] = np.ascontiguousarray(weight.T) if name.startswith("blk.") else weight
    return {
        "vocab_size": config.vocab_size,
        "context_length": config.n_positions,
        "block_count": config.n_layer,
        "embedding_length": config.n_embd,
        "feed_forward_length": 4 * config.n_embd,
        "attention.head_count": config.n_head,
        "attention.layer_norm_epsilon": config.layer_norm_epsilon,
    }


def file_of(architecture, folder, kind="F32", mistake=None):
    """`kind` may be a recipe of llama.cpp's quantizer."""
    is_plain = kind in ("F32", "F16", "BF16")
    path = convert(model_of(architecture), folder / "m.gguf", kind if is_plain else "F32", mistake)
    return path if is_plain else to_gguf.quantize(path, folder / "quantized.gguf", kind)
