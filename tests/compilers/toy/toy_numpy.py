"""A toy compiler from ONNX to NumPy. It knows nothing of tensortap."""

import collections

import numpy as np
import onnx


def _gemm(a, b, c=0, transA=0, transB=0, alpha=1, beta=1):
    return alpha * (a.T if transA else a) @ (b.T if transB else b) + beta * c


ELEMENTWISE = {"Relu": lambda x: np.maximum(x, 0), "Mul": np.multiply}
ELEMENTWISE |= {name: getattr(np, name.lower()) for name in ("Abs", "Add", "Sin", "Sqrt", "Tanh")}
OPERATORS = ELEMENTWISE | {
    "Gemm": _gemm,
    "ReduceSum": lambda x, axes, keepdims=1, **_: x.sum(tuple(axes), keepdims=bool(keepdims)),
}

# An operand is the name of a value, or an expression that has been fused into this one.
Expression = collections.namedtuple("Expression", "operator attributes operands")


def fuse(kernels, outputs):
    """Compute an elementwise result inside its only reader."""
    readers = collections.Counter([*outputs, *(x for k in kernels.values() for x in k.operands)])
    for kernel in list(kernels.values()):
        for i, name in enumerate(kernel.operands):
            if readers[name] == 1 and name in kernels and kernels[name].operator in ELEMENTWISE:
                kernel.operands[i] = kernels.pop(name)


PASSES = {"fuse": fuse}


class Program:
    def __init__(self, model, disabled=()):
        self.weights = {x.name: onnx.numpy_helper.to_array(x) for x in model.graph.initializer}
        self.outputs = [value.name for value in model.graph.output]
        self.kernels = {}
        for node in model.graph.node:
            attributes = {x.name: onnx.helper.get_attribute_value(x) for x in node.attribute}
            self.kernels[node.output[0]] = Expression(node.op_type, attributes, [*node.input])
        for name in (name for name in PASSES if name not in disabled):
            PASSES[name](self.kernels, self.outputs)

    def run(self, feed, after_kernel=lambda name, value: None):
        values = {**self.weights, **feed}

        def evaluate(x):
            if isinstance(x, str):
                return values[x]
            with np.errstate(all="ignore"):
                return np.asarray(OPERATORS[x.operator](*map(evaluate, x.operands), **x.attributes))

        for name, kernel in self.kernels.items():
            values[name] = evaluate(kernel)
            after_kernel(name, values[name])
        return [values[name] for name in self.outputs]
