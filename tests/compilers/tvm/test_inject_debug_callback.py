"""InjectDebugCallback, on the real VM under both pipelines."""

# In TVMScript an assignment is a binding, which is what these tests are about.
# ruff: noqa: RET504

import numpy as np
import pytest
import tvm
from tvm import relax
from tvm.script import ir as I
from tvm.script import relax as R
from tvm.script import tirx as T

import tensortap as tt
from tensortap.relax import InjectDebugCallback

X = np.arange(4, dtype="float32") - 1
Vector = R.Tensor((4,), "float32")


@pytest.fixture(params=["default", "fusing"])
def run(request):
    """Compiles a module and calls it, with `...` in the callback's place."""

    def run(module, *args, function="main"):
        assert relax.analysis.check_well_formed(module)
        target = tvm.target.Target("llvm")
        fusing = request.param == "fusing"
        pipeline = relax.get_default_pipeline(target) if fusing else "default"
        vm = relax.VirtualMachine(tvm.compile(module, target, relax_pipeline=pipeline), tvm.cpu())
        seen = []

        def convert(arg):
            if arg is ...:
                return lambda name, value: seen.append((name, plain(value)))
            return [convert(x) for x in arg] if isinstance(arg, list) else tvm.runtime.tensor(arg)

        return plain(vm[function](*map(convert, args))), seen

    return run


def plain(value):
    if isinstance(value, tvm.runtime.Tensor):
        return value.numpy().tolist()
    return value if isinstance(value, int) else [plain(item) for item in value]


def expect(**values):
    return [(name, np.asarray(value).tolist()) for name, value in values.items()]


@I.ir_module
class Dataflow:
    @R.function
    def main(A: Vector):
        with R.dataflow():
            B = R.add(A, A)
            C = R.multiply(B, A)
            D = R.nn.relu(C)
            R.output(D)
        return D


@I.ir_module
class Branches:
    @R.function
    def main(flag: R.Tensor((), "bool"), A: Vector):
        if flag:
            B = R.add(A, A)
            out = R.add(B, A)
        else:
            C = R.multiply(A, A)
            out = R.negative(C)
        return out


@I.ir_module
class Calls:
    @R.function
    def double(x: Vector) -> Vector:
        doubled = R.add(x, x)
        return doubled

    @R.function(private=True)
    def relay(x: Vector) -> Vector:
        relayed = Calls.double(x)
        return relayed

    @R.function(private=True)
    def relay_again(x: Vector) -> Vector:
        relayed = Calls.relay(x)
        return relayed

    @R.function(private=True)
    def square(x: Vector) -> Vector:
        with R.dataflow():
            squared = R.multiply(x, x)
            R.output(squared)
        return squared

    @R.function
    def main(A: Vector):
        with R.dataflow():
            B = Calls.relay_again(A)
            C = Calls.square(B)
            R.output(C)
        return C


@I.ir_module
class Weighted:
    @R.function
    def layer(x: Vector, weight: Vector) -> Vector:
        R.func_attr({"num_input": 1})
        scaled = R.multiply(x, weight)
        return scaled

    @R.function
    def main(A: Vector, weight: Vector):
        R.func_attr({"num_input": 1})
        B = Weighted.layer(A, weight)
        return B


def test_each_binding_of_a_dataflow_block_is_reported_in_order(run):
    result, seen = run(InjectDebugCallback()(Dataflow), X, ...)
    assert seen == expect(B=2 * X, C=2 * X * X, D=2 * X * X)
    assert result == (2 * X * X).tolist()


def test_only_the_branch_that_runs_is_reported(run):
    module = InjectDebugCallback()(Branches)
    for flag, first, last in [(True, expect(B=2 * X), 3 * X), (False, expect(C=X * X), -X * X)]:
        _, seen = run(module, np.array(flag), X, ...)
        assert seen[:1] == first
        assert [value for _, value in seen[1:]] == [last.tolist()] * 2
        assert seen[-1][0] == "out"


