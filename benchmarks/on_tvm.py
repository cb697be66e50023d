"""Observing a model under TVM."""

import dataclasses
import tempfile

import onnx
import tvm
from tvm.relax.frontend.onnx import from_onnx

import tensortap as tt
from benchmarks import models, observing
from benchmarks.measure import in_new_process

# TVM's untuned CPU kernels take many seconds on the usual inputs, and about one on these.
SIZES = {"distilgpt2": 4, "resnet-50": 96, "MiniLM": 64}


def observe(name):
    return list(_rows(name, SIZES[name]))


def short_steps():
    """Our cost for a step is fixed, so it weighs more on a tiny input."""
    row = next(_rows("resnet-50", 32))
    return [dataclasses.replace(row, work=f"{row.work}, a 32x32 image", limit=None)]


def _rows(name, size):
    with tempfile.TemporaryDirectory() as folder:
        path, inputs = in_new_process(models.in_onnx, name, folder, size)
        module = from_onnx(onnx.load(path), {key: list(x.shape) for key, x in inputs.items()})
        program = tt.load(path, inputs, backend="tvm")
    main = tvm.relax.VirtualMachine(tvm.compile(module, "llvm"), tvm.cpu())["main"]
    tensors = [tvm.runtime.tensor(x) for x in inputs.values()]
    return observing.rows("tvm", name, program, lambda: main(*tensors))
