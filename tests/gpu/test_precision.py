"""What the flags of a GPU allow, and what they do not."""

import contextlib

import pytest
import torch
from compilers.conformance.models import line_of
from compilers.dynamo.judging import assert_cleared, assert_located, both
from gpu.device import KIND, imitates_cuda, needs_triton
from gpu.support import (
    CONVOLUTIONS,
    PRODUCTS,
    cnn,
    in_tf32,
    matmul_flag,
    mlp,
    normal,
    overridden,
    tf32,
    wrong_in_triton,
)
from torch._inductor import config

import tensortap as tt
from tensortap._diagnose import reproducer

aten = torch.ops.aten
# Eager calls the plain forms, and Inductor these.
COMPILED_PRODUCTS = {name: at for name, at in PRODUCTS.items() if name.endswith(".out")}


@imitates_cuda
def test_tf32_in_the_compiled_layout_alone_is_benign_and_names_its_flag():
    channels_last = tf32(CONVOLUTIONS, lambda args: not args[1].is_contiguous())
    with channels_last, config.patch(force_layout_optimization=True):
        reports = both(cnn(3).eval(), normal(2, 16, 12, 12))
    assert_cleared(*reports)
    for report in reports:
        assert "torch.backends.cudnn.allow_tf32 lets 3 steps compute in TF32" in str(report)


@needs_triton
@pytest.mark.parametrize("products", [PRODUCTS, COMPILED_PRODUCTS], ids=["both", "compiled"])
def test_a_fault_beside_tf32_gets_its_narrow_workaround(products):
    body = mlp(4)

    def model(x):
        h = x.sin()
        return body(h + x)

    with tf32(products), wrong_in_triton("sin"):
        report = tt.check(model, normal(32, 64))
    assert report.culprit.ops == ("sin",) and report.workaround.scope == "operation", report
    assert not report.warnings


@imitates_cuda
def test_tf32_does_not_excuse_a_wrong_product():
    def too_large(name, original, *args, **kwargs):
        return original(*args, **kwargs).mul_(1.02)

    def model(x):
        return (x @ x).relu()

    with matmul_flag("allow_tf32", True), overridden(["mm.out"], too_large):
        assert_located(line_of(model, "@"), *both(model, normal(32, 32)))


@pytest.mark.skipif(KIND == "cuda", reason="it imitates a kernel")
def test_tf32_is_a_fault_without_its_flag_or_on_a_cpu():
    with matmul_flag("allow_tf32", KIND == "cpu"), in_tf32(COMPILED_PRODUCTS):
        report = tt.check(torch.matmul, (normal(32, 32), normal(32, 32)), budget=0)
    assert report.verdict == "fault", report


@imitates_cuda
@pytest.mark.parametrize("is_allowed", [True, False])
def test_partial_sums_in_float16_need_their_flag(is_allowed):
    def one_by_one(name, original, left, right, out):
        out.zero_()
        for column, row in zip(left.T, right, strict=True):
            out += column[:, None] * row
        return out

    inputs = normal(16, 2048).abs().half(), normal(2048, 16).abs().half()
    with matmul_flag("allow_fp16_accumulation", is_allowed), overridden(["mm.out"], one_by_one):
        report = tt.check(torch.matmul, inputs, budget=0)
    assert report.verdict == ("benign" if is_allowed else "fault"), report
    assert ("allow_fp16_accumulation" in str(report)) == is_allowed


@contextlib.contextmanager
def efficient_attention():
    """Without dropout, CUDA's kernel returns fresh memory as its seed and its offset."""

    def forward(q, k, v, bias, with_sums, dropout_p=0.0, is_causal=False, *, scale=None):
        out, sums = aten._scaled_dot_product_flash_attention_for_cpu(q, k, v)
        seed, offset = torch.tensor(id(out)), torch.tensor(id(sums))
        return out.transpose(1, 2).contiguous().transpose(1, 2), sums.contiguous(), seed, offset

    def backward(grad, q, k, v, bias, out, sums, *rest, **keywords):
        gradients = aten._scaled_dot_product_flash_attention_for_cpu_backward
        return (*gradients(grad, q, k, v, out, sums, 0.0, False), None)

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_scaled_dot_product_efficient_attention", forward, "CPU")
        library.impl("_scaled_dot_product_efficient_attention_backward", backward, "CPU")
        yield


@needs_triton
def test_the_seed_that_attention_leaves_unwritten_is_not_a_result():
    project, rest = torch.nn.Linear(32, 96).to(normal(1).device), mlp(2, 32)

    def model(x):
        hidden = project(torch.nn.functional.dropout(x, 0.1).tanh())
        q, k, v = hidden.view(2, 32, 3, 2, 16).permute(2, 0, 3, 1, 4)
        mixed = aten._scaled_dot_product_efficient_attention(q, k, v, None, True)[0]
        return rest(mixed.transpose(1, 2).reshape(2, 32, 32))

    with efficient_attention():
        reports = both(model, normal(2, 32, 32), backward=True)
    assert_cleared(*reports)
    assert not any("tie" in str(report) or "attention:" in str(report) for report in reports)


@needs_triton
def test_a_reproducer_carries_the_device_the_flags_and_autocast(tmp_path, monkeypatch):
    # The fault is planted in this process alone.
    monkeypatch.setattr(reproducer, "_require_mismatch", lambda *_: None)
    x, script = normal(16, 16), tmp_path / "repro.py"
    half = torch.autocast(x.device.type, torch.bfloat16)
    with matmul_flag("allow_tf32", True), half, wrong_in_triton("sin", 1.2):
        report = tt.check(lambda x: (x @ x).sin(), x)
    report.save_repro(script)
    text = script.read_text()
    assert "torch.backends.cuda.matmul.allow_tf32 = True" in text
    assert f'@torch.autocast("{x.device.type}", torch.bfloat16)' in text
    names = {"__file__": script}
    with matmul_flag("allow_tf32", False), wrong_in_triton("sin", 1.2), pytest.raises(SystemExit):
        exec(text, names)
    assert {each.device for each in names["load"](0)} == {x.device}
