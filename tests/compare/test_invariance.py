"""A model against itself: in a batch, with padding and with a cache."""

import copy
import json
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from cli.command import tensortap
from compare import language_models as lm
from compare.language_models import CLEAR, Decoder, Encoder, names_line, tokens
from compare.test_compare_precision import chain, lowered
from torch import nn

import tensortap as tt


@pytest.fixture(autouse=True)
def seeded(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


def arrays_of(inputs):
    return {name: x.numpy() for name, x in inputs.items()}


@pytest.mark.parametrize("build", [Encoder, Decoder, lm.bert, lm.gpt2])
def test_a_healthy_model_is_cleared_and_left_as_it_was(build):
    model, inputs = build().eval(), tokens((9, 7, 6), left=build in (Decoder, lm.gpt2))
    before = copy.deepcopy((inputs, model.state_dict(), torch.get_rng_state()))
    report = tt.invariance(model, inputs)
    assert report.verdict in CLEAR, report
    after = inputs, model.state_dict(), torch.get_rng_state()
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert ("Not tried: cache" in str(report)) == (build in (Encoder, lm.bert))


@pytest.mark.parametrize(
    ("model", "kind", "module", "words"),
    [
        (lambda: Encoder("batch"), "batch", None, "It takes a mean over the batch."),
        (lambda: Encoder("padding"), "padding", "convs.1", "It reads 1 padded position."),
        (lambda: Decoder("left"), "padding", "blocks.1", "It reads 3 padded positions."),
        (lambda: Decoder("cache"), "cache", "blocks.1", "is 0, and 3 in the full pass."),
    ],
)
def test_a_fault_gets_its_variation_its_place_and_its_reason(model, kind, module, words):
    report = tt.invariance(model := model().eval(), inputs := tokens())
    assert (report.culprit.kind, report.culprit.module) == (kind, module), report
    assert words in str(report) and (module == "convs.1" or names_line(report, model_fault(model)))
    others = {"batch", "padding", *["cache"] * isinstance(model, Decoder)} - {kind}
    assert tt.invariance(model, inputs, to=list(others)).verdict in CLEAR


def model_fault(model):
    return model.blocks[1].fault if isinstance(model, Decoder) else model.fault


def test_in_bfloat16_a_fault_is_told_from_rounding_that_moves_the_logits_more():
    model, inputs = Decoder("cache").eval(), tokens((3,))
    model.blocks[1].out.weight.data *= 0.1
    model.blocks[1].out.bias.data *= 0
    with torch.autocast("cpu", torch.bfloat16):
        healthy = tt.invariance(Decoder().eval(), inputs, to="cache")
        report = tt.invariance(model, inputs, to="cache")
    assert healthy.verdict in CLEAR, healthy
    assert report.error < 0.02 and report.culprit.module == "blocks.1", report


def test_a_wrong_position_is_named_though_the_cache_holds_earlier_ones(monkeypatch):
    monkeypatch.setattr("tensortap._compare.invariance.invariance._FIRST_SHARE", 1)
    report = tt.invariance(Decoder("cache").eval(), tokens((7,)), to="cache")
    assert names_line(report, "cache") and "The position is 0, and" in str(report), report
    assert "later positions" not in str(report)


def test_a_model_that_is_not_causal_cannot_be_decoded(monkeypatch):
    attend = F.scaled_dot_product_attention
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda q, k, v, _: attend(q, k, v))
    report = tt.invariance(Decoder().eval(), tokens((5,)), to="cache")
    assert report.culprit.module == "blocks.0" and "reads later positions" in str(report), report


def test_each_variation_starts_from_the_same_state():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, x):
            self.calls += 1
            return x.sin() * self.calls

    model = Counting()
    assert tt.invariance(model, torch.randn(3, 4)).verdict in CLEAR
    assert model.calls == 0


def test_a_decoder_that_returns_only_its_last_logits_is_held_to_them():
    def last_of(model):
        def call(input_ids, past_key_values=None):
            returned = model(input_ids, past_key_values=past_key_values)
            return returned["logits"][:, -1], returned["past_key_values"]

        return call

    ids = tokens((4,))["input_ids"]
    assert tt.invariance(last_of(Decoder()), ids, to="cache").verdict in CLEAR
    assert tt.invariance(last_of(Decoder("cache")), ids, to="cache").culprit.module == "blocks.1"


def test_the_state_of_a_model_without_tokens_is_a_result():
    def cell(x, state):
        return x.sin(), (state + x.mean(), state)

    assert tt.invariance(cell, (torch.rand(3, 4), torch.rand(3, 4))).verdict == "diverged"


def test_a_batch_of_one_may_be_squeezed():
    x = torch.rand(3, 8)
    assert tt.invariance(lambda x: x.sum(1).squeeze(), x).verdict in CLEAR
    assert tt.invariance(lambda x: (x / x.amax()).squeeze(), x).culprit.ops == ("amax",)


