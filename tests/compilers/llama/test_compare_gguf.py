"""Holding GGUF files to the transformers models that they came from."""

import re

import gguf
import numpy as np
import pytest
from compilers.llama import to_gguf
from compilers.llama.architectures import IDS, NAMES, PADDED, ROWS, file_of, model_of
from compilers.llama.planting import wrong_kernel

import tensortap as tt

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("kind", ["Q4_K_M", "F16"])
@pytest.mark.parametrize("architecture", NAMES)
@pytest.mark.sampled(every=3)
def test_a_faithful_file_is_cleared(architecture, kind, tmp_path):
    report = tt.compare(model_of(architecture), file_of(architecture, tmp_path, kind), IDS)
    assert report.verdict == "benign", report
    assert report.cause == ("rounding" if kind == "F16" else "quantization"), report
    assert re.search(r" (\d+) of \1 weights held", str(report)), report


@pytest.mark.parametrize(
    "kind", ["Q4_1", "BF16", "Q8_0", "Q5_1", "Q2_K", "Q3_K_S", "IQ4_XS", "IQ3_S", "TQ2_0"]
)
@pytest.mark.sampled(every=9)
def test_no_type_is_taken_for_a_mistake(kind, tmp_path):
    report = tt.compare(model_of("llama"), file_of("llama", tmp_path, kind), IDS, budget=0)
    assert report.verdict == "benign", report


def test_without_its_roundings_a_file_matches(tmp_path):
    options = {"type_k": "f32", "type_v": "f32", "flash_attn_type": "disabled"}
    report = tt.compare(model_of("gpt2"), file_of("gpt2", tmp_path), PADDED, options=options)
    assert report.verdict == "benign" and report.error < 1e-3, report
    report = tt.compare(model_of("llama"), file_of("llama", tmp_path), PADDED, options=options)
    assert report.verdict == "match", report


def changed(name, change):
    return lambda settings, tensors: tensors.update({name: change(tensors[name])})


def setting(key, value):
    return lambda settings, tensors: settings.update({key: value})


def left_in_order(weight):
    back = np.argsort(to_gguf.interleaved(np.arange(64)[:, None], 64).ravel())
    return weight.reshape(-1, 64, 256)[:, back].reshape(weight.shape)


def one_row_lost(weight):
    weight[7] = weight[7, ::-1]
    return weight


def swapped(settings, tensors):
    gate, up = "blk.1.ffn_gate.weight", "blk.1.ffn_up.weight"
    tensors[gate], tensors[up] = tensors[up], tensors[gate]


# The architecture, the mistake, the module at fault, and what the report says.
MISTAKES = [
    (
        "llama",
        changed("blk.1.attn_k.weight", left_in_order),
        "layers.1.self_attn",
        "blk.1.attn_k.weight is not reordered",
    ),
    (
        "llama",
        setting("rope.freq_base", 1e4),
        "layers.0.self_attn",
        "rope.freq_base is 10000, and 500000 in the reference",
    ),
    (
        "llama",
        changed("blk.1.ffn_down.weight", lambda x: x * 1.06),
        "layers.1.mlp.down_proj",
        "blk.1.ffn_down.weight",
    ),
    (
        "gemma2",
        changed("blk.1.ffn_norm.weight", lambda x: x - 1),
        "layers.1.pre_feedforward_layernorm",
        "blk.1.ffn_norm.weight is too small by 1",
    ),
    (
        "gpt2",
        changed("blk.1.attn_output.weight", np.transpose),
        "h.1.attn.c_proj",
        "blk.1.attn_output.weight is transposed",
    ),
    (
        "qwen2",
        changed("blk.0.attn_q.weight", lambda x: to_gguf.interleaved(x, 64)),
        "layers.0.self_attn.q_proj",
        "blk.0.attn_q.weight",
    ),
    ("llama", swapped, "layers.1.mlp", "blk.1.ffn_gate.weight"),
    (
        "llama",
        changed("blk.0.attn_q.weight", one_row_lost),
        "layers.0.self_attn.q_proj",
        "blk.0.attn_q.weight differs from model.layers.0.self_attn.q_proj.weight in 1 of 256 rows",
    ),
    (
        "qwen2",
        setting("attention.layer_norm_rms_epsilon", 1e-5),
        "layers.0.input_layernorm",
        "attention.layer_norm_rms_epsilon is 1e-05, and 1e-06 in the reference",
    ),
    (
        "gemma2",
        setting("attn_logit_softcapping", 50.0),
        "layers.0.self_attn",
        "attn_logit_softcapping is 50, and 2 in the reference",
    ),
    ("gemma2", setting("attention.sliding_window", 4096), "layers.0.self_attn", "FLASH_ATTN_EXT"),
    (
        "qwen3moe",
        changed("blk.1.ffn_down_exps.weight", lambda x: x[::-1]),
        "layers.1.mlp",
        "blk.1.ffn_down_exps.weight has the rows of",
    ),
]


@pytest.mark.parametrize("architecture, mistake, module, said", MISTAKES)
def test_a_mistake_is_named_even_among_four_bits(architecture, mistake, module, said, tmp_path):
    path = file_of(architecture, tmp_path, "Q4_0", mistake)
    report = tt.compare(model_of(architecture), path, IDS)
    assert report.verdict == "diverged", report
    assert module in report.culprit.module and report.culprit.lines, report
    assert said in str(report), report


def test_a_mistake_is_named_in_a_padded_batch_and_options_can_mend_it(tmp_path):
    path = file_of("llama", tmp_path, "F16", setting("rope.freq_base", 1e4))
    assert "rope.freq_base" in tt.compare(model_of("llama"), path, PADDED).culprit.values
    mended = tt.compare(model_of("llama"), path, PADDED, options={"rope_freq_base": 5e5})
    assert mended.verdict == "benign", mended


def test_quantization_excuses_no_wrong_kernel(tmp_path):
    with wrong_kernel("MUL_MAT", "ffn_up-1"):
        report = tt.compare(model_of("llama"), file_of("llama", tmp_path, "Q4_0"), IDS)
    assert (report.verdict, report.culprit.values) == ("fault", ("ffn_up-1",)), report


def test_the_arguments_of_a_repair_do_in_the_quantizer_what_was_verified(tmp_path):
    model, path = model_of("llama"), file_of("llama", tmp_path, "Q4_K_M")
    bound = 0.5 * to_gguf.error(model, path, ROWS)
    report = tt.compare(model, path, {"input_ids": ROWS}, max_error=bound)
    assert report.verdict == "diverged" and report.workaround.verified, report
    assert 0 < len(report.keep) < len(report.losses) == 16
    assert {x.node for x in report.losses} <= dict(model.named_modules()).keys()

    arguments = re.findall(r"--tensor-type (\S+)=(\S+)", report.workaround.text)
    only = {pattern: kind.upper() for pattern, kind in arguments}
    again = to_gguf.quantize(tmp_path / "m.gguf", tmp_path / "again.gguf", "Q4_K_M", only)
    assert to_gguf.error(model, again, ROWS) <= bound
    before, after = (
        [x.tensor_type.name for x in gguf.GGUFReader(p).tensors] for p in (path, again)
    )
    assert [y for x, y in zip(before, after, strict=True) if x != y] == ["F16"] * len(report.keep)


def test_one_file_is_held_to_another(tmp_path):
    quantized = file_of("llama", tmp_path, "Q8_0")
    report = tt.compare(tmp_path / "m.gguf", quantized, IDS)
    assert (report.verdict, report.cause) == ("benign", "quantization"), report
    assert "blk.0.attn_q" in {x.node for x in report.losses}
