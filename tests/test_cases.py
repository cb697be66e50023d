"""Live compiler bugs, and harmless differences, each labelled by experiment (model-labelled).

`# culprit` marks the lines at fault, or `culprit_values` the ONNX values. A disputed case is one
where the specification is silent or the change is intended. A stage of None was not settled.
A case with the label `script` has no builder, and is checked as it is.
"""

import contextlib
import importlib.util
import json
import os
import re
import sys
from pathlib import Path

import pytest
import torch
import torch._functorch.config
from torch.utils._pytree import tree_map_only
from watch.support import python

import tensortap as tt
from tensortap._core.crashes import Crash
from tensortap._core.subject import Call
from tensortap._numerics import results
from tensortap._pipeline.choice import open_subject

pytestmark = pytest.mark.slow

FOLDER = Path(__file__).with_name("cases")
CASES, SCRIPTS = sorted(FOLDER.glob("*.py")), sorted(FOLDER.glob("field/script_*.py"))
FIELD_CASES = sorted({*FOLDER.glob("field/*.py")} - {*SCRIPTS})
FORMS = {
    "dropout": lambda y: torch.nn.functional.dropout(y, 0.1),
    "tiny": lambda y: y * 1e-7,
    "masked": lambda y: torch.cat([y.flatten(), y.new_full((1,), -1e9)]),
}
SAME_STAGE = {"decomposition": "autograd"}  # AOTAutograd applies some decompositions itself


def load(path):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class Finished(torch.nn.Module):
    """A case as real code has it, which changes neither its verdict nor its culprit."""

    def __init__(self, inner, form):
        super().__init__()
        self.inner, self.form = inner, form

    def forward(self, *inputs):
        def finish(y):
            return FORMS[self.form](y) if y.dtype == torch.float32 else y

        return tree_map_only(torch.Tensor, finish, self.inner(*inputs))


def plain_compiler_differs(case):
    if hasattr(case, "shows"):  # eager and the compiled model draw other numbers in any case
        return case.shows()
    model, inputs = case.build()
    settings = (case.CASE[key] for key in ("backend", "options", "backward"))
    subject = open_subject(model, Call.of(inputs, None), *settings)
    try:
        return bool(results.differing(subject.plain(), subject.reference()))
    except Crash:
        return True
    finally:
        subject.close()


def marked_lines(path):
    return {n for n, text in enumerate(path.read_text().splitlines(), 1) if "# culprit" in text}


def checked(path, form=None):
    """The report on a case, if it is a fault or a crash that has been put down to its culprit."""
    case = load(path)
    labels = case.CASE
    keywords = {key: labels[key] for key in ("backend", "options", "backward")}
    model, inputs = case.build()
    with torch._functorch.config.patch(labels.get("functorch", {})):
        try:
            model = Finished(model, form) if form else model
            report = tt.check(model, inputs, **keywords, budget=600)
        except tt.CompileError as error:
            report = error.report
        if labels.get("disputed"):
            assert report.verdict != "inconclusive", report
            return None
        if labels["expect"] == "benign":
            assert report.verdict in ("match", "benign"), report
            assert report.undisturbed
            return None
        if report.verdict != labels["expect"] and not plain_compiler_differs(case):
            pytest.skip("this compiler does not have the bug")

    assert report.verdict == labels["expect"], report
    culprit = report.culprit
    if marked := marked_lines(path):
        assert marked & {line.line for line in culprit.lines[:3]}, report
    else:
        assert set(labels["culprit_values"]) & set(culprit.values), report
    stages = (culprit.stage, labels["stage"] or culprit.stage)
    assert len({SAME_STAGE.get(stage, stage) for stage in stages}) == 1
    assert (culprit.pass_name or "").startswith(labels.get("pass", ""))
    assert report.workaround.verified, report
    return report


def sampled_if_it_compiles(path):
    marks = () if path.stem.startswith("ort_") else pytest.mark.sampled(every=6)
    return pytest.param(path, id=path.stem, marks=marks)


@pytest.mark.parametrize("path", [sampled_if_it_compiles(path) for path in CASES])
def test_case(path, tmp_path):
    if report := checked(path):
        assert report.workaround.scope != "backend", report
        report.save_repro(tmp_path / "repro.py")
        assert "tensortap" not in (tmp_path / "repro.py").read_text()


@pytest.mark.parametrize("path", FIELD_CASES, ids=lambda path: path.stem)
@pytest.mark.sampled(every=6)
def test_field_case(path):
    if report := checked(path):
        assert report.workaround.scope != "backend", report


def in_a_package(path):
    text = path.read_text()
    return path.stem.startswith("inductor_") and '"backward": True' not in text


@pytest.mark.parametrize("path", list(filter(in_a_package, CASES)), ids=lambda path: path.stem)
@pytest.mark.long
def test_case_as_a_package(path):
    case = load(path)
    given = case.CASE["options"]
    options = {"inductor_configs": given.get("options"), "dynamic_shapes": given.get("dynamic")}
    model, inputs = case.build()
    with contextlib.closing(open_subject(model, Call(inputs), "aoti", options, False)) as plain:
        try:
            expected, actual = plain.reference(), plain.plain()
        except Crash:
            pytest.skip("the model cannot be made into a package")
    shown = {name: x for name, x in actual.items() if not results.has_fact(x)}
    is_off = any(not results.agree(x, expected.get(name)) for name, x in shown.items())
    report = tt.check(model, inputs, backend="aoti", options=options, budget=600)
    if case.CASE.get("disputed"):
        assert report.verdict != "inconclusive", report
    elif is_off and case.CASE["expect"] == "fault":
        assert marked_lines(path) & {line.line for line in report.culprit.lines[:3]}, report
        assert report.workaround.verified, report
    else:
        assert report.verdict in ("match", "benign"), report


def numbers_printed_by(script, **variables):
    printed = python(script, env={**os.environ, **variables}).stdout
    return [float(number) for number in re.findall(r"-?\d+\.\d+", printed)]


@pytest.mark.parametrize("path", SCRIPTS, ids=lambda path: path.stem)
@pytest.mark.sampled(every=5)
def test_script(path, tmp_path):
    done = python("-m", "tensortap", "check", path, "--json", "--repro", tmp_path / "repro.py")
    if done.returncode != 1:
        in_eager = numbers_printed_by(path, TORCHDYNAMO_DISABLE="1")
        if in_eager and numbers_printed_by(path) == pytest.approx(in_eager, abs=2e-4):
            pytest.skip("this compiler does not have the bug")
    report = json.loads(done.stdout)
    assert report["verdict"] == "fault", report
    assert marked_lines(path) & {line["line"] for line in report["culprit"]["lines"][:3]}, report
    assert report["workaround"]["scope"] != "backend" and (tmp_path / "repro.py").exists(), report
    if report["culprit"]["call"] == 1:
        assert "an earlier call" in (tmp_path / "repro.py").read_text()


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("attention_softmax_over_queries", "dropout"),
        ("resize_tie_flips_argmin", "dropout"),
        ("float_floor_divide_bins", "tiny"),
        ("long_reduction_order", "tiny"),
        ("constant_cumsum_dtype", "masked"),
        ("inverse_of_upsampled_map", "masked"),
    ],
)
@pytest.mark.sampled(every=3)
def test_case_in_another_form(name, form):
    if report := checked(FOLDER / f"inductor_{name}.py", form):
        assert report.workaround.scope != "backend", report