def test_exact_lists_the_operations_whose_bits_depend_on_the_batch():
    def total(x):
        parts = x.exp().chunk(8 if len(x) == 1 else 2, 1)
        return sum(part.sum(1) for part in parts)

    x = torch.rand(16, 1000)
    assert tt.invariance(total, x).verdict in CLEAR
    report = tt.invariance(total, x, exact=True)
    assert (report.culprit.kind, report.culprit.ops) == ("batch", ("sum",)), report
    assert tt.invariance(torch.neg, x, exact=True).verdict == "match"


def test_what_was_not_varied_is_not_cleared():
    linear, dropout = nn.Linear(8, 2), nn.Sequential(nn.Linear(8, 8), nn.Dropout())
    assert tt.invariance(linear, torch.randn(1, 8)).verdict == "inconclusive"
    assert tt.invariance(linear, torch.randn(2, 8), to=["batch", "cache"]).verdict == "inconclusive"
    assert tt.invariance(dropout, torch.randn(4, 8)).verdict == "inconclusive"
    assert tt.invariance(lambda x: x.sum(), torch.randn(4, 8)).verdict == "inconclusive"
    failing = tt.invariance(lambda x: x.view(4, 8), torch.randn(4, 8))
    assert failing.verdict == "inconclusive" and "a call failed" in str(failing)
    with pytest.raises(tt.Error, match="batch, padding, cache"):
        tt.invariance(linear, torch.randn(2, 8), to="length")


def test_an_onnx_decoder_needs_only_what_a_tokenizer_gives():
    inputs = arrays_of(tokens((6, 5)))
    assert tt.invariance(lm.save_onnx_decoder(wrong=False), inputs).verdict in CLEAR
    assert tt.check("decoder.onnx", inputs).verdict in CLEAR
    report = tt.invariance(lm.save_onnx_decoder(wrong=True), inputs)
    assert (report.culprit.kind, report.culprit.values) == ("cache", ("present.1.value",)), report


def merged(path):
    """As one `If` on `use_cache_branch`, with the same nodes in both branches."""
    model = onnx.load(path)
    graph, outputs = model.graph, [x.name for x in model.graph.output]
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [f"{x}_inside" if x in outputs else x for x in names]
    results = [onnx.ValueInfoProto(name=f"{x}_inside") for x in outputs]
    body = onnx.helper.make_graph(graph.node, "branch", [], results)
    del graph.node[:]
    branches = {"then_branch": body, "else_branch": body}
    graph.node.append(onnx.helper.make_node("If", ["use_cache_branch"], outputs, **branches))
    graph.input.append(onnx.helper.make_tensor_value_info("use_cache_branch", 9, [1]))
    return model


def test_the_branch_of_a_merged_decoder_is_looked_into():
    report = tt.invariance(merged(lm.save_onnx_decoder(wrong=True)), arrays_of(tokens((5,))))
    assert (report.culprit.kind, report.culprit.ops) == ("cache", ("Concat",)), report


def test_a_scale_that_dynamic_quantization_takes_over_the_batch_is_no_rounding(tmp_path):
    model = chain()
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.ClearField("shape")
    x = np.random.default_rng(0).standard_normal((4, 32), "f")
    report = tt.invariance(lowered(model, "dynamic", tmp_path), x)
    assert (report.culprit.kind, report.culprit.ops) == ("batch", ("DynamicQuantizeLinear",))


# `compare` on two ways to call one model

PADDING = torch.zeros(1, 3, dtype=torch.long)


def padded(model, ids, mask=None, **more):
    return model(torch.cat([PADDING, ids], 1), attention_mask=mask, **more)


def masked(model, ids, **more):
    return padded(model, ids, torch.cat([PADDING, torch.ones_like(ids)], 1), **more)


def stepped(model, ids, **more):
    return model(ids[:, -1:], cache=model(ids[:, :-1]).cache, **more)


@pytest.mark.parametrize(
    ("build", "way", "module", "words"),
    [
        (lm.gpt2, masked, None, "The position is 3, and 0"),
        (lm.llama, padded, "layers.0.self_attn", "It reads 3 rows"),
        (
            lm.llama,
            lambda *x: stepped(*x, position_ids=PADDING[:, :1]),
            "rotary_emb",
            "is 0, and 5",
        ),
    ],
)
def test_compare_pairs_two_ways_of_calling_by_rows(build, way, module, words):
    model, ids = build(), torch.arange(1, 7)[None]
    report = tt.compare(lambda x: model(x)[0][:, -1], lambda x: way(model, x)[0][:, -1], ids)
    assert report.verdict == "diverged" and words in str(report), report
    assert report.culprit.module in ((module,) if module else (None, "wpe")), report


def test_padded_positions_are_no_results_of_compare():
    model, inputs = lm.bert(), tokens((6, 4))

    def zeroed(factor):
        def call(input_ids, attention_mask):
            hidden = model(input_ids, attention_mask).last_hidden_state
            return {"last_hidden_state": hidden * attention_mask[..., None] * factor}

        return call

    report = tt.compare(model, zeroed(1), inputs)
    assert report.verdict in CLEAR and "the padded positions of" in str(report), report
    assert tt.compare(model, zeroed(1.01), inputs).verdict == "diverged"


