"""Relax modules, and passes that get them wrong."""

import contextlib

import numpy as np
import pytest
import tvm
from tvm import relax
from tvm.script import ir as I
from tvm.script import relax as R
from tvm.script import tirx as T

Matrix = R.Tensor((3, 4), "float32")


def matrix(rows=3, columns=4, seed=0):
    return np.random.default_rng(seed).standard_normal((rows, columns)).astype("float32")


WEIGHT = matrix(4, 4, seed=1)


@I.ir_module
class Layers:
    """Its names are those that FuseOps gives to other values."""

    @R.function
    def main(x: Matrix):
        with R.dataflow():
            lv3 = R.permute_dims(R.const(WEIGHT))
            lv2 = R.matmul(x, lv3)
            lv1 = R.sin(lv2)
            lv = R.add(lv1, x)
            lv4 = R.matmul(lv, lv3)
            lv5 = R.sin(lv4)
            lv6 = R.add(lv5, lv)
            flat = R.reshape(lv6, (12,))
            out = R.nn.softmax(flat)
            R.output(out)
        return out


def layers(x):
    values = {"lv3": WEIGHT.T}
    for product, sine, total in [("lv2", "lv1", "lv"), ("lv4", "lv5", "lv6")]:
        values[product] = x @ WEIGHT.T
        values[sine] = np.sin(values[product])
        values[total] = x = values[sine] + x
    return values | {"flat": x.ravel(), "out": np.exp(x.ravel()) / np.exp(x).sum()}


@I.ir_module
class Branching:
    @R.function(private=True)
    def wave(x: R.Tensor(("n", 4), "float32")) -> R.Tensor(("n", 4), "float32"):
        with R.dataflow():
            doubled = R.add(x, x)
            y = R.sin(doubled)
            R.output(y)
        return y

    @R.function
    def main(x: R.Tensor(("n", 4), "float32"), flag: R.Tensor((), "bool")):
        n = T.int64()
        with R.dataflow():
            halves = R.split(x, 2, axis=1)
            right = halves[1]
            ramp = R.arange(0, n, 1, "float32")
            unused = R.reshape(x, (n * 4,))  # noqa: F841
            folded = R.reshape(x, (n * 2, 2))
            R.output(right, ramp, folded)
        if flag:
            once = Branching.wave(x)
            chosen = Branching.wave(once)
        else:
            negated = R.negative(x)
            chosen = R.exp(negated)
        total = R.sum(chosen)
        return (total, (right, ramp), folded)


@I.ir_module
class Convolution:
    """All its axes are equally long, so no shape tells one layout from another."""

    @R.function
    def main(x: R.Tensor((1, 4, 4, 4), "float32")):
        with R.dataflow():
            mixed = R.nn.conv2d(x, R.const(WEIGHT.reshape(4, 4, 1, 1)))
            positive = R.nn.relu(mixed)
            out = R.add(positive, x)
            R.output(out)
        return out


@I.ir_module
class HandWritten:
    @T.prim_func(private=True, s_tir=True)
    def triple(a: T.Buffer((3, 4), "float32"), b: T.Buffer((3, 4), "float32")):
        for i, j in T.grid(3, 4):
            with T.sblock("b"):
                vi, vj = T.axis.remap("SS", [i, j])
                b[vi, vj] = a[vi, vj] * T.float32(3)

    @T.prim_func(private=True, s_tir=True)
    def increment(a: T.Buffer((3, 4), "float32")):
        for i in T.unroll(3):
            for j in T.vectorized(4):
                a[i, j] = a[i, j] + T.float32(1)

    @R.function
    def main(x: Matrix):
        m = T.int64()
        with R.dataflow():
            tripled = R.call_tir(HandWritten.triple, (x,), Matrix)
            raised = R.call_tir_inplace(HandWritten.increment, (tripled,), [0], Matrix)
            rounded = R.floor(raised)
            distinct = R.unique(rounded)
            sized = R.match_cast(distinct, R.Tensor((m,), "float32"))
            out = R.sin(sized)
            R.output(out)
        return out


def replacing(wrong, right, name):
    """A pass that calls the operator `wrong` wherever `right` is called."""

    @relax.expr_functor.mutator
    class Replace(relax.PyExprMutator):
        def visit_call_(self, call):
            call = super().visit_call_(call)
            is_hit = isinstance(call.op, tvm.ir.Op) and call.op.name == right
            return wrong(*call.args) if is_hit else call

    @relax.transform.function_pass(opt_level=0, name=name)
    def apply(function, module, context):
        return Replace(module).visit_expr(function)

    return apply


WRONG_SINE = """
from tvm import relax
sine = relax.op.sin
relax.op.sin = lambda x: sine(x) * relax.const(1.01, "float32")
"""


@contextlib.contextmanager
def wrong_sine_everywhere(folder):
    """The importers translate the sine wrongly, in this process and in those that it starts."""
    (folder / "sitecustomize.py").write_text(WRONG_SINE)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(folder))
        patch.setattr(relax.op, "sin", relax.op.sin)
        exec(WRONG_SINE, {})
        yield


def with_pass(planted):
    fusing = relax.get_default_pipeline(tvm.target.Target("llvm"))
    return {"pipeline": tvm.transform.Sequential([planted, fusing])}
