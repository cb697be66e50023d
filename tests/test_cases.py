"""Live compiler bugs, and harmless differences, each labelled by experiment (model-labelled).

`# culprit` marks the lines at fault, or `culprit_values` the ONNX values. A disputed case is one
where the specification is silent or the change is intended.
"""

import importlib.util
import sys
from pathlib import Path

import pytest

import tensortap as tt
from tensortap._backends import open_subject
from tensortap._core.subject import Call
from tensortap._numerics import results

CASES = sorted(Path(__file__).with_name("cases").glob("*.py"))
SAME_STAGE = {"decomposition": "autograd"}  # AOTAutograd applies some decompositions itself


def load(path):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def plain_compiler_differs(case):
    model, inputs = case.build()
    settings = (case.CASE[key] for key in ("backend", "options", "backward"))
    subject = open_subject(model, Call.of(inputs, None), *settings)
    try:
        return bool(results.differing(subject.plain(), subject.reference()))
    finally:
        subject.close()


@pytest.mark.slow
@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_case(path, tmp_path):
    case = load(path)
    labels = case.CASE
    keywords = {key: labels[key] for key in ("backend", "options", "backward")}
    report = tt.check(*case.build(), **keywords, budget=600)
    if labels.get("disputed"):
        assert report.verdict != "inconclusive", report
        return
    if labels["expect"] == "benign":
        assert report.verdict in ("match", "benign"), report
        assert report.undisturbed
        return
    if report.verdict != "fault" and not plain_compiler_differs(case):
        pytest.skip("this compiler does not have the bug")

    assert report.verdict == "fault", report
    culprit = report.culprit
    marked = {n for n, text in enumerate(path.read_text().splitlines(), 1) if "# culprit" in text}
    if marked:
        assert marked & {line.line for line in culprit.lines[:3]}, report
    else:
        assert set(labels["culprit_values"]) & set(culprit.values), report
    assert len({SAME_STAGE.get(stage, stage) for stage in (culprit.stage, labels["stage"])}) == 1
    assert (culprit.pass_name or "").startswith(labels.get("pass", ""))
    report.save_repro(tmp_path / "repro.py")
    assert "tensortap" not in (tmp_path / "repro.py").read_text()