def test_tuples_shapes_and_match_cast(run):
    @I.ir_module
    class Module:
        @R.function
        def main(A: R.Tensor(dtype="float32", ndim=1)):
            n = T.int64()
            B = R.match_cast(A, R.Tensor((n,), "float32"))
            C = R.add(B, B)
            pair = (B, C)
            D = pair[1]
            shape = R.shape_of(D)
            return (D, shape)

    _, seen = run(InjectDebugCallback()(Module), X, ...)
    assert seen == expect(B=X, C=2 * X, pair=[X, 2 * X], D=2 * X, shape=[4])


def test_the_callback_is_passed_on_through_private_functions(run):
    module = InjectDebugCallback()(Calls)
    assert run(module, X, ...)[1] == expect(doubled=2 * X, B=2 * X, C=4 * X * X)
    assert run(module, X, ..., function="double")[1] == expect(doubled=2 * X)
    assert [param.name for param in module["relay"].params] == ["x", "debug_callback"]
    tvm.ir.assert_structural_equal(module["square"], Calls["square"])


def test_recursion(run):
    @I.ir_module
    class Module:
        @R.function
        def main(n: R.Tensor((), "int32")) -> R.Tensor((), "int32"):
            more = R.greater(n, R.const(0, "int32"))
            if more:
                fewer = R.subtract(n, R.const(1, "int32"))
                out = Module.main(fewer)
            else:
                out = n
            return out

    _, seen = run(InjectDebugCallback()(Module), np.array(3, "int32"), ...)
    assert [value for name, value in seen if name == "fewer"] == [2, 1, 0]


def test_the_callback_comes_before_the_weights(run):
    module = InjectDebugCallback()(Weighted)
    assert [param.name for param in module["main"].params] == ["A", "debug_callback", "weight"]
    assert module["main"].attrs["num_input"] == 2
    assert run(module, X, ..., X + 1)[1] == expect(scaled=X * (X + 1), B=X * (X + 1))


def test_weights_can_still_be_bundled(run):
    module = InjectDebugCallback()(tvm.IRModule({"layer": Weighted["layer"]}))
    bundled = relax.transform.BundleModelParams()(module)
    assert run(bundled, X, ..., [X + 1], function="layer")[1] == expect(scaled=X * (X + 1))


def test_constants_numbers_and_unused_bindings_are_reported(run):
    @I.ir_module
    class Module:
        @R.function
        def main(A: Vector):
            with R.dataflow():
                constant = R.const(X)
                folded = R.add(constant, constant)
                three = R.prim_value(3)  # noqa: F841
                unused = R.multiply(A, folded)  # noqa: F841
                R.output()
            return A

    _, seen = run(InjectDebugCallback()(Module), X, ...)
    assert seen == expect(constant=X, folded=2 * X, three=3, unused=2 * X * X)


def test_after_fusion_it_reports_the_fused_kernels(run):
    fused = InjectDebugCallback()(relax.get_pipeline("zero")(Dataflow))
    assert [value for _, value in run(fused, X, ...)[1]] == [(2 * X * X).tolist()]


@pytest.mark.parametrize("module", [Dataflow, Branches, Calls, Weighted])
def test_a_second_application_changes_nothing_and_the_input_is_kept(module):
    before = module.script()
    once = InjectDebugCallback()(module)
    tvm.ir.assert_structural_equal(tvm.transform.Sequential([InjectDebugCallback()])(once), once)
    assert module.script() == before != once.script()
    assert relax.analysis.check_well_formed(module)


def test_a_function_used_as_a_value_is_refused():
    @I.ir_module
    class Module:
        @R.function
        def other(x: Vector) -> Vector:
            return x

        @R.function
        def main():
            return Module.other

    with pytest.raises(tt.Error, match="uses 'other' as a value"):
        InjectDebugCallback()(Module)
