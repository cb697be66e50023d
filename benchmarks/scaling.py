"""How our own cost grows with ten times the steps, and with ten times the iterations."""

import tempfile
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper

import tensortap as tt
from benchmarks.measure import Row, peak_memory, seconds

ABOUT_TENFOLD = 12


def steps():
    x = np.linspace(-1, 1, 64, dtype=np.float32)

    def cost(nodes):
        model = _chain(nodes)
        return seconds(lambda: tt.check(model, x))

    cost(20)
    ratio = cost(20_000) / cost(2_000)
    return [Row("onnxruntime: check, 20,000 nodes against 2,000", "a chain", ratio, ABOUT_TENFOLD)]


def _chain(length):
    kinds = ("Sin", "Tanh", "Neg", "Cos")
    nodes = [helper.make_node(kinds[i % 4], [f"v{i}"], [f"v{i + 1}"]) for i in range(length)]
    ends = ([helper.make_tensor_value_info(f"v{i}", TensorProto.FLOAT, [64])] for i in (0, length))
    graph = helper.make_graph(nodes, "chain", *ends)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)


def iterations():
    import torch

    layers = [torch.nn.Linear(64, 64), torch.nn.GELU(), torch.nn.Linear(64, 1)]
    model, x = torch.compile(torch.nn.Sequential(*layers)), torch.randn(32, 64)

    def train(count):
        for _ in range(count):
            model(x).sum().backward()

    def cost(count):
        with tempfile.TemporaryDirectory() as folder, tt.watch(nan=True, record=Path(folder, "r")):
            train(3)
            return seconds(lambda: train(count)), peak_memory()

    (time, memory), (long_time, long_memory) = cost(1_000), cost(10_000)
    work = "watch, 10,000 iterations against 1,000"
    return [
        Row(f"{work}: time", "an MLP", long_time / time, ABOUT_TENFOLD),
        Row(f"{work}: memory", "an MLP", long_memory / memory, 1.05),
    ]
