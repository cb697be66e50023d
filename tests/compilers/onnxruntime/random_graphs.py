"""Random healthy models, made of the patterns that the optimizers look for."""

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnxruntime import quantization

ACTIVATIONS = ["Elu", "HardSigmoid", "HardSwish", "LeakyRelu", "Relu", "Sigmoid", "Tanh"]


class Builder:
    """Each layer maps a value to another of the same shape."""

    def __init__(self, seed, dtype):
        self.random = np.random.default_rng(seed)
        self.dtype = np.dtype(dtype)
        self.width = int(self.random.choice([6, 8, 16, 32]))
        self.nodes, self.weights, self.earlier = [], [], ["x"]

    def node(self, op_type, *inputs, **attributes):
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        name = f"v{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, names, [name], f"{name}_node", **attributes))
        return name

    def constant(self, value):
        array = np.asarray(value)
        array = array.astype(self.dtype) if array.dtype.kind == "f" else array
        self.weights.append(numpy_helper.from_array(array, f"c{len(self.weights)}"))
        return self.weights[-1].name

    def normal(self, *shape):
        return self.random.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))

    def pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def activation(self, x):
        return self.node(self.pick(ACTIVATIONS), x)

    def clip(self, x):
        return self.node("Clip", x, -0.5, 6.0)

    def gate(self, x):
        return self.node("Mul", x, self.node("Sigmoid", x))

    def residual(self, x):
        return self.node(self.pick(["Add", "Add", "Sub", "Max"]), x, self.pick(self.earlier))

    def build(self, count):
        layers = [self.activation, self.clip, self.gate, self.residual, *self.layers()]
        for _ in range(count):
            self.earlier.append(self.pick(layers)(self.earlier[-1]))
        x = self.random.standard_normal(self.shape()).astype(self.dtype)
        kind = helper.np_dtype_to_tensor_dtype(self.dtype)
        ends = [helper.make_tensor_value_info(n, kind, x.shape) for n in ("x", self.earlier[-1])]
        graph = helper.make_graph(self.nodes, "random", ends[:1], ends[1:], self.weights)
        opsets = [helper.make_opsetid("", 17)]
        return helper.make_model(graph, ir_version=10, opset_imports=opsets), {"x": x}


class Images(Builder):
    def shape(self):
        return (1, self.width, 8, 8)

    def layers(self):
        more = [self.normalized, self.pool, self.rescaled, self.joined, self.excited, self.turned]
        return [self.conv, self.conv, self.conv, *more]

    def conv(self, x, factor=1):
        size, group = self.pick([1, 3]), self.pick([1, 1, self.width])
        weight = self.normal(self.width, factor * self.width // group, size, size)
        bias = self.normal(self.width)
        return self.node("Conv", x, weight, bias, pads=[size // 2] * 4, group=group)

    def normalized(self, x):
        scale, bias, mean, root = (self.normal(self.width) for _ in range(4))
        return self.node("BatchNormalization", x, scale, bias, mean, 1 + root**2)

    def pool(self, x):
        op_type = self.pick(["AveragePool", "MaxPool"])
        return self.node(op_type, x, kernel_shape=[3, 3], pads=[1] * 4)

    def rescaled(self, x):
        small = self.node("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2])
        scales = numpy_helper.from_array(np.float32([1, 1, 2, 2]))
        mode = self.pick(["nearest", "linear"])
        return self.node("Resize", small, "", self.node("Constant", value=scales), mode=mode)

    def joined(self, x):
        return self.conv(self.node("Concat", x, self.pick(self.earlier), axis=1), factor=2)

    def excited(self, x):
        summary = self.conv(self.node("GlobalAveragePool", x))
        return self.node("Mul", x, self.node("Sigmoid", summary))

    def turned(self, x):
        last = self.node("Transpose", x, perm=[0, 2, 3, 1])
        return self.node("Transpose", self.activation(last), perm=[0, 3, 1, 2])


class Sequences(Builder):
    def shape(self):
        return (2, 5, self.width)

    def layers(self):
        return [self.linear, self.linear, self.norm, self.spelled_norm, self.gelu, self.attention]

    def linear(self, x):
        product = self.node("MatMul", x, self.normal(self.width, self.width))
        return self.node("Add", product, self.normal(self.width))

    def norm(self, x):
        return self.node("LayerNormalization", x, self.normal(self.width), self.normal(self.width))

    def spelled_norm(self, x):
        centered = self.node("Sub", x, self.node("ReduceMean", x, axes=[-1]))
        variance = self.node("ReduceMean", self.node("Pow", centered, 2.0), axes=[-1])
        standard = self.node("Div", centered, self.node("Sqrt", self.node("Add", variance, 1e-3)))
        scaled = self.node("Mul", standard, self.normal(self.width))
        return self.node("Add", scaled, self.normal(self.width))

    def gelu(self, x):
        share = self.node("Add", self.node("Erf", self.node("Div", x, 2**0.5)), 1.0)
        return self.node("Mul", self.node("Mul", x, share), 0.5)

    def attention(self, x):
        keys = self.node("Transpose", self.linear(x), perm=[0, 2, 1])
        scores = self.node("Div", self.node("MatMul", x, keys), self.width**0.5)
        return self.node("MatMul", self.node("Softmax", scores), x)


def random_model(seed, dtype=np.float32, layers=10):
    return (Images if seed % 2 else Sequences)(seed, dtype).build(layers)


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, feed):
        self.feeds = iter([feed])

    def get_next(self):
        return next(self.feeds, None)


def quantized(model, feed, style, folder):
    """The model after ONNX Runtime's own quantizer."""
    source, target = folder / "float.onnx", folder / "quantized.onnx"
    onnx.save(model, source)
    signed, unsigned = quantization.QuantType.QInt8, quantization.QuantType.QUInt8
    if style == "dynamic":
        quantization.quantize_dynamic(source, target, weight_type=unsigned)
    else:
        # Without the reduced range, sums saturate on processors that lack VNNI.
        quantization.quantize_static(
            source,
            target,
            Calibration(feed),
            quantization.QuantFormat["QOperator" if style == "operators" else "QDQ"],
            activation_type=signed if style == "signed" else unsigned,
            per_channel=style == "signed",
            reduce_range=True,
            # QLinearSoftmax rounds the inverse of its scale down, which is a bias and no tie.
            nodes_to_exclude=[node.name for node in model.graph.node if node.op_type == "Softmax"],
        )
    return onnx.load(target)
