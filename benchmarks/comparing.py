"""Comparing a model with its export, and ranking what quantization costs."""

import contextlib
import copy
import logging
import statistics
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import onnxruntime
from onnxruntime import quantization
from onnxruntime.quantization import qdq_loss_debug

import tensortap as tt
from benchmarks import models
from benchmarks.measure import FEWEST_ROUNDS, Row, in_new_process, peak_memory, seconds

SENTENCES = """\
The ferry leaves the harbour at seven, unless the fog is too thick.
She repaired the old radio with parts from a broken television.
Prices for wheat rose sharply after the dry summer.
How do I reset the password of my account?
A small dog ran across the road and into the park.
The committee will publish its report early next year.
He has played the cello since he was six.
Water boils at a lower temperature in the mountains.
Please send the invoice to our new address.
The library stays open until midnight during exams.
Nobody knows who painted the ceiling of this chapel.
Our train was late, so we missed the first act.
Bees find their way home by the position of the sun.
This recipe needs two eggs, some flour and a little salt.
The new bridge shortens the journey by half an hour.
Is it going to rain tomorrow?
The doctor told him to rest for a week.
They sold the farm and moved to the city.
A compiler turns source code into machine instructions.""".splitlines()
RANKED_ON, KEPT = 4, 6
MOST_LEFT = {"static": 0.45, "dynamic": 0.55}


def with_its_export(name):
    with tempfile.TemporaryDirectory() as folder:
        path, inputs = in_new_process(models.in_onnx, name, folder)
        both, ours = (in_new_process(_memory_of, x, name, path, inputs) for x in (False, True))
    aim = 1.3 if name == "SmolLM2" else 1.5
    return [Row("compare with the export, peak memory", name, ours / both, aim)]


def _memory_of(compares, name, path, inputs):
    import torch

    model, x = models.in_torch(name)
    if compares:
        wrapper = lambda **given: model(next(iter(given.values())))  # noqa: E731
        assert tt.compare(wrapper, path, inputs).verdict in ("match", "benign")
    else:
        with torch.no_grad():
            expected = model(x)
        actual = onnxruntime.InferenceSession(path).run(None, inputs)[0]
        assert actual.shape == expected.shape
    return peak_memory()


def invariance(name):
    """Against the same calls, made again from copies of their arguments."""
    import torch
    from transformers import AutoTokenizer

    from tensortap._models.pytorch.side import TorchSide

    model = models.in_torch(name)[0].inner
    tokenizer = AutoTokenizer.from_pretrained(models.MODELS[name][0])
    inputs = dict(tokenizer(SENTENCES[:2], padding=True, return_tensors="pt"))
    calls, advance = [], TorchSide.advance

    def noting(side, *given):
        calls.append(copy.deepcopy(side.call))
        return advance(side, *given)

    with mock.patch.object(TorchSide, "advance", noting):
        report = tt.invariance(model, inputs)
    assert report.verdict in ("match", "benign") and report.calls == len(calls), report

    def plain():
        fresh = copy.deepcopy(calls)
        with torch.no_grad():
            return seconds(lambda: [len(model(*x.args, **x.kwargs)) for x in fresh])

    ratios = [seconds(lambda: tt.invariance(model, inputs)) / plain() for _ in range(5)]
    remark = f"{len(calls)} calls"
    return [Row("invariance, against its plain calls", name, statistics.median(ratios), 3, remark)]


def size():
    import torch

    def time_for(layers):
        torch.manual_seed(0)
        pairs = [(torch.nn.Linear(16, 16), torch.nn.LayerNorm(16)) for _ in range(layers)]
        tanh, relu = (
            torch.nn.Sequential(*(x for pair in pairs for x in (*pair, bend)))
            for bend in (torch.nn.Tanh(), torch.nn.ReLU())
        )
        return seconds(lambda: tt.compare(tanh, relu, torch.randn(4, 16)))

    time_for(10)
    return [
        Row(
            "compare 1,000 layers that all differ, against 100",
            "",
            time_for(1000) / time_for(100),
            12,
        )
    ]


