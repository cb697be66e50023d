"""The time of a whole check of each Inductor case, beside PyTorch's bisector and minifier."""

import contextlib
import importlib.util
import io
import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch._inductor.compiler_bisector import CompilerBisector
from torch.utils import _pytree as pytree

import tensortap as tt
from benchmarks.measure import Row, in_new_process, seconds, with_cold_cache

CASES = Path(__file__).parents[1] / "tests" / "cases"


def against_bisector():
    paths = [path for path in sorted(CASES.glob("inductor_*.py")) if _is_fault(path)]
    ours, theirs = [], 0.0
    with tempfile.TemporaryDirectory() as seed:
        in_new_process(_warm_up, cache=seed)
        for path in paths:
            ours.append(with_cold_cache(_check, path, seed=seed))
            theirs += with_cold_cache(_bisect, path, seed=seed)
    time, *counts = map(sum, zip(*ours, strict=True))
    remark = "of {}: {} with the line first, {} among three, {} with the stage"
    remark = remark.format(len(paths), *counts)
    return [Row("inductor: check against the bisector", "the cases", time / theirs, 1, remark)]


def minifier():
    """It shrinks only a graph that fails its own test of accuracy, so that is the most it finds."""
    paths = [path for path in sorted(CASES.glob("inductor_*.py")) if _is_fault(path)]
    with ThreadPoolExecutor(os.cpu_count()) as pool:  # nothing is timed
        noticed = sum(pool.map(lambda path: in_new_process(_is_noticed, path), paths))
    remark = f"{noticed} of {len(paths)}"
    return [
        Row(
            "peer: faults that the minifier notices",
            "the cases",
            noticed / len(paths),
            remark=remark,
        )
    ]


def _is_noticed(path):
    case = _load(path)
    for stage in ("aot", "dynamo"):
        torch._dynamo.reset()
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            settings = {"repro_after": stage, "repro_level": 4, "debug_dir_root": folder}
            try:
                with (
                    torch._dynamo.config.patch(settings),
                    torch._inductor.config.patch(fx_graph_cache=False),
                ):
                    _compiled_results(case)
            except Exception as error:
                if "Bad accuracy" in str(error):
                    return True
    return False


def _is_fault(path):
    labels = _load(path).CASE
    return labels["expect"] == "fault" and not labels.get("disputed")


def _warm_up():
    """Once on a machine, Inductor probes the CPU and precompiles a header. Neither side pays."""
    torch.compile(lambda x: x + 1)(torch.ones(4))


def _load(path):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    case = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(case)
    return case


def _check(path):
    """Its seconds, and whether the labels bear out its first line, one of three, and its stage."""
    case, reports = _load(path), []
    keywords = {key: case.CASE[key] for key in ("options", "backward")}
    time = seconds(lambda: reports.append(tt.check(*case.build(), **keywords)))
    if not (culprit := reports[0].culprit):
        return time, False, False, False
    source = path.read_text().splitlines()
    right = [x.file == str(path) and "# culprit" in source[x.line - 1] for x in culprit.lines]
    return time, any(right[:1]), any(right[:3]), culprit.stage == case.CASE["stage"]


def _bisect(path):
    case = _load(path)

    def agrees():
        torch._dynamo.reset()
        try:
            actual = _compiled_results(case)
            torch.testing.assert_close(actual, _results(case, lambda model: model), equal_nan=True)
        except Exception:
            return False
        return True

    sys.stdout = io.StringIO()  # for good, since it prints as the process ends too
    return seconds(lambda: CompilerBisector.do_bisect(agrees))


def _results(case, wrap):
    model, inputs = case.build()
    with torch.set_grad_enabled(case.CASE["backward"]):
        outputs = pytree.tree_leaves(wrap(model)(*inputs))
    state = model.state_dict(keep_vars=True) if isinstance(model, torch.nn.Module) else {}
    tensors = [x for x in (*inputs, *state.values()) if isinstance(x, torch.Tensor)]
    if case.CASE["backward"]:
        torch.manual_seed(0)
        roots = [x for x in outputs if x.requires_grad]
        torch.autograd.backward(roots, [torch.randn_like(x) for x in roots])
    return outputs, tensors, [x.grad for x in tensors]


def _compiled_results(case):
    return _results(case, lambda model: torch.compile(model, **case.CASE["options"]))
