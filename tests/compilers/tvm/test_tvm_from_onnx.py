"""An ONNX model on TVM."""

import contextlib
import subprocess
import sys

import numpy as np
import onnx
import onnx.parser
import pytest
import tvm
from compilers.tvm.modules import WEIGHT, matrix, replacing, with_pass, wrong_sine_everywhere
from tvm import relax
from tvm.relax.frontend.onnx import onnx_frontend
from tvm.relax.transform.legalize_ops.common import register_legalize

import tensortap as tt
from tensortap._compilers.tvm import onnx_workarounds


def model_of(graph, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 19]> {graph}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, k) for k, x in weights.items())
    return model


def layers(activation="Sin"):
    graph = f"""
    layers (float[n, 4] x) => (float[n, 4] y) {{
        turned = Transpose(w)
        product = Gemm(x, turned, b)
        wave = {activation}(product)
        y = Add(wave, x)
    }}"""
    return model_of(graph, w=WEIGHT, b=WEIGHT[0])


def run_pasted(text, model, *inputs):
    pasted = {"model": model}
    exec(text, pasted)
    vm = relax.VirtualMachine(tvm.compile(pasted["mod"], "llvm"), tvm.cpu())
    return vm["main"](*map(tvm.runtime.tensor, inputs)).numpy()