class Exported(nn.Module):
    """Takes and returns a cache as exports do."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, *past):
        cache = hf.DynamicCache([past[:2], past[2:]])
        logits = self.model(ids, cache=cache).logits
        return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))


def test_a_cache_is_an_input_and_a_result_on_either_side():
    model, ids = lm.llama(hf.LlamaForCausalLM).requires_grad_(False), torch.arange(1, 7)[None]
    cache = model(ids[:, :-1]).cache
    past = [x for layer in cache.layers for x in (layer.keys, layer.values)]
    parts = [f"{layer}.{kind}" for layer in "01" for kind in ("key", "value")]
    names = ["input_ids", *(f"past_key_values.{x}" for x in parts)]
    results = ["logits", *(f"present.{x}" for x in parts)]
    given = (ids[:, -1:], *past)
    keywords = {"input_names": names, "output_names": results, "dynamo": False}
    torch.onnx.export(Exported(model).eval(), given, "step.onnx", **keywords)

    for inputs in {"input_ids": ids[:, -1:], "cache": cache}, dict(zip(names, given, strict=True)):
        report = tt.compare(model, "step.onnx", inputs)
        assert report.verdict in CLEAR and not report.warnings, str(report)
    model.model.layers[1].self_attn.k_proj.weight *= 1.5
    report = tt.compare(model, "step.onnx", {"input_ids": ids[:, -1:], "cache": cache})
    assert report.culprit.module == "model.layers.1.self_attn.k_proj", report
    assert cache.get_seq_length() == 5


# Folders and --text


@pytest.fixture
def saved():
    lm.save_folder(model := lm.llama(hf.LlamaForCausalLM), "model")
    return model


def test_a_folder_and_text_need_no_builder(saved):
    outcome = tensortap("invariance", "model", *lm.TEXT_FLAGS, "--json", "--html", "report.html")
    assert (outcome.status, outcome.json["verdict"] in CLEAR) == (0, True)
    saved.model.layers[1].mlp.up_proj.weight.data *= -3
    saved.save_pretrained("edited")
    outcome = tensortap("compare", "model", "edited", *lm.TEXT_FLAGS)
    assert outcome.status == 1 and "in model.layers.1.mlp.up_proj" in outcome.out
    assert "The largest gap in log-probability is" in outcome.out
    tensortap("invariance", "edited", "--text", "a").refused("needs a tokenizer")
    tensortap("invariance", "model", "--text", "").refused("no tokens")
    tensortap("invariance", "model").refused("--text")


def test_a_file_gets_its_text_from_the_tokenizer_beside_it_or_its_tokens_from_a_file(saved):
    path = Path(lm.save_onnx_decoder(wrong=True)).rename("model/decoder.onnx")
    np.savez("tokens.npz", **arrays_of(tokens((3,))))
    for flags in ["--text", "the cat sat"], ["--inputs", "tokens.npz"]:
        assert tensortap("invariance", path, *flags, "--json").json["culprit"]["kind"] == "cache"
        assert tensortap("trace", path, *flags).status == 0


def test_the_first_token_that_differs_is_shown_as_text(saved):
    ids, other = torch.tensor([[2, 4, 6]]), copy.deepcopy(saved)
    for model, token in (saved, "cat"), (other, "dog"):
        model.lm_head = nn.Linear(16, 50)
        model.lm_head.bias.data[lm.WORDS.index(token)] = 20
    saved.name_or_path = "model"
    assert "position 0: 'dog' in place of 'cat'" in str(tt.compare(saved, other, ids))


@pytest.mark.parametrize(
    "changes",
    [
        {"model_type": "own", "architectures": ["Own"], "auto_map": {"AutoConfig": "own.Config"}},
        {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}},
    ],
)
def test_code_that_comes_with_a_model_is_never_run(changes, saved, monkeypatch):
    config = Path("model/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    Path("model/own.py").write_text(f"open({str(Path('ran').absolute())!r}, 'w')")
    monkeypatch.setattr("builtins.input", lambda *_: "y")
    tensortap("invariance", "model", "--text", "a").refused("code of its own")
    assert not Path("ran").exists()


@pytest.mark.slow
def test_a_pretrained_model_is_cleared_and_a_fault_in_one_layer_is_named():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    inputs = hf.AutoTokenizer.from_pretrained(name)("The ferry is late.", return_tensors="pt")
    assert tt.invariance(model, inputs).verdict in CLEAR
    attention = model.model.layers[20].self_attn
    unmasked = lambda _, args, kwargs: (args, kwargs | {"attention_mask": None})  # noqa: E731
    attention.register_forward_pre_hook(unmasked, with_kwargs=True)
    report = tt.invariance(model, inputs, to="padding")
    assert report.culprit.module == "model.layers.20.self_attn", report
