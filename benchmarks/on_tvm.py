"""Observing a model under TVM."""

import tempfile

import onnx
import tvm
from tvm.relax.frontend.onnx import from_onnx

import tensortap as tt
from benchmarks import models, observing
from benchmarks.measure import in_new_process

SIZE = 32  # TVM's untuned CPU kernels take many seconds on the usual inputs


def observe(name):
    with tempfile.TemporaryDirectory() as folder:
        path, inputs = in_new_process(models.in_onnx, name, folder, SIZE)
        module = from_onnx(onnx.load(path), {key: list(x.shape) for key, x in inputs.items()})
        program = tt.load(path, inputs, backend="tvm")
    main = tvm.relax.VirtualMachine(tvm.compile(module, "llvm"), tvm.cpu())["main"]
    tensors = [tvm.runtime.tensor(x) for x in inputs.values()]
    return list(observing.rows("tvm", name, program, lambda: main(*tensors)))