@pytest.mark.parametrize("pipeline", ["default", "fusing"])
def test_values_have_the_names_of_the_onnx_graph(pipeline, tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(layers(), path, save_as_external_data=True, size_threshold=0)
    program = tt.load(path, matrix(), backend="tvm", options={"pipeline": pipeline})
    x = matrix(rows=7)
    product = x @ WEIGHT.T + WEIGHT[0]
    for name, value in [("turned", WEIGHT.T), ("product", product), ("wave", np.sin(product))]:
        np.testing.assert_allclose(program.get_output(name, {"x": x}), value, atol=1e-5)
    np.testing.assert_allclose(program.run(x)[0], np.sin(product) + x, atol=1e-5)


def test_if_tuples_shapes_and_outputs_that_no_kernel_computes():
    graph = """
    parts (float[3, 4] x, bool flag) => (float[3, 2] y, int64[2] size, float[3, 4] same) {
        left, right = Split <axis=1, num_outputs=2> (x)
        y = If(flag) <
            then_branch = a () => (float[3, 2] sum) { sum = Add(left, right) },
            else_branch = b () => (float[3, 2] twice) { once = Neg(left) twice = Exp(once) }
        >
        size = Shape(x)
        same = Identity(x)
    }"""
    report = tt.check(model_of(graph), (matrix(), False), backend="tvm")
    assert (report.verdict, report.undisturbed, report.unchecked) == ("match", True, ())
    program = tt.load(model_of(graph), (matrix(), False), backend="tvm")
    np.testing.assert_array_equal(program.get_output("size"), [3, 4])
    taken = program.get_output("y", (matrix(), True))
    np.testing.assert_array_equal(taken, matrix()[:, :2] + matrix()[:, 2:])


def test_shapes_are_fixed_where_tvm_cannot_leave_them_open(monkeypatch):
    def needs_sizes(cls, builder, inputs, attributes, params):
        return relax.op.reshape(relax.op.sin(inputs[0]), [int(x) for x in inputs[0].ty.shape])

    monkeypatch.setattr(onnx_frontend.Sin, "_impl_v7", classmethod(needs_sizes))
    report = tt.check(layers(), matrix(), backend="tvm")
    assert report.verdict == "match" and "shape_dict" in report.warnings[-1]
    assert tt.load(layers(), matrix(), backend="tvm").run(matrix(rows=2))[0].shape == (2, 4)


@pytest.mark.parametrize(
    ("kind", "remedy"), [("Sin", "ReferenceEvaluator"), ("Softsign", "inline")]
)
def test_a_fault_of_the_importer_is_located_and_avoided(kind, remedy, monkeypatch):
    (expected,) = tt.load(layers(kind), matrix(), backend="tvm").run()
    converter = getattr(onnx_frontend, kind)
    wrong = classmethod(lambda cls, opset: lambda builder, x, *_: relax.op.tanh(x[0]))
    monkeypatch.setattr(converter, "get_converter", wrong)
    report = tt.check(layers(kind), matrix(), backend="tvm", options={"pipeline": "fusing"})
    assert (report.culprit.stage, report.culprit.values) == ("conversion", ("wave",))
    assert report.workaround.scope == "operation" and remedy in report.workaround.text
    cured = run_pasted(report.workaround.text, layers(kind), matrix())
    np.testing.assert_allclose(cured, expected, atol=1e-5)


def test_one_workaround_cures_several_nodes(monkeypatch):
    graph = """
    twice (float[3, 4] x) => (float[3, 4] y) {
        first = Sin(x)
        size = Shape(x)
        second = Expand(first, size)
        y = Sin(second)
    }"""
    wrong = classmethod(lambda cls, opset: lambda builder, x, *_: relax.op.tanh(x[0]))
    monkeypatch.setattr(onnx_frontend.Sin, "get_converter", wrong)
    monkeypatch.setattr(onnx_frontend.Expand, "get_converter", wrong)
    report = tt.check(model_of(graph), matrix(), backend="tvm")
    assert report.culprit.values == ("first",) and len(report.warnings) == 2
    cured = run_pasted(report.workaround.text, model_of(graph), matrix())
    np.testing.assert_allclose(cured, np.sin(np.sin(matrix())), atol=1e-6)


def test_a_node_is_left_to_onnxruntime_where_the_onnx_reference_fails(monkeypatch):
    pytest.importorskip("onnxruntime")
    (expected,) = tt.load(layers(), matrix(), backend="tvm").run()
    wrong = classmethod(lambda cls, opset: lambda builder, x, *_: relax.op.tanh(x[0]))
    monkeypatch.setattr(onnx_frontend.Sin, "get_converter", wrong)
    monkeypatch.setitem(onnx_workarounds._RUNNERS, "onnx.reference", "None")
    text = tt.check(layers(), matrix(), backend="tvm").workaround.text
    assert "InferenceSession" in text
    np.testing.assert_allclose(run_pasted(text, layers(), matrix()), expected, atol=1e-5)


def test_a_sequence_among_the_outputs_does_not_displace_the_others():
    graph = """
    parts (float[3, 4] x) => (seq(float[1, 4]) rows, float[3, 4] y) {
        rows = SplitToSequence(x, one)
        y = Sin(x)
    }"""
    report = tt.check(model_of(graph, one=np.array(1)), matrix(), backend="tvm")
    assert (report.verdict, report.warnings) == ("match", ())


def test_sums_that_stay_in_half_precision_are_only_rounding():
    graph = """
    half (float16[4, 200] x) => (float16[4, 200] y) {
        product = MatMul(x, w)
        y = Softmax(product)
    }"""
    model = model_of(graph, w=(matrix(200, 200) / 4).astype("float16"))
    report = tt.check(model, matrix(4, 200).astype("float16"), backend="tvm")
    assert (report.verdict, report.cause, report.warnings) == ("benign", "rounding", ())


def test_a_weight_that_the_importer_folds_wrongly_is_located(monkeypatch):
    untouched = classmethod(lambda cls, opset: lambda builder, x, *_: x[0])
    monkeypatch.setattr(onnx_frontend.Transpose, "get_converter", untouched)
    culprit = tt.check(layers(), matrix(), backend="tvm").culprit
    assert (culprit.stage, culprit.values) == ("conversion", ("turned",))


@contextlib.contextmanager
def negated_kernel(name):
    operator = tvm.ir.Op.get(name)
    right = operator.get_attr("FLegalize")

    def wrong(builder, call):
        return builder.call_te(tvm.topi.negative, builder.emit(right(builder, call)))

    try:
        operator.reset_attr("FLegalize")
        register_legalize(name, wrong)
        yield
    finally:
        operator.reset_attr("FLegalize")
        register_legalize(name, right)


POOL = "MaxPool <kernel_shape=[2, 3], strides=[2, 1], dilations=[1, 2], pads=[1, 0, 0, 2]>"


@pytest.mark.parametrize(("node", "operator"), [("Sin", "sin"), (POOL, "nn.max_pool2d")])
def test_a_kernel_that_disobeys_its_operator_is_told_from_the_importer(node, operator, monkeypatch):
    model = model_of(f"one (float[1, 1, 6, 6] x) => (float[1, 1, h, w] y) {{ y = {node} (x) }}")
    x = matrix(6, 6).reshape(1, 1, 6, 6)
    with negated_kernel(f"relax.{operator}"):
        assert tt.check(model, x, backend="tvm", budget=0).culprit.stage == "codegen"

    converter = getattr(onnx_frontend, model.graph.node[0].op_type)
    right = converter.get_converter(19)
    wrong = classmethod(lambda cls, opset: lambda *args: relax.op.negative(right(*args)))
    monkeypatch.setattr(converter, "get_converter", wrong)
    assert tt.check(model, x, backend="tvm", budget=0).culprit.stage == "conversion"


def test_a_faulty_pass_is_told_from_the_importer():
    options = with_pass(replacing(relax.op.cos, "relax.sin", "Planted"))
    culprit = tt.check(layers(), matrix(), backend="tvm", options=options).culprit
    assert (culprit.stage, culprit.pass_name, culprit.values) == (
        "graph-pass",
        "Planted",
        ("wave",),
    )


def test_an_operator_that_tvm_lacks_is_named():
    model = model_of("det (float[4, 4] x) => (float y) { y = Det(x) }")
    with pytest.raises(tt.Error, match=r"(?s)cannot import the model.*y = Det\(x\)"):
        tt.load(model, WEIGHT, backend="tvm")


def test_it_needs_no_torch(tmp_path):
    onnx.save(layers(), tmp_path / "model.onnx")
    code = (
        "import sys; sys.modules['torch'] = None; import numpy, tensortap;"
        "print(tensortap.check('model.onnx', numpy.ones((2, 4), 'f'), backend='tvm').verdict)"
    )
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout == "match\n", done.stderr


@pytest.mark.slow
def test_a_reproducer_fails_only_while_the_fault_is_there(tmp_path):
    with wrong_sine_everywhere(tmp_path):
        tt.check(layers(), matrix(), backend="tvm").save_repro(tmp_path / "repro.py")
    assert "Gemm" not in (tmp_path / "repro.py").read_text()
    assert subprocess.run([sys.executable, tmp_path / "repro.py"]).returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize("pipeline", ["default", "fusing"])
def test_minilm_is_cleared(pipeline):
    hub = pytest.importorskip("huggingface_hub")
    path = hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    ids = np.random.default_rng(0).integers(1000, 20000, (1, 16))
    feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
    report = tt.check(path, feed, backend="tvm", options={"pipeline": pipeline})
    assert report.verdict in ("match", "benign") and report.undisturbed, report
    assert not report.warnings
    assert report.coverage.checked > 0.95 * report.coverage.steps
