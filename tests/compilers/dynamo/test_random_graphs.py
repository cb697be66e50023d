"""Seeded properties: a healthy graph is never called faulty, and a planted fault is located."""

import random

import pytest
import torch
from compilers.dynamo.faults import planted

import tensortap as tt

FORMS = [
    "{a} + {b}",
    "{a} * {b}.sigmoid()",
    "torch.maximum({a}, {b})",
    "{a} @ {b}.T / 4",
    "{a}.softmax(-1) * 8",
    "{a} - {a}.mean(0)",
    "{a}.T.cumsum(1) / 4",
    "torch.nn.functional.layer_norm({a}, (16,))",
    "torch.nn.functional.gelu({a})",
    "({a} * 3).round() / 3",
    "torch.where({a} > {b}, {a}, -{b})",
    "torch.cat([{a}[8:], {b}[:8]])",
    "{a}.clone().index_fill_(0, torch.tensor([2]), 1.0)",
]


IN_TRAINING = [
    "torch.nn.functional.dropout({a}, 0.2)",
    "{a}.masked_fill(torch.ones(16, 16).triu(1) > 0, -1e9).softmax(-1) * 4",
]


def random_model(seed, folder, with_sine=False, in_training=False):
    """A function of ten lines, and the number of the line with its only sine.

    In training it has dropout and masks, and its results are masked and of any scale.
    """
    chance = random.Random(seed)
    forms = [chance.choice(FORMS) for _ in range(10)]
    position = chance.randrange(10)
    results = ["v10", f"v{position + 1} * 2"]
    if in_training:
        others = [at for at in range(10) if at != position]
        for at, form in zip(chance.sample(others, 4), IN_TRAINING * 2, strict=True):
            forms[at] = form
        scale, mask = 10 ** chance.uniform(-12, 6), chance.choice([-1e4, -1e9, -1e30])
        ending = f".mul({scale}).masked_fill(v0 > {chance.uniform(-1, 2)}, {mask})"
        results = [f"torch.nn.functional.dropout({x}, 0.1){ending}" for x in results]
    if with_sine:
        forms[position] = "torch.sin({a})"
    body = [
        f"v{i + 1} = " + form.format(a=f"v{i}", b=f"v{chance.randint(0, i)}")
        for i, form in enumerate(forms)
    ]
    path = folder / "model.py"
    path.write_text("\n    ".join(["def model(v0):", *body, f"return {', '.join(results)}\n"]))
    namespace = {"torch": torch, "__name__": __name__}
    exec(compile(path.read_text(), path, "exec"), namespace)
    x = torch.randn(16, 16, generator=torch.Generator().manual_seed(seed))
    return namespace["model"], x, position + 2


@pytest.mark.parametrize("seed", range(4))
def test_a_healthy_graph_is_cleared(seed, tmp_path):
    model, x, _ = random_model(seed, tmp_path)
    report = tt.check(model, x.bfloat16() if seed % 2 else x)
    assert report.verdict in ("match", "benign"), report


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "stage"), [(10, "codegen"), (11, "graph-pass")])
def test_a_fault_at_a_random_step_is_located(seed, stage, tmp_path):
    model, x, line = random_model(seed, tmp_path, with_sine=True)
    with planted(stage, "sin"):
        report = tt.check(model, x)
    assert (report.verdict, report.culprit.lines[0].line) == ("fault", line), report


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
@pytest.mark.sampled(every=5)
def test_dropout_masks_and_scale_neither_hide_a_fault_nor_make_one(seed, tmp_path):
    model, x, _ = random_model(seed, tmp_path, with_sine=True, in_training=True)
    torch.manual_seed(seed)
    keywords = {"backward": seed % 3 == 2, "budget": 0}
    healthy = tt.check(model, x, **keywords)
    assert healthy.verdict in ("match", "benign"), healthy
    with planted(["graph-pass", "codegen", "decomposition", "dynamo"][seed % 4], "sin"):
        assert tt.check(model, x, **keywords).verdict == "fault"
