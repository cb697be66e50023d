"""Observing and checking a model under Inductor."""

import torch

import tensortap as tt
from benchmarks import models, observing
from benchmarks.measure import Row, paired, peak_memory, seconds, with_cold_cache


def observe(name):
    model, x = models.in_torch(name)
    torch.set_grad_enabled(False)
    plain, exposed = torch.compile(model), torch.compile(model, backend=_returning_all_values)
    rows = list(observing.rows("inductor", name, tt.load(model, x), lambda: plain(x)))
    ratio = paired(lambda: exposed(x), lambda: plain(x))
    return [*rows, Row("peer: all values as outputs", name, ratio)]


def _returning_all_values(module, examples):
    output = module.graph.output_node()
    calls = (node for node in module.graph.nodes if node.op.startswith("call"))
    values = [node for node in calls if isinstance(node.meta.get("example_value"), torch.Tensor)]
    count = len(output.args[0])
    output.args = ((*output.args[0], *values),)
    module.recompile()
    compiled = torch._dynamo.lookup_backend("inductor")(module, examples)
    return lambda *arguments: compiled(*arguments)[:count]


def check(name):
    plain_time, plain_memory = with_cold_cache(_compile_and_run, name)
    time, memory, verdict = with_cold_cache(_check, name)
    return [
        Row("inductor: check, time", name, time / plain_time, 2, verdict),
        Row("inductor: check, peak memory", name, memory / plain_memory, 1.5),
    ]


def _compile_and_run(name):
    model, x = models.in_torch(name)
    with torch.no_grad():
        return seconds(lambda: torch.compile(model)(x)), peak_memory()


def _check(name):
    model, x = models.in_torch(name)
    reports = []
    time = seconds(lambda: reports.append(tt.check(model, x)))
    return time, peak_memory(), reports[0].verdict
