"""Forms of ONNX models, and settings of their runtimes, that are valid though seldom seen."""

import ml_dtypes
import numpy as np
import onnx
import onnx.parser
import pytest

import tensortap as tt
from tensortap._compilers.onnxruntime.options import Options
from tensortap._models.onnx.graph import OnnxGraph

HEADER = '<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1, "local": 1]>'
CLEARED = ("match", "benign")


def numbers(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype(np.float32)


def onnx_model(text, header=HEADER, **weights):
    model = onnx.parser.parse_model(header + text)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, k) for k, x in weights.items())
    for at, node in enumerate(model.graph.node):
        node.name = f"node{at}"
    return model


def product():
    text = "g (float[4, 64] x) => (float[4, 64] y) { a = MatMul(x, w) y = Relu(a) }"
    return onnx_model(text, w=numbers(64, 64))


# ONNX Runtime's quantization tools


def in_four_bits(model, **settings):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(model, block_size=32, is_symmetric=True, **settings)
    quantizer.process()
    return quantizer.model.model


def test_a_four_bit_product_that_asks_for_accuracy_level_4_is_not_a_fault():
    report = tt.check(in_four_bits(product(), accuracy_level=4), numbers(4, 64), budget=0)
    assert report.verdict in CLEARED, report


def test_a_four_bit_embedding_can_be_checked():
    text = "g (int64[6] ids) => (float[6, 64] y) { y = Gather(table, ids) }"
    model = in_four_bits(
        onnx_model(text, table=numbers(50, 64)),
        op_types_to_quantize=("Gather",),
        quant_axes=(("Gather", 1),),
    )
    assert tt.check(model, np.arange(6), budget=0).verdict in CLEARED


def test_four_bit_weights_behind_the_runtimes_own_dequantize_can_be_checked():
    text = """g (float[4] x) => (float[4] y) {
        w = com.microsoft.DequantizeLinear(levels, scale) y = Mul(x, w)
    }"""
    levels = np.array([-3, 0, 2, 7]).astype(ml_dtypes.int4)
    model = onnx_model(text, levels=levels, scale=np.array(0.5, np.float32))
    assert tt.check(model, numbers(4), budget=0).verdict in CLEARED


@pytest.mark.parametrize(
    "provider",
    [
        ("OpenVINOExecutionProvider", {"device_type": "GPU"}),
        ("OpenVINOExecutionProvider", {"device_type": "NPU"}),
        "CoreMLExecutionProvider",
    ],
    ids=["openvino-gpu", "openvino-npu", "coreml"],
)
def test_a_provider_that_computes_in_float16_by_default_is_held_to_that(provider):
    (op,) = (x for x in OnnxGraph(product()).source.operations if x.kind == "MatMul")
    assert Options(providers=(provider,)).precision(op, [numbers(4, 64), numbers(64, 64)])


# The ONNX specification


def with_a_default_attribute():
    return onnx_model("""
        g (float[2] x) => (float[2] y) { y = local.Leaky(x) }
        <domain: "local", opset_import: ["": 21]>
        Leaky <slope: float = 0.5> (a) => (b) { b = LeakyRelu <alpha: float = @slope> (a) }
    """)


def test_a_loaded_model_keeps_the_default_of_a_functions_attribute():
    (found,) = tt.load(with_a_default_attribute(), -np.ones(2, np.float32)).run()
    assert found.tolist() == [-0.5, -0.5]


def test_the_reference_keeps_the_default_of_a_functions_attribute():
    report = tt.check(with_a_default_attribute(), -np.ones(2, np.float32), budget=0)
    assert report.verdict == "match", report


@pytest.fixture
def saving(monkeypatch, tmp_path):
    """With a limit of 1,000 bytes in place of protobuf's 2 GB."""
    from tensortap._models.onnx import saving

    monkeypatch.setattr(saving, "MOST_INLINE_BYTES", 1000)
    monkeypatch.chdir(tmp_path)
    return saving


def test_a_large_model_can_be_saved_in_the_current_folder(saving, tmp_path):
    saving.save(product(), tmp_path / "repaired.onnx")
    assert onnx.load(tmp_path / "repaired.onnx").graph.initializer[0].raw_data


def test_a_large_model_can_be_checked_beside_an_exported_one(saving, tmp_path):
    (tmp_path / "model.onnx.data").write_bytes(b"the weights of some export")
    assert tt.check(product(), numbers(4, 64), budget=0).verdict in CLEARED


def test_weights_in_constant_nodes_count_towards_the_size_limit(saving):
    model = product()
    weight = model.graph.initializer.pop()
    model.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["w"], value=weight))
    with saving.loadable(model) as given:
        assert not isinstance(given, onnx.ModelProto)


# OpenVINO


@pytest.fixture
def on_openvino(monkeypatch, tmp_path):
    monkeypatch.setenv("OPENVINO_TELEMETRY_OPTOUT", "1")
    pytest.importorskip("openvino")
    monkeypatch.chdir(tmp_path)

    def check(model, inputs, **options):
        return tt.check(model, inputs, backend="openvino", options=options, budget=0)

    return check


def test_openvino_is_fed_an_input_that_it_has_renamed(on_openvino):
    model = onnx_model("g (float[4] x) => (float[4] y) { a = Dropout(x) y = Sin(a) }")
    assert on_openvino(model, numbers(4)).verdict in CLEARED


@pytest.mark.parametrize(
    "config", [{"ENABLE_STARTUP_FALLBACK": "NO"}, {"MULTI_DEVICE_PRIORITIES": "CPU"}], ids=str
)
def test_the_device_auto_takes_its_own_properties(on_openvino, config):
    assert on_openvino(product(), numbers(4, 64), device="AUTO", config=config).verdict in CLEARED


def test_openvino_takes_its_own_constant_for_the_number_of_streams(on_openvino):
    from openvino.properties import streams

    config = {streams.num: streams.Num.AUTO}
    assert on_openvino(product(), numbers(4, 64), config=config).verdict in CLEARED


def test_a_cache_folder_given_as_a_path_is_the_one_that_is_written(on_openvino, tmp_path):
    on_openvino(product(), numbers(4, 64), config={"CACHE_DIR": tmp_path / "far" / "cache"})
    assert not (tmp_path / "cache").exists()


def test_an_output_in_float8e8m0_is_read_as_numbers_and_not_as_bits(on_openvino):
    text = "g (float[2] x) => (float8e8m0[2] y) { y = Cast <to = 24> (x) }"
    model = onnx_model(text, '<ir_version: 12, opset_import: ["": 24]>')
    report = on_openvino(model, np.array([2, 4], np.float32))
    assert report.verdict == "match", report
