"""The one reproducer template: it fails on the fault, and passes on what is only rounding."""

import numpy as np
import onnx.parser
import pytest

from tensortap._compilers.onnxruntime.options import Options
from tensortap._core.experiments import Code, WrongResult
from tensortap._core.findings import Mismatch
from tensortap._diagnose.reproducer import Reproducer
from tensortap._models.onnx.fragment import GraphCutter
from tensortap._models.onnx.graph import OnnxGraph

RIGHT = np.linspace(-1, 1, 9, dtype=np.float32)
MASKED = np.append(RIGHT, np.float32(-1e9))
LEVELS = np.arange(9, dtype=np.int64) + 2**60


def passes(seen, expected, actual):
    """Whether the script that was made for `seen` accepts `actual`."""
    text = Reproducer.of(WrongResult(Mismatch(""), seen, expected, "Wrong.", Code)).text
    try:
        exec(text, {"actual": actual, "expected": expected})
    except SystemExit as stop:
        assert stop.code == 1
        return False
    return True


@pytest.mark.parametrize(
    ("wrong", "right"),
    [
        (RIGHT * 1.001, RIGHT),
        (RIGHT * 1.05e-9, RIGHT * 1e-9),
        (np.where(MASKED < -1, MASKED * np.float32(1 + 2e-7), MASKED * 1.05), MASKED),
        (RIGHT * np.nan, RIGHT),
        (RIGHT.astype(np.float64), RIGHT),
        (RIGHT[1:], RIGHT),
        (RIGHT * (1 + 1.1j), RIGHT * (1 + 1j)),
    ],
    ids=["slight", "tiny", "masked", "nan", "dtype", "shape", "imaginary"],
)
def test_it_fails_on_the_fault_and_passes_on_rounding(wrong, right):
    assert not passes(wrong, right, wrong)
    assert passes(wrong, right, right * np.float32(1 + 3e-7))


def test_integers_compare_exactly():
    assert not passes(LEVELS + 1, LEVELS, LEVELS + 1)
    assert passes(LEVELS + 1, LEVELS, LEVELS)


def test_stray_memory_that_was_huge_once_does_not_loosen_it():
    assert not passes(np.full_like(RIGHT, 1e30), RIGHT, np.zeros_like(RIGHT))


def test_an_onnx_fragment_has_no_notes_and_its_session_no_private_settings():
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 19]>
    g (bool c, float[2] x) => (float[2] y) {
        y = If(c) <then_branch = t () => (float[2] a) { a = Neg(x) },
                   else_branch = e () => (float[2] b) { b = Abs(x) }> }""")
    branch = model.graph.node[0].attribute[0].g
    for part in (model, branch, branch.node[0], branch.output[0]):
        part.doc_string = part.metadata_props.add(key="a").value = "secret"
    graph, feed = OnnxGraph(model), {"c": np.array(True), "x": RIGHT[:2]}
    fragment = GraphCutter(graph, feed).cut(graph.source.operations)
    assert b"secret" not in fragment.model.SerializeToString()
    entries = {"ep.context_file_path": "secret", "session.x64quantprecision": "1"}
    text = "".join(Options(providers=(("P", {"at": "/secret"}),), session_config=entries).code())
    assert "secret" not in text and "x64quantprecision" in text
