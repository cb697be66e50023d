"""The node tests of the onnx package: where a compiler passes one, check must clear it."""

import warnings
from collections import defaultdict

import numpy as np
import openvino
import pytest
from compilers.onnxruntime.graphs import run_plainly

import tensortap as tt

IN_FLOAT32 = {"INFERENCE_PRECISION_HINT": "f32"}


def run_in_openvino(model, feed):
    core = openvino.Core()
    compiled = core.compile_model(core.read_model(model.SerializeToString()), "CPU", IN_FLOAT32)
    return compiled({port: feed[port.any_name] for port in compiled.inputs}).to_tuple()


def passes_plainly(run, case, feed):
    try:
        for got, want in zip(run(case.model, feed), case.data_sets[0][1], strict=True):
            assert got.shape == want.shape
            if want.dtype.kind in "OU":
                np.testing.assert_array_equal(got, want)
            else:
                np.testing.assert_allclose(got, want, case.rtol, case.atol)
    except Exception:
        return False
    return True


def healthy_cases(run):
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # some cases overflow on purpose
        cases = collect_testcases(None)
    for case in cases:
        inputs = case.data_sets[0][0]
        if all(isinstance(x, np.ndarray | np.generic) for x in inputs):
            names = (value.name for value in case.model.graph.input)
            feed = dict(zip(names, map(np.asarray, inputs), strict=True))
            if passes_plainly(run, case, feed):
                yield case, feed


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "options", "run", "fewest"),
    [
        ("onnxruntime", {}, run_plainly, 1400),
        ("openvino", {"config": IN_FLOAT32}, run_in_openvino, 1000),
    ],
    ids=["onnxruntime", "openvino"],
)
def test_the_node_tests_are_cleared(backend, options, run, fewest):
    by_verdict = defaultdict(list)
    for case, feed in healthy_cases(run):
        report = tt.check(case.model, feed, backend=backend, options=options, budget=0)
        by_verdict[report.verdict].append(case.name)
    counts = {verdict: len(names) for verdict, names in by_verdict.items()}
    print(counts)
    total = sum(counts.values())
    assert total > fewest
    assert len(by_verdict["fault"]) <= 0.005 * total, by_verdict["fault"]
    assert len(by_verdict["match"] + by_verdict["benign"]) >= 0.97 * total, counts