class _Feeds(quantization.CalibrationDataReader):
    def __init__(self, feeds):
        self.feeds = iter(feeds)

    def get_next(self):
        return next(self.feeds, None)


def quantized(style):
    from transformers import AutoTokenizer

    logging.disable(logging.WARNING)
    tokenizer = AutoTokenizer.from_pretrained(models.MODELS["MiniLM"][0])
    feeds = [dict(tokenizer([text], return_tensors="np")) for text in SENTENCES]
    seen, unseen = feeds[:RANKED_ON], feeds[RANKED_ON:]
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        path = models.in_onnx("MiniLM", folder)[0]
        session = onnxruntime.InferenceSession(path)
        expected = [session.run(None, feed)[0] for feed in unseen]

        def error_keeping(nodes):
            session = onnxruntime.InferenceSession(_quantize(style, path, seen, nodes))
            pairs = ((session.run(None, x)[0], y) for x, y in zip(unseen, expected, strict=True))
            return statistics.mean(
                float(np.linalg.norm(x - y) / np.linalg.norm(y)) for x, y in pairs
            )

        whole = error_keeping([])
        other, costs = _quantize(style, path, seen, []), []
        for _ in range(FEWEST_ROUNDS):
            runs = (seconds(lambda: [session.run(None, feed) for feed in seen]) for _ in range(15))
            plain = statistics.median(runs)
            ranked, taken = _ranking(path, other, seen)
            costs.append(taken / len(ranked) / plain)
        ours = error_keeping(ranked[:KEPT]) / whole
        peers = min(map(error_keeping, _peers_choices(path, seen, ranked))) / whole
    return [
        Row(
            f"{style} int8: error left by our six nodes",
            "MiniLM",
            ours,
            MOST_LEFT[style],
            f"of {whole:.3f}",
        ),
        Row(f"peer: {style} int8, left by qdq_loss_debug's six", "MiniLM", peers),
        Row(f"{style} int8: ours against the peer's", "MiniLM", ours / peers, 1),
        Row(
            f"{style} int8: plain runs for each node and call",
            "MiniLM",
            statistics.median(costs),
            3,
        ),
    ]


def _quantize(style, path, feeds, kept):
    settings = {"op_types_to_quantize": ["MatMul"], "nodes_to_exclude": list(kept)}
    if style == "static":
        quantization.quantize_static(path, "int8.onnx", _Feeds(feeds), **settings)
    else:
        quantization.quantize_dynamic(path, "int8.onnx", **settings)
    return "int8.onnx"


def _ranking(path, other, feeds):
    """The nodes in order, and the seconds of the whole comparison but for making sessions."""
    making, reports, create = [], [], onnxruntime.InferenceSession.__init__

    def timed(*args, **kwargs):
        making.append(seconds(lambda: create(*args, **kwargs)))

    with mock.patch.object(onnxruntime.InferenceSession, "__init__", timed):
        whole = seconds(lambda: reports.append(tt.compare(path, other, tt.Calls(*feeds))))
    return [loss.node for loss in reports[0].losses], whole - sum(making)


def _peers_choices(path, feeds, candidates):
    """It ranks the values of a static model. A node goes by its result, or by its worst value."""
    activations = []
    for model in (_quantize("static", path, feeds, []), path):
        qdq_loss_debug.modify_model_output_intermediate_tensors(model, Path("all.onnx"))
        activations.append(qdq_loss_debug.collect_activations("all.onnx", _Feeds(feeds)))
    errors = qdq_loss_debug.compute_activation_error(
        qdq_loss_debug.create_activation_matching(*activations)
    )
    nodes = [node for node in onnx.load(path).graph.node if node.name in candidates]
    for values in (lambda node: node.output, lambda node: [*node.input, *node.output]):
        ratios = {
            node.name: min(
                (errors[x]["qdq_err"] for x in values(node) if x in errors), default=np.inf
            )
            for node in nodes
        }
        yield sorted(ratios, key=ratios.get)[:KEPT]
