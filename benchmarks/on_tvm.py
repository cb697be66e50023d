"""Observing and checking a model under TVM."""

import dataclasses
import tempfile

import onnx
import tvm
from tvm.relax.frontend.onnx import from_onnx

import tensortap as tt
from benchmarks import models, observing
from benchmarks.measure import Row, in_new_process, seconds

# TVM's untuned CPU kernels take many seconds on the usual inputs, and about one on these.
SIZES = {"distilgpt2": 4, "resnet-50": 96, "MiniLM": 64}


def observe(name):
    return list(_rows(name, SIZES[name]))


def check(name):
    with tempfile.TemporaryDirectory() as folder:
        path, inputs = in_new_process(models.in_onnx, name, folder, SIZES[name])
        plain = in_new_process(_compile_and_run, path, inputs)
        time, verdict = in_new_process(_check, path, inputs)
    return [Row("tvm: check, time", name, time / plain, remark=verdict)]


def _compile_and_run(path, inputs):
    return seconds(lambda: _plain(path, inputs)())


def _check(path, inputs):
    reports = []
    time = seconds(lambda: reports.append(tt.check(path, inputs, backend="tvm")))
    return time, reports[0].verdict


def short_steps():
    """Our cost for a step is fixed, so it weighs more on a tiny input."""
    row = next(_rows("resnet-50", 32))
    return [dataclasses.replace(row, work=f"{row.work}, a 32x32 image")]


def _rows(name, size):
    with tempfile.TemporaryDirectory() as folder:
        path, inputs = in_new_process(models.in_onnx, name, folder, size)
        program, plain = tt.load(path, inputs, backend="tvm"), _plain(path, inputs)
    return observing.rows("tvm", name, program, plain)


def _plain(path, inputs):
    module = from_onnx(onnx.load(path), {key: list(x.shape) for key, x in inputs.items()})
    main = tvm.relax.VirtualMachine(tvm.compile(module, "llvm"), tvm.cpu())["main"]
    tensors = [tvm.runtime.tensor(x) for x in inputs.values()]
    return lambda: main(*tensors)
