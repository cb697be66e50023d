"""`check`, `compare` and `diff` share one rule, so they agree on a change that is planted."""

import ast
import contextlib
import random
import runpy
import typing
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from cli.command import tensortap
from compare.test_compare_precision import lowered
from compilers.onnxruntime.graphs import model_of, normal, planted
from torch._dynamo.output_graph import OutputGraph

import tensortap as tt
from tensortap._report.content import CLEARED, Verdict

# Each operation, and what takes its place. A model has each once, so its kind tells it.
CHANGES = {"Sin": "Cos", "Tanh": "Softsign", "Erf": "Sign", "Atan": "Asinh"}
IN_TORCH = {"sin": "cos", "tanh": "sigmoid", "erf": "sign", "atan": "asinh"}
MASKS = [-np.inf, -1e4, -1e9, float(np.finfo(np.float32).min)]
ROWS, WIDTH = 12, 32
SEEDS = range(2)


def layers_of(seed, kinds):
    """For each layer its kind, what follows it, and its mask value. Then the kind to change."""
    dice = random.Random(seed)
    order = dice.sample(sorted(kinds), len(kinds))
    after = dice.sample(["attention", "attention", "residual", "norm"], len(kinds))
    return [(*pair, dice.choice(MASKS)) for pair in zip(order, after, strict=True)], dice.choice(
        order
    )


def onnx_model(layers, seed):
    feed, body, constants = {"x": normal(ROWS, WIDTH, seed=seed)}, ["h0 = Identity(x)"], {}
    for i, (kind, after, mask) in enumerate(layers):
        constants[f"w{i}"] = 1.5 * normal(WIDTH, WIDTH, seed=seed * 9 + i) / np.float32(WIDTH**0.5)
        body.append(f"p{i} = MatMul(h{i}, w{i}) a{i} = {kind}(p{i})")
        if after == "attention":
            constants[f"m{i}"] = np.triu(np.full((ROWS, ROWS), mask, "f"), 1)
            body.append(
                f"t{i} = Transpose(a{i}) s{i} = MatMul(a{i}, t{i}) k{i} = Mul(s{i}, scale) "
                f"z{i} = Add(k{i}, m{i}) e{i} = Softmax(z{i}) h{i + 1} = MatMul(e{i}, a{i})"
            )
        else:
            rest = f"Add(a{i}, h{i})" if after == "residual" else f"LayerNormalization(a{i}, gain)"
            body.append(f"h{i + 1} = {rest}")
    constants |= {"scale": WIDTH**-0.5, "gain": np.ones(WIDTH, "f")}
    model = model_of(" ".join([*body, f"y = Neg(h{len(layers)})"]), feed, **constants)
    return onnx.shape_inference.infer_shapes(model), feed


def traced(model, *words):
    folder = Path(str(model).partition(":")[0]).with_suffix(".recording")
    assert tensortap("trace", model, *words, "--record", folder).status == 0
    return folder


def assert_agree(healthy, changed, kinds):
    for report in healthy:
        assert report.verdict in CLEARED, str(report)
    for report in changed:
        assert report.verdict in ("fault", "diverged"), str(report)
        assert kinds & set(report.culprit.ops), str(report)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("style", ["float", "half", "dynamic", "QDQ"])
def test_a_change_in_an_onnx_model(style, seed, tmp_path):
    layers, kind = layers_of(seed, CHANGES)
    model, feed = onnx_model(layers, seed)
    onnx.save(model, original := tmp_path / "original.onnx")
    keywords = {"keep_io_types": True} if style == "half" else {"op_types_to_quantize": ["MatMul"]}
    copy = original if style == "float" else lowered(model, style, tmp_path, [feed], **keywords)
    edited = onnx.load(copy)
    [node] = [node for node in edited.graph.node if node.op_type == kind]
    node.op_type = CHANGES[kind]
    onnx.save(edited, changed := tmp_path / "changed.onnx")
    np.savez(inputs := tmp_path / "inputs.npz", **feed)

    with planted(None, kind, CHANGES[kind]):
        checked = tt.check(copy, feed, budget=0)
    before = traced(copy, "--inputs", inputs)
    base = traced(original, "--inputs", inputs) if style == "half" else before
    assert_agree(
        [tt.check(copy, feed, budget=0), tt.compare(original, copy, feed), tt.diff(base, before)],
        [
            checked,
            tt.compare(original, changed, feed),
            tt.diff(base, traced(changed, "--inputs", inputs)),
        ],
        {kind, CHANGES[kind]},
    )


