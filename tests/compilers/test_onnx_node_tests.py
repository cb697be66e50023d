"""The node tests of the onnx package: where a compiler passes one, check must clear it."""

import functools
import multiprocessing
import warnings
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import numpy as np
import pytest
from compilers.onnxruntime.graphs import run_plainly
from compilers.openvino.plainly import IN_FLOAT32, run_in_openvino

import tensortap as tt


@functools.cache
def node_tests():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # some cases overflow on purpose
        return collect_testcases(None)


def outputs_of_each(run, calls):
    """None where it fails. They run in another process, which some of them crash."""
    while calls:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            while calls:
                outcome = pool.submit(run, *calls.pop(0))
                yield None if outcome.exception() else outcome.result()
                if isinstance(outcome.exception(), BrokenProcessPool):
                    break


def passes(case, outputs):
    try:
        for got, want in zip(outputs, case.data_sets[0][1], strict=True):
            assert got.shape == want.shape
            if want.dtype.kind in "OU":
                np.testing.assert_array_equal(got, want)
            else:
                np.testing.assert_allclose(got, want, case.rtol, case.atol)
    except Exception:
        return False
    return True


def healthy_cases(run):
    feeds = []
    for case in node_tests():
        inputs = case.data_sets[0][0]
        if all(isinstance(x, np.ndarray | np.generic) for x in inputs):
            names = (value.name for value in case.model.graph.input)
            feeds.append((case, dict(zip(names, map(np.asarray, inputs), strict=True))))
    outputs = outputs_of_each(run, [(case.model, feed) for case, feed in feeds])
    return [(case, feed) for (case, feed), x in zip(feeds, outputs, strict=True) if passes(case, x)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "options", "run", "fewest"),
    [
        ("onnxruntime", {}, run_plainly, 1400),
        pytest.param(
            "openvino", {"config": IN_FLOAT32}, run_in_openvino, 1400, marks=pytest.mark.long
        ),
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
