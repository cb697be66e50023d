"""Writes float.onnx, its copy int8.onnx, and samples. One layer has an outlying weight."""

from pathlib import Path

import numpy as np
import onnx
import onnx.parser
from onnxruntime.quantization import QuantType, quantize_dynamic

GRAPH = """
<ir_version: 10, opset_import: ["": 18]>
mlp (float[batch, 64] x) => (float[batch, 64] y) {
    [first] a = MatMul(x, w0)
    b = Relu(a)
    [second] c = MatMul(b, w1)
    d = Relu(c)
    [third] e = MatMul(d, w2)
    f = Relu(e)
    [last] y = MatMul(f, w3)
}"""

random = np.random.default_rng(0)
weights = {f"w{i}": random.standard_normal((64, 64), np.float32) / 6 for i in range(4)}
weights["w1"][:, 0], weights["w2"][0, 0] = 0, 40  # it meets only zeros, but sets the scale
model = onnx.parser.parse_model(GRAPH)
model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in weights.items())
onnx.save(model, "float.onnx")
quantize_dynamic("float.onnx", "int8.onnx", weight_type=QuantType.QUInt8)

Path("samples").mkdir(exist_ok=True)
for number in range(3):
    np.save(f"samples/{number}.npy", random.standard_normal((8, 64), np.float32))
