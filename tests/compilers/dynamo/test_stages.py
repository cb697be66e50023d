import ast
import collections
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch
from compilers.conformance.models import Block, Net, line_of, net_inputs
from compilers.dynamo.faults import planted

import tensortap as tt

STAGES = ["dynamo", "autograd", "decomposition", "graph-pass", "codegen"]
SINE = line_of(Block, "torch.sin")


def agrees(model, inputs, **keywords):
    torch._dynamo.reset()
    with torch.no_grad(), torch._inductor.config.patch(fx_graph_cache=False):
        actual = torch.compile(model, **keywords)(*inputs)
        return torch.allclose(actual, model(*inputs), atol=1e-5)


def keywords_in(text):
    call = ast.parse(f"f({text})", mode="eval").body
    return {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}


@pytest.mark.parametrize("stage", STAGES)
def test_a_forward_fault_is_put_down_to_its_stage_and_line(stage):
    with planted(stage, "sin"):
        report = tt.check(Net(), net_inputs(), budget=0)
    assert report.verdict == "fault", report
    assert (report.culprit.stage, report.culprit.phase) == (stage, "forward")
    assert SINE in [line.line for line in report.culprit.lines[:3]], report
    assert report.workaround is None


@pytest.mark.parametrize("stage", STAGES[1:])
def test_a_wrong_gradient_is_put_down_to_its_forward_line(stage):
    with planted(stage, "cos", phase="backward"):
        report = tt.check(Net(), net_inputs(), backward=True, budget=0)
    assert report.verdict == "fault", report
    assert (report.culprit.stage, report.culprit.phase) == (stage, "backward")
    assert SINE in [line.line for line in report.culprit.lines[:3]], report


def test_a_fault_beside_dropout_does_not_pass_for_randomness():
    def model(x):
        return torch.sin(torch.nn.functional.dropout(x))

    with planted("codegen", "sin"):
        assert tt.check(model, torch.randn(64), budget=0).verdict == "fault"


def test_a_fragment_gets_its_input_as_it_was_before_a_later_write():
    def model(x):
        y = x.clone()
        return torch.sin(y) + y.zero_().exp()

    with planted("codegen", "sin"):
        report = tt.check(model, torch.randn(64))
    assert report.culprit.ops == ("sin",), report
    assert not any("did not show" in warning for warning in report.warnings), report


def test_a_write_through_an_overlapping_view_does_not_pass_for_rounding():
    def model(x):
        y = x.clone()
        windows = y.as_strided((3, 3), (1, 2))
        windows.add_(1)
        return y * 2

    x = torch.randn(8)
    if agrees(model, (x,)):
        pytest.skip("this compiler writes as eager does")
    report = tt.check(model, x, budget=0)
    assert report.verdict == "fault", report
    assert line_of(model, "add_") in [line.line for line in report.culprit.lines[:3]], report


def data():
    return torch.full((4,), -2.0)


def roots(x):
    array = x.numpy()
    root = np.cbrt(array)
    return torch.from_numpy(root)


def bounded(x):
    scale = divmod(7, 2)[0]
    recent = collections.deque([1, 2, 3], maxlen=3)
    torch._dynamo.graph_break()
    recent.appendleft(9)
    return x * scale + recent[-1]


def abandoned(x):
    def steps():
        try:
            yield x + 1
        finally:
            x.add_(10)

    for y in steps():  # noqa: B007
        break
    return y * x


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "culprit"), [(roots, "cbrt"), (bounded, "appendleft"), (abandoned, "add_")]
)
def test_python_that_dynamo_gets_wrong_is_located_and_cut_out(model, culprit, tmp_path):
    torch._dynamo.reset()
    if torch.allclose(torch.compile(model, backend="eager")(data()), model(data())):
        pytest.skip("this compiler does not have the bug")
    report = tt.check(model, data(), backend="fx")
    assert (report.verdict, report.culprit.stage) == ("fault", "dynamo"), report
    assert line_of(model, culprit) in [line.line for line in report.culprit.lines[:3]], report
    report.save_repro(tmp_path / "repro.py")
    assert culprit in (tmp_path / "repro.py").read_text()


def test_a_wrong_step_that_leaves_the_results_alone_is_a_warning():
    def model(x):
        return (torch.sin(x) @ x.T).sign()

    with planted("codegen", "sin"):
        report = tt.check(model, torch.rand(4, 8))
    assert report.verdict == "match"
    assert "sin is wrong" in report.warnings[0]


def test_a_faulty_pass_is_named_and_turning_it_off_works():
    with planted("graph-pass", "sin"):
        report = tt.check(Net(), net_inputs())
        assert report.culprit.pass_name == "post_grad_custom_post_pass"
        assert (report.workaround.scope, report.workaround.verified) == ("pass", True)
        assert not agrees(Net(), net_inputs())
        assert agrees(Net(), net_inputs(), **keywords_in(report.workaround.text))


def test_a_statement_left_to_eager_can_be_pasted():
    with planted("codegen", "sin"):
        report = tt.check(Net(), net_inputs())
        assert (report.culprit.ops, report.workaround.scope) == (("sin",), "operation")
        lines = Path(report.culprit.lines[0].file).read_text().splitlines()
        lines[SINE - 1] = textwrap.indent(report.workaround.text, " " * 8)
        edited = {"__name__": __name__}
        exec("\n".join(lines), edited)
        assert agrees(edited["Net"](), net_inputs())


def test_a_module_without_source_of_the_users_is_left_to_eager():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh(), torch.nn.Linear(4, 2))
    with planted("codegen", "tanh"):
        report = tt.check(model, net_inputs())
        assert (report.culprit.module, report.workaround.scope) == ("1", "function")
        exec(report.workaround.text, {"model": model, "torch": torch})
        assert agrees(model, net_inputs())


def test_a_lower_backend_is_the_last_resort():
    with planted("codegen", "tanh"):
        report = tt.check(torch.tanh, net_inputs())
        assert report.workaround.scope == "backend"
        assert agrees(torch.tanh, net_inputs(), **keywords_in(report.workaround.text))


def test_what_was_found_is_reported_when_the_budget_runs_out():
    with planted("graph-pass", "sin"):
        report = tt.check(Net(), net_inputs(), budget=1e-9)
    assert report.culprit.lines[0].line == SINE
    assert "ran out" in report.warnings[0]
