"""The registry of formats and compilers."""

import itertools
import os
from pathlib import Path

import numpy as np
from cli.command import tensortap
from watch.support import python

from tensortap._core import registry
from tensortap._core.dataflow import Dataflow, stream
from tensortap._core.graph import Operation, Source
from tensortap._core.side import Parameters, Side

SWITCHES = ("ORT_DISABLE_TELEMETRY", "OPENVINO_TELEMETRY_OPTOUT")
PRINTING = f"""
import os, sys, tensortap
assert not {{"onnxruntime", "openvino"}} & set(sys.modules)
print(*map(os.environ.get, {SWITCHES}))
"""


def test_usage_data_is_off_unless_the_user_has_chosen():
    unset = {key: value for key, value in os.environ.items() if key not in SWITCHES}
    assert python("-c", PRINTING, env=unset).stdout == "1 1\n"
    assert python("-c", PRINTING, env={**unset, SWITCHES[0]: "0"}).stdout == "0 1\n"


class Chain(Side):
    """A format of models: a file with the name of one of NumPy's functions on each line."""

    parameters = Parameters(["x"], ["x"])

    def turn_to(self, call):
        self.call = call

    def dataflow(self):
        def operation(at, kind):
            def evaluate(inputs, precise):
                return [getattr(np, kind)(*inputs)]

            return Operation(kind, (f"v{at}",), (f"v{at + 1}",), evaluate, lambda: kind)

        steps = list(itertools.starmap(operation, enumerate(self.path.read_text().split())))
        return Dataflow(Source(steps), {"v0": self.call.kwargs["x"]}, {"y": steps[-1].outputs[0]})

    def results(self):
        flow = self.dataflow()
        return {"y": dict(stream(flow.source, flow.results.values(), flow.inputs)).popitem()[1]}


def test_a_format_is_one_registration(tmp_path, monkeypatch):
    entry = registry.FormatRegistration(f"{__name__}:Chain", "a chain", (".chain",), (), True)
    monkeypatch.setitem(registry.FORMATS, "Chain", entry)
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", np.linspace(0, 3, 50))
    Path("a.chain").write_text("sin exp cos")
    Path("b.chain").write_text("sin tanh cos")
    assert tensortap("compare", "a.chain", "a.chain", "--inputs", "x.npy").status == 0
    report = tensortap("compare", "a.chain", "b.chain", "--inputs", "x.npy", "--json").json
    assert report["verdict"] == "diverged" and "tanh" in report["culprit"]["ops"]