SOURCE = """\
import torch

def model(h, weights):
{body}
    return -h

def build():
    torch.manual_seed({seed})
    weights = [1.5 * torch.randn({width}, {width}) / {width}**0.5 for _ in range(4)]
    return model, (torch.randn({rows}, {width}).to({dtype}), [w.to({dtype}) for w in weights])
"""


def torch_model(path, layers, seed, dtype):
    body = []
    for i, (kind, after, mask) in enumerate(layers):
        body += [f"p = h @ weights[{i}]", f"a = torch.{kind}(p)"]
        if after == "attention":
            body.append(f"mask = torch.full(({ROWS}, {ROWS}), float('{mask}')).triu(1).to(a.dtype)")
            body.append(f"h = (a @ a.T * {WIDTH**-0.5} + mask).softmax(-1) @ a")
        else:
            body.append(
                "h = a + h" if after == "residual" else f"h = torch.layer_norm(a, [{WIDTH}])"
            )
    text = "\n".join(f"    {line}" for line in body)
    path.write_text(SOURCE.format(body=text, seed=seed, rows=ROWS, width=WIDTH, dtype=dtype))
    return runpy.run_path(str(path))["build"]()


@contextlib.contextmanager
def captured_as(right, wrong):
    call_backend = OutputGraph.call_user_compiler

    def tampered(self, module, *args, **kwargs):
        for node in module.graph.find_nodes(op="call_function", target=getattr(torch, right)):
            node.target = getattr(torch, wrong)
        module.recompile()
        return call_backend(self, module, *args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(OutputGraph, "call_user_compiler", tampered)
        yield


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_a_change_in_a_pytorch_model(dtype, seed, tmp_path):
    layers, kind = layers_of(seed, IN_TORCH)
    edited = [(IN_TORCH[kind] if each == kind else each, *rest) for each, *rest in layers]
    original, inputs = torch_model(tmp_path / "original.py", layers, seed, torch.float32)
    copy, narrow = torch_model(tmp_path / "same.py", layers, seed, dtype)
    changed, _ = torch_model(tmp_path / "changed.py", edited, seed, dtype)

    def compared(other):
        return tt.compare(
            original, lambda h, w: other(h.to(dtype), [x.to(dtype) for x in w]), inputs
        )

    with captured_as(kind, IN_TORCH[kind]):
        checked = tt.check(copy, narrow, backend="fx", budget=0)
    names = ("original", "same", "changed")
    base, same, after = (traced(f"{tmp_path / x}.py:build", "--backend", "fx") for x in names)
    assert_agree(
        [tt.check(copy, narrow, backend="fx", budget=0), compared(copy), tt.diff(base, same)],
        [checked, compared(changed), tt.diff(base, after)],
        {kind, IN_TORCH[kind]},
    )


def test_no_other_code_sets_a_verdict():
    """Elsewhere a verdict's name may only be compared with, or be a key of a table."""
    words, package, found = set(typing.get_args(Verdict)), Path(tt.__file__).parent, []
    for path in sorted(set(package.rglob("*.py")) - {package / "_diagnose" / "verdict.py"}):
        for node in ast.walk(ast.parse(path.read_text())):
            given = []
            if isinstance(node, ast.Call):
                given = [*node.args, *(keyword.value for keyword in node.keywords)]
            elif isinstance(node, ast.Assign | ast.Return | ast.IfExp):
                given = list(ast.iter_child_nodes(node))
            named = (x for x in given if isinstance(x, ast.Constant) and x.value in words)
            found += [f"{path.name}:{x.lineno}" for x in named]
    assert found == []
