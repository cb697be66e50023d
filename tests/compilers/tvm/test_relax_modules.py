"""A Relax module as the model."""

import subprocess
import sys
import threading

import numpy as np
import pytest
import tvm
import tvm_ffi
from compilers.tvm.modules import (
    Branching,
    Convolution,
    HandWritten,
    Layers,
    layers,
    matrix,
    replacing,
    with_pass,
)
from tvm import relax

import tensortap as tt
from tensortap._compilers.tvm import support
from tensortap._core import lines

both_pipelines = pytest.mark.parametrize("pipeline", ["default", "fusing"])


def values_of(program, *args, **keywords):
    seen = {}
    program.run(*args, callback=seen.__setitem__, **keywords)
    return seen


@pytest.fixture(scope="module")
def fused():
    return tt.load(Layers, matrix(), options={"pipeline": "fusing"})


@pytest.mark.parametrize("pipeline", ["default", "fusing", "zero"])
def test_every_binding_is_found_under_its_own_name(pipeline):
    program = tt.load(Layers, matrix(), options={"pipeline": pipeline})
    x = matrix(seed=5)
    seen = values_of(program, x, include_fused=True)
    assert list(seen) == list(layers(x))
    for name, expected in layers(x).items():
        np.testing.assert_allclose(seen[name], expected, atol=1e-5, err_msg=name)
        np.testing.assert_array_equal(program.get_output(name, x), seen[name])


def test_the_steps_are_the_kernels_of_a_plain_compile(fused):
    assert [step.name for step in fused.steps] == ["lv", "lv6", "flat", "out"]
    assert fused.steps[1].ops[-3:] == ("matmul", "sin", "add")
    assert "lv6 = R.add(lv5, lv)" in str(fused.steps[1])
    assert lines.source_text(fused.steps[1].lines[0]) == "lv6 = R.add(lv5, lv)"
    target = tvm.target.Target("llvm")
    executable = tvm.compile(Layers, target, relax_pipeline=relax.get_default_pipeline(target))
    plain = relax.VirtualMachine(executable, tvm.cpu())["main"](tvm.runtime.tensor(matrix()))
    np.testing.assert_array_equal(fused.run(callback=lambda name, value: None), plain.numpy())


def test_tvm_tensors_go_in_and_are_filled(fused):
    out = tvm.runtime.empty((3, 4), "float32")
    assert fused.get_output(0, {"x": tvm.runtime.tensor(matrix())}, out=out) is out
    np.testing.assert_array_equal(out.numpy(), fused.get_output("lv"))


def test_a_callback_may_use_the_program_and_so_may_another_thread(fused):
    expected, found = fused.get_output("lv", matrix(seed=2)), []

    def look(*_):
        found.append(fused.get_output("lv", matrix(seed=2)))

    other = threading.Thread(target=fused.run, kwargs={"callback": look})
    other.start()
    result = fused.run(callback=look)
    other.join()
    np.testing.assert_array_equal(result, fused.run())
    assert len(found) == 8 and all(np.array_equal(value, expected) for value in found)


def test_an_interrupt_in_a_callback_arrives_as_it_is(fused):
    def interrupt(name, value):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fused.run(callback=interrupt)


@both_pipelines
def test_branches_calls_and_symbolic_shapes(pipeline):
    program = tt.load(Branching, (matrix(), True), options={"pipeline": pipeline})
    x = matrix(rows=5)
    taken = values_of(program, (x, True), include_fused=True)
    np.testing.assert_allclose(taken["wave.doubled"], 2 * x)
    np.testing.assert_allclose(taken["wave.doubled_1"], 2 * np.sin(2 * x), atol=1e-6)
    np.testing.assert_array_equal(taken["ramp"], range(5))
    np.testing.assert_array_equal(taken["right"], x[:, 2:])
    other = values_of(program, (x, False))
    np.testing.assert_allclose(other["chosen"], np.exp(-x), rtol=1e-5)
    assert "negated" in other and "negated" not in taken and "once" not in other
    total, (_, ramp), _ = program.run((x, False))
    assert total == other["total"] and len(ramp) == 5


@pytest.mark.parametrize(
    ("module", "inputs", "pipeline"),
    [(Branching, (matrix(), True), "fusing"), (HandWritten, matrix(), "default")],
)
def test_a_healthy_module_matches_in_every_step(module, inputs, pipeline):
    report = tt.check(module, inputs, options={"pipeline": pipeline})
    assert (report.verdict, report.undisturbed, report.unchecked) == ("match", True, ())
    (warning,) = report.warnings
    assert "TVM's own code" in warning


def test_a_value_in_another_layout_is_not_shown_under_its_old_name():
    x = matrix(16, 4).reshape(1, 4, 4, 4)
    converting = relax.transform.ConvertLayout({"relax.nn.conv2d": ["NHWC", "OHWI"]})
    options = {"pipeline": tvm.transform.Sequential([converting])}
    seen = values_of(tt.load(Convolution, x, options=options), include_fused=True)
    for name, expected in values_of(tt.load(Convolution, x)).items():
        np.testing.assert_allclose(seen[name], expected, atol=1e-5, err_msg=name)


