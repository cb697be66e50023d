"""The node tests of the onnx package: where ONNX Runtime passes one, check must clear it."""

import warnings
from collections import defaultdict

import numpy as np
import pytest
from compilers.onnxruntime.graphs import run_plainly

import tensortap as tt


def passes_plainly(case, feed):
    try:
        for got, want in zip(run_plainly(case.model, feed), case.data_sets[0][1], strict=True):
            assert got.shape == want.shape
            if want.dtype.kind in "OU":
                np.testing.assert_array_equal(got, want)
            else:
                np.testing.assert_allclose(got, want, case.rtol, case.atol)
    except Exception:
        return False
    return True


def healthy_cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # some cases overflow on purpose
        cases = collect_testcases(None)
    for case in cases:
        inputs = case.data_sets[0][0]
        if all(isinstance(x, np.ndarray | np.generic) for x in inputs):
            names = (value.name for value in case.model.graph.input)
            feed = dict(zip(names, map(np.asarray, inputs), strict=True))
            if passes_plainly(case, feed):
                yield case, feed


@pytest.mark.slow
def test_the_node_tests_are_cleared():
    by_verdict = defaultdict(list)
    for case, feed in healthy_cases():
        by_verdict[tt.check(case.model, feed, budget=0).verdict].append(case.name)
    counts = {verdict: len(names) for verdict, names in by_verdict.items()}
    print(counts)
    total = sum(counts.values())
    assert total > 1400
    assert len(by_verdict["fault"]) <= 0.005 * total, by_verdict["fault"]
    assert len(by_verdict["match"] + by_verdict["benign"]) >= 0.97 * total, counts
