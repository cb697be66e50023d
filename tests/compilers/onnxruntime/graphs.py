"""Small ONNX models from a few lines of text, and ways to run them without tensortap."""

import contextlib
import runpy

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
from onnx import helper, numpy_helper


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def model_of(body, feed, opset=18, outputs=("y",), **constants):
    """`body` is in ONNX's text syntax. Python floats become float32 and integers int64."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1]>'
    model = onnx.parser.parse_model(f"{header} main () => () {{ {body} }}")
    for name, value in feed.items():
        dtype = helper.np_dtype_to_tensor_dtype(value.dtype)
        model.graph.input.append(helper.make_tensor_value_info(name, dtype, value.shape))
    for name, value in constants.items():
        array = np.asarray(value)
        if array.dtype == np.float64 and not isinstance(value, np.ndarray | np.generic):
            array = array.astype(np.float32)
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
    return model


def run_plainly(model, feed, optimized=True, **keywords):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    if not optimized:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    given = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(given, options, **keywords).run(None, feed)


def skip_unless_it_runs(model, feed, optimized=True):
    try:
        run_plainly(model, feed, optimized)
    except Exception as error:
        pytest.skip(f"this runtime cannot run the model: {error}")


def agree(actual, expected, tolerance=1e-4):
    return all(
        a.shape == e.shape and np.allclose(a, e, tolerance, tolerance, equal_nan=True)
        for a, e in zip(actual, expected, strict=True)
    )


def values_of(program, *args, **keywords):
    values = {}
    program.run(*args, callback=values.__setitem__, **keywords)
    return values


@contextlib.contextmanager
def planted(name, right, wrong):
    """Makes every session compute the value `name`, or any, with `wrong` for `right`."""
    session = onnxruntime.InferenceSession

    def tampered(given, *args, **keywords):
        model = onnx.load_from_string(given) if isinstance(given, bytes) else onnx.load(given)
        for node in model.graph.node:
            if node.op_type == right and name in (node.output[0], None):
                node.op_type = wrong
        return session(model.SerializeToString(), *args, **keywords)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(onnxruntime, "InferenceSession", tampered)
        yield


def printed_workaround(report):
    """The block under the heading, which a user can copy as it is."""
    assert f"Workaround (verified):\n{report.workaround.text}\n" in str(report)
    return report.workaround.text


def exit_status(script):
    with pytest.raises(SystemExit) as stopped:
        runpy.run_path(str(script), run_name="__main__")
        raise SystemExit(0)
    return stopped.value.code
