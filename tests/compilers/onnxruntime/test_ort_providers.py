"""The CUDA provider, imitated on the CPU, and releases that are too old."""

import types

import numpy as np
import onnx
import onnxruntime
import pytest
from compilers.onnxruntime.graphs import model_of, normal

import tensortap as tt

CUDA = "CUDAExecutionProvider"


def with_copies(path):
    """As the runtime saves a graph whose first node runs on the device, and its last does not."""
    model = onnx.load(path, load_external_data=False)
    first, *rest = model.graph.node
    given, made = first.input[0], first.output[0]
    first.input[0], first.output[0] = f"{given}_{CUDA}", f"{made}_{CUDA}"
    copy_in = onnx.helper.make_node("MemcpyFromHost", [given], [first.input[0]])
    copy_out = onnx.helper.make_node("MemcpyToHost", [first.output[0]], [made])
    del model.graph.node[:]
    model.graph.node.extend([copy_in, first, copy_out, *rest])
    onnx.save(model, path)


@pytest.fixture
def cuda(monkeypatch):
    """A provider that saves copy nodes, and cuts its input `x` to TF32 whatever it is told."""

    class Session(onnxruntime.InferenceSession):
        def __init__(self, model, settings, providers, **keywords):
            super().__init__(model, settings, ["CPUExecutionProvider"], **keywords)
            if settings.optimized_model_filepath:
                with_copies(settings.optimized_model_filepath)

        def get_providers(self):
            return [CUDA, *super().get_providers()]

        def get_provider_graph_assignment_info(self):
            return [types.SimpleNamespace(ep_name=CUDA)]

        def run(self, names, feed):
            cut = (
                {"x": (feed["x"].view(np.int32) & ~0x1FFF).view(np.float32)} if "x" in feed else {}
            )
            return super().run(names, {**feed, **cut})

    monkeypatch.setattr(onnxruntime, "InferenceSession", Session)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA])
    feed = {"x": normal(16, 64)}
    model = model_of("h = MatMul(x, w) y = Sin(h)", feed, w=normal(64, 64) / 8)
    return lambda provider: tt.check(model, feed, options={"providers": [provider]}, budget=0)


def test_tf32_is_benign_and_names_its_option(cuda):
    report = cuda(CUDA)
    assert report.verdict == "benign" and "use_tf32" in str(report), report
    assert (report.coverage.checked, report.coverage.steps, report.warnings) == (2, 2, ())


def test_tf32_is_a_fault_where_it_was_turned_off(cuda):
    report = cuda((CUDA, {"use_tf32": "0"}))
    assert (report.verdict, report.culprit.values) == ("fault", ("h",)), report


def test_an_old_release_is_refused_by_its_version(monkeypatch):
    monkeypatch.setattr(onnxruntime, "__version__", "1.22.1")
    feed = {"x": normal(4)}
    with pytest.raises(tt.Error, match=r"onnxruntime 1\.22\.1\. Install version 1\.23"):
        tt.check(model_of("y = Sin(x)", feed), feed)


@pytest.mark.skipif(
    "AzureExecutionProvider" not in onnxruntime.get_available_providers()
    or not hasattr(onnxruntime.InferenceSession, "get_provider_graph_assignment_info"),
    reason="it needs a provider that takes no node, and a release that tells",
)
def test_a_provider_that_takes_no_node_is_told():
    feed, options = {"x": normal(4)}, {"providers": ["AzureExecutionProvider"]}
    report = tt.check(model_of("y = Sin(x)", feed), feed, options=options)
    assert "AzureExecutionProvider took no node" in " ".join(report.warnings), report


def test_no_session_gets_a_cached_engine_of_tensorrt(monkeypatch):
    given, name = [], "TensorrtExecutionProvider"

    class Session(onnxruntime.InferenceSession):
        def __init__(self, model, settings, providers, **keywords):
            super().__init__(model, settings, ["CPUExecutionProvider"], **keywords)
            given.extend(providers)

        def get_providers(self):
            return [name]

    monkeypatch.setattr(onnxruntime, "InferenceSession", Session)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [name])
    feed, provider = {"x": normal(4)}, (name, {"trt_engine_cache_enable": True, "device_id": 0})
    report = tt.check(model_of("y = Sin(x)", feed), feed, options={"providers": [provider]})
    assert given and all(x == (name, {"device_id": 0}) for x in given)
    assert "cache of engines was not used" in " ".join(report.warnings)