def test_a_name_that_a_pass_gives_to_another_value_misleads_nobody():
    options = {"pipeline": tvm.transform.Sequential([relax.transform.ToMixedPrecision()])}
    seen = values_of(tt.load(Layers, matrix(), options=options), include_fused=True)
    for name, expected in layers(matrix()).items():
        np.testing.assert_allclose(seen[name], expected, atol=0.02, err_msg=name)


def test_kernels_that_are_written_by_hand_or_write_in_place():
    x = matrix()
    seen = values_of(tt.load(HandWritten, x))
    np.testing.assert_array_equal(seen["tripled"], 3 * x)
    np.testing.assert_array_equal(seen["raised"], 3 * x + 1)
    np.testing.assert_array_equal(seen["sized"], np.unique(np.floor(3 * x + 1)))


@pytest.mark.parametrize(
    ("module", "inputs", "wrong", "value"),
    [
        (Layers, matrix(), relax.op.cos, "lv1"),
        pytest.param(Layers, matrix(), lambda x: x, "lv1", marks=pytest.mark.slow),
        pytest.param(Branching, (matrix(), True), relax.op.cos, "wave.y", marks=pytest.mark.slow),
    ],
)
def test_a_faulty_pass_is_named_and_turned_off(module, inputs, wrong, value):
    options = with_pass(replacing(wrong, "relax.sin", "Planted"))
    report = tt.check(module, inputs, options=options)
    culprit = report.culprit
    assert (culprit.stage, culprit.pass_name, culprit.values) == ("graph-pass", "Planted", (value,))
    assert "R.sin" in lines.source_text(culprit.lines[0])
    assert (report.workaround.scope, report.workaround.verified) == ("pass", True)
    pasted = {"tvm": tvm, "load": lambda: tt.load(module, inputs, options=options)}
    exec(f"{report.workaround.text}\n    program = load()", pasted)
    expected = tt.load(module, inputs).get_output(value)
    np.testing.assert_allclose(pasted["program"].get_output(value), expected, atol=1e-6)


def test_a_faulty_pass_over_the_kernels_is_named(monkeypatch):
    def swap(call):
        is_sine = getattr(call.op, "name", "") == "tirx.sin"
        return tvm.tirx.cos(*call.args) if is_sine else call

    @tvm.tirx.transform.prim_func_pass(opt_level=0, name="tirx.UnrollLoop")
    def planted(function, module, context):
        return function.with_body(tvm_ffi.structural_map(function.body, (tvm.ir.Call, swap)))

    monkeypatch.setattr(tvm.tirx.transform, "UnrollLoop", lambda: planted)
    report = tt.check(Layers, matrix())
    culprit = report.culprit
    assert (culprit.stage, culprit.pass_name, culprit.ops) == (
        "codegen",
        "tirx.UnrollLoop",
        ("sin",),
    )
    assert "disabled_pass=['tirx.UnrollLoop']" in report.workaround.text


PLANT = """
import tvm.relax
from compilers.tvm.modules import replacing
planted = replacing(tvm.relax.op.cos, "relax.sin", "Bad")
fusing = tvm.relax.get_default_pipeline
tvm.relax.get_default_pipeline = lambda target: tvm.transform.Sequential([planted, fusing(target)])
"""


@pytest.mark.slow
def test_a_reproducer_fails_only_while_the_fault_is_there(tmp_path, monkeypatch, pytestconfig):
    monkeypatch.setattr(relax, "get_default_pipeline", relax.get_default_pipeline)
    exec(PLANT, {})
    (tmp_path / "sitecustomize.py").write_text(PLANT)
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{pytestconfig.rootpath / 'tests'}")
    report = tt.check(Branching, (matrix(), True), options={"pipeline": "fusing"})
    report.save_repro(tmp_path / "repro.py")
    assert "R.sin" in (tmp_path / "repro.py").read_text()
    monkeypatch.delenv("PYTHONPATH")
    assert subprocess.run([sys.executable, tmp_path / "repro.py"]).returncode == 0


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ((), {}, "'x' is missing"),
        ((matrix(), matrix()), {}, "Too many inputs"),
        ({"y": matrix()}, {}, "No input is named 'y'"),
        (matrix(4, 3), {}, r"shape \[4, 3\], but the model takes \[3, 4\]"),
        (matrix().astype("float64"), {}, "Convert it to float32"),
        (matrix(), {"pipeline": "fast"}, "one of: fusing, zero, default"),
        (matrix(), {"target": "abacus"}, "not a TVM target"),
        (matrix(), {"opt_level": 3}, "Choose: target, pipeline"),
    ],
)
def test_bad_input_is_explained(inputs, options, message):
    with pytest.raises(tt.Error, match=message):
        tt.load(Layers, inputs, options=options)


def test_a_module_needs_one_function_to_run():
    function = Layers["main"]
    functions = {name: function.with_attr("global_symbol", name) for name in ("first", "second")}
    with pytest.raises(tt.Error, match="It exposes: first, second"):
        tt.load(tvm.IRModule(functions), matrix())
    assert tt.load(tvm.IRModule({"first": functions["first"]}), matrix()).steps


def test_a_missing_api_is_reported_with_both_versions(monkeypatch):
    monkeypatch.delattr(relax.VirtualMachine, "set_instrument")
    with pytest.raises(tt.Error, match=f"{tvm.__version__}.*set_instrument.*{support.SUPPORTED}"):
        tt.load(Layers, matrix())
