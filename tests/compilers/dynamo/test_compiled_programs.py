"""What the conformance suite cannot ask of a back end that exports one static graph."""

import copy
import threading

import pytest
import torch
from compilers.conformance.models import Net, Pair, events_of, net_inputs, same
from torch import nn
from torch.utils._pytree import tree_leaves

import tensortap as tt

PLAIN = {"fx": "eager", "inductor": "inductor"}
pytestmark = pytest.mark.parametrize("backend", PLAIN)


class Broken(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, x):
        y = self.fc(x).sin() + 1
        torch._dynamo.graph_break()
        y = self.fc(y).sin() + 1
        return y * 2


def in_place(x):
    y = x * 2
    row = y[0]
    row.add_(1)
    z = y.cos()
    x.mul_(3)
    return z + x


def branching(x):
    return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x * 2,)) + 1


def models():
    torch.manual_seed(0)
    x = torch.randn(5, 4)
    return {
        "graph break": (nn.Sequential(Broken()), x, {}),
        "in place": (in_place, x, {}),
        "dynamic": (Net(), x, {"dynamic": True}),
        "bfloat16": (Net().bfloat16(), x.bfloat16(), {}),
        "cond": (branching, x, {}),
    }


@pytest.mark.parametrize("kind", models())
def test_values_and_outputs_are_those_of_a_plain_compile(backend, kind):
    model, x, options = models()[kind]
    program = tt.load(model, x, backend=backend, options=options)
    plain = torch.compile(model, backend=PLAIN[backend], **options)
    for inputs in [x, torch.cat([x, x])][: 1 + len(options)]:
        theirs, ours, events = inputs.clone(), inputs.clone(), []
        with torch.no_grad():
            expected = plain(theirs)
        assert torch.equal(program.run(ours, on_event=events.append, include_fused=True), expected)
        assert torch.equal(ours, theirs)
        names = [event.name for event in events]
        assert len(set(names)) == len(names) > 1
        before = inputs.clone()
        assert all(same(event.value, program.get_output(event.name, inputs)) for event in events)
        assert torch.equal(inputs, before)
    report = tt.check(model, x, backend=backend, options=options)
    assert (report.verdict in ("match", "benign"), report.undisturbed) == (True, True), report
    assert not report.warnings


def test_a_module_keeps_its_path_after_a_graph_break_inside_it(backend):
    model, x, _ = models()["graph break"]
    events = events_of(tt.load(model, x, backend=backend), include_fused=True)
    assert [event.module for event in events if event.module == "0.fc"] == ["0.fc"] * 2
    assert {"y", "y@2"} <= {event.name for event in events}


def test_a_compiled_function_inside_the_model_is_observed(backend):
    inner = torch.compile(Broken())
    model = nn.Sequential(inner, nn.Tanh())
    steps = tt.load(model, torch.ones(5, 4), backend=backend).steps
    assert sum("sin" in step.ops for step in steps) == 2


def test_a_compiled_model_keeps_its_keywords(backend):
    with pytest.raises(tt.Error, match="graph_break"):
        tt.load(torch.compile(Broken(), fullgraph=True), torch.ones(5, 4), backend=backend)


def test_dataclass_outputs_are_returned_and_compared(backend):
    def model(x):
        return Pair(x.amin(), x.amax())

    x = torch.arange(4.0)
    assert tt.load(model, x, backend=backend).run().high == 3
    assert tt.check(model, x, backend=backend).verdict == "match"


def test_a_difference_that_is_eagers_own_error_is_called_so(backend):
    def scaled(x):
        return x * x / 1024

    # Eager's square overflows float16. Inductor keeps it in float32, and fx runs eager's kernels.
    report = tt.check(scaled, torch.full((4,), 512.0, dtype=torch.float16), backend=backend)
    assert report.verdict == {"inductor": "benign", "fx": "match"}[backend]
    assert ("The compiled result is better" in str(report)) == (backend == "inductor")


def test_a_model_without_results_is_not_called_a_match(backend):
    assert tt.check(lambda x: None, torch.ones(2), backend=backend).verdict == "inconclusive"


def test_two_threads_each_see_their_own_run(backend):
    program = tt.load(Net(), net_inputs(), backend=backend)
    meeting, seen = threading.Barrier(2, timeout=60), {}

    def run(seed):
        values = seen[seed] = []
        program.run(net_inputs(seed), callback=lambda _, x: (meeting.wait(), values.append(x)))

    threads = [threading.Thread(target=run, args=(seed,)) for seed in (1, 2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for seed, values in seen.items():
        alone = [event.value for event in events_of(program, net_inputs(seed))]
        assert all(map(torch.equal, tree_leaves(values), alone))
        assert len(values) == len(alone)


def test_two_threads_can_check_at_once(backend):
    model, verdicts = Net(), []

    def check():
        verdicts.append(tt.check(copy.deepcopy(model), net_inputs(), backend=backend).verdict)

    threads = [threading.Thread(target=check) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert verdicts == ["match", "match"]


def test_a_model_of_which_nothing_was_compiled_gets_a_warning(backend):
    skipped = torch.compiler.disable(lambda x: x + 1)
    report = tt.check(lambda x: skipped(x), torch.ones(3), backend=backend)
    assert report.coverage.steps == 0
    assert any("captured no graph" in warning for warning in report.warnings), report
