"""A crash gets its line, wherever on the way to a compiled model it happens."""

import contextlib
import inspect

import pytest
import torch
from torch import nn

import tensortap as tt
from tensortap._core import lines
from tensortap._core.crashes import Crash
from tensortap._core.subject import Call
from tensortap._diagnose.verdict import on_crash
from tensortap._models.exported.fragment import cutter
from tensortap._models.exported.trace import EagerTrace
from tensortap._models.pytorch.model import TorchModel
from tensortap._pipeline.choice import open_subject

pytestmark = pytest.mark.usefixtures("without_compiled_code")


def crash_of(model, *inputs, **keywords):
    with pytest.raises(tt.CompileError) as caught:
        tt.check(model, inputs, **keywords)
    return caught.value.report


def marked(owner):
    source, start = inspect.getsourcelines(owner)
    return next(start + at for at, text in enumerate(source) if "# culprit" in text)


def first_line(report):
    assert report.culprit.lines, report
    return report.culprit.lines[0].line


@torch.library.custom_op("crashes::untranslated", mutates_args=())
def untranslated(x: torch.Tensor) -> torch.Tensor:
    return x.flip(0)


untranslated.register_fake(torch.empty_like)


@pytest.mark.slow
def test_an_operator_without_a_translation_is_left_to_eager():
    def model(x):
        h = x.sin()
        h = untranslated(h)  # culprit
        return h + 1

    report = crash_of(model, torch.randn(4), backend="onnxruntime")
    assert (first_line(report), report.culprit.stage) == (marked(model), "conversion")
    assert report.culprit.ops == ("untranslated",)
    assert report.workaround.scope == "operation"


def test_an_operator_without_a_translation_is_found_in_a_branch_without_probing():
    def model(x):
        def rare(h):
            return untranslated(h.cos())  # culprit

        return torch.cond(x.sum() > 100, rare, lambda h: h * 2, (x,))

    report = crash_of(model, torch.randn(4), backend="onnxruntime", budget=0)
    assert first_line(report) == marked(model)


def test_a_wrapper_that_torch_evaluates_is_not_a_line_of_the_model():
    def fail():
        raise RuntimeError  # culprit

    with pytest.raises(RuntimeError) as inner:
        eval("lambda: fail()", {"fail": fail})()
    with pytest.raises(ZeroDivisionError) as outer:
        eval("lambda: 1 / 0", {})()
    assert lines.raised_at(inner.value).line == marked(fail)
    assert lines.raised_at(outer.value).file == __file__


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(4, 4)

    def forward(self, x):
        left, right = self.stem(x).chunk(2, dim=1)
        left = left.clone()
        left[0] = 1.0
        if (left.T @ right).sum() > -100:  # culprit
            return left.tanh()
        return right


@pytest.mark.slow
def test_what_torch_export_cannot_capture_is_cut_out_of_the_eager_trace(tmp_path):
    report = crash_of(Branching().eval(), torch.randn(3, 4), backend="onnxruntime")
    assert (first_line(report), report.culprit.ops) == (marked(Branching), ("__bool__",))
    assert report.workaround.scope == "function"
    report.save_repro(tmp_path / "repro.py")


def test_each_stretch_of_an_eager_trace_gives_the_values_of_the_call():
    model, x = Branching().eval(), torch.randn(3, 4)
    whole = cutter(EagerTrace(TorchModel(model, Call((x,)))), ())
    for start in range(len(whole.operations)):
        fragment = whole.cut(whole.operations[start:])
        assert fragment.model(*fragment.call.args)[-1].equal(model(x))


class Normed(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean, self.variance = torch.zeros(2), torch.ones(2)

    def forward(self, x):
        h = x.tanh()
        h = nn.functional.instance_norm(h, self.mean, self.variance)  # culprit
        return h.relu()


def test_state_in_plain_attributes_is_made_into_buffers():
    model, x = Normed().eval(), torch.randn(2, 2, 5)
    try:
        torch.export.export(Normed().eval(), (x,)).run_decompositions()
    except Exception:
        report = crash_of(model, x, backend="tvm")
    else:
        pytest.skip("this release exports the update of a constant")
    assert first_line(report) == marked(Normed)
    assert "register_buffer" in report.workaround.text
    assert not model.mean.any() and not list(model.buffers())


def failing_if(is_trigger, keep=lambda given: None):
    """A hook that raises as the compiler's own code would, with no line of the user's."""
    text = "def hook(given):\n    assert not is_trigger(given), 'planted'\n    return keep(given)"
    exec(compile(text, "<frozen hook>", "exec"), names := {"is_trigger": is_trigger, "keep": keep})
    return names["hook"]


def in_a_pass(is_trigger):
    return {"options": {"pre_grad_custom_pass": failing_if(is_trigger)}}


def named(graph, name):
    return [node for node in graph.nodes if getattr(node.target, "__name__", node.target) == name]


@pytest.mark.slow
def test_a_crash_that_needs_the_real_model_is_found_by_leaving_stretches_to_eager():
    def model(x):
        h = x.sin() * 2
        h = h.cos()  # culprit
        return h.exp() + x

    options = in_a_pass(lambda graph: any(__file__ in x.stack_trace for x in named(graph, "cos")))
    report = crash_of(model, torch.randn(4), options=options)
    assert (first_line(report), report.culprit.ops) == (marked(model), ("cos",))


@pytest.mark.slow
def test_the_first_line_of_a_pattern_is_the_one_whose_change_cures_it():
    def model(x, scale):
        h = x.sin()
        h = h / scale  # culprit
        return h.cos()

    def is_pattern(graph):
        by_tensor = [x for x in named(graph, "truediv") if len(x.all_input_nodes) == 2]
        return by_tensor and named(graph, "sin") and named(graph, "cos")

    report = crash_of(model, torch.randn(4), torch.tensor(2.0), options=in_a_pass(is_pattern))
    assert first_line(report) == marked(model)
    assert "It is gone if scale is a Python number." in str(report)


class Inner(nn.Module):
    def __init__(self):
        super().__init__()
        self.offset = 3

    def forward(self, x):
        h = x.exp()
        h = h + self.offset  # culprit
        return h.relu()


class Outer(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Inner()

    def forward(self, x):
        h = x.sin()
        h = self.inner(h)
        return h * 2


@pytest.mark.slow
def test_a_crash_of_dynamo_that_names_no_line_is_followed_into_the_function():
    planted = failing_if(lambda guards: any("offset" in guard.name for guard in guards), list)
    options = {"options": {"guard_filter_fn": planted}}
    report = crash_of(Outer(), torch.randn(4), options=options)
    assert (first_line(report), report.culprit.stage) == (marked(Inner), "dynamo")


@pytest.mark.slow
def test_an_edit_is_tried_on_the_fragment_and_a_bystander_is_told():
    options = in_a_pass(lambda graph: named(graph, "cos"))
    subject = open_subject(lambda x: x.sin().cos(), Call((torch.ones(4),)), None, options, False)
    with contextlib.closing(subject):
        with pytest.raises(Crash) as caught:
            subject.plain()
        fragments = next(iter(subject.fragments(on_crash(caught.value).finding)))
        both = sine, cosine = fragments.operations
        assert [fragments.is_right_without([op], both) for op in both] == [False, True]
        assert fragments.fails_with_another(sine, both)
        assert not fragments.fails_with_another(cosine, both)
