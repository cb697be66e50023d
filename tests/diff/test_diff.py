"""Comparing recordings of two versions of a model."""

import numpy as np
import pytest
from cli.command import MLP, SCALED, line_of, save_onnx, tensortap
from recording.recorded import event, record, write

import tensortap as tt

RELU = "        hidden = torch.relu(hidden)\n"
SHIFT = "        hidden = hidden + 0.25\n"
GAIN = "        self.gain = 1.5\n"
RETURN = "        return torch.softmax(out, dim=-1)\n"


def edited(old, new, source=MLP):
    assert old in source
    return f"# Every line number is new.\n\n{source.replace(old, new)}"


# The new source, and the code on the line that must be named.
EDITS = {
    "operation": (edited("torch.relu", "torch.tanh"), "torch.tanh"),
    "literal": (edited("0.25", "0.2501"), "0.2501"),
    "inserted": (edited(RELU, f"{RELU}        hidden = hidden + 1\n"), "hidden + 1"),
    "same statistics": (edited(RELU, f"{RELU}        hidden = hidden.flip(1)\n"), "flip"),
    "last line": (edited("dim=-1", "dim=0"), "dim=0"),
    "appended": (
        edited(RETURN, RETURN.replace("return", "p =") + "        return p * 2\n"),
        "p * 2",
    ),
    "shape": (edited("torch.softmax(out, dim=-1)", "out.sum(0)"), "out.sum"),
    "removed": (edited(SHIFT, ""), "self.last(hidden)"),
    "setting": (edited("1.5", "1.75"), "* self.gain"),
    "weights": (edited("= 1.5\n", "= 1.5\n        self.last.bias.data += 0.1\n"), "self.last(h"),
    "after a harmless one": (
        edited("0.25", "0.5", edited("torch.relu(hidden)", "hidden.clamp(min=0)")),
        "hidden + 0.5",
    ),
    "among new names": (edited("0.25", "0.5").replace("hidden", "h"), "h + 0.5"),
    "after a new comment": (edited("0.25", "0.5").replace("gain\n", "gain  # up\n"), "+ 0.5"),
    "a line that is there already": (edited(RELU, f"{SHIFT.rstrip()}  # 2\n{RELU}"), "# 2"),
    "moved": (edited(SHIFT, "").replace(RELU, f"{SHIFT}{RELU}"), "0.25"),
    "new layer": (
        edited(SHIFT, f"{SHIFT}        hidden = self.mix(hidden)\n").replace(
            GAIN, f"{GAIN}        self.mix = torch.nn.Linear(16, 16)\n"
        ),
        "self.mix(hidden)",
    ),
    "part of a line removed": (edited("self.last(hidden)", "hidden[:, :4]"), "hidden[:, :4]"),
}
HARMLESS = {
    "renamed": edited("hidden", "h").replace("first", "stem"),
    "respelled": edited("torch.relu(hidden)", "hidden.clamp(min=0)"),
    "split": edited(SHIFT, SHIFT.replace("0.25", "0.125") * 2),
    "reassociated": edited(f"hidden * self.gain\n{SHIFT}", "(hidden + 1 / 6) * self.gain\n"),
}


@pytest.fixture(scope="module", params=[True, False], ids=["values", "statistics"])
def keep(request):
    return request.param


@pytest.fixture(scope="module")
def before(tmp_path_factory, keep):
    return record(tmp_path_factory.mktemp("diff") / "before", MLP, keep=keep)


def assert_names(report, source, code):
    assert report.verdict == "diverged", report
    assert report.culprit.stage is None
    assert report.culprit.lines[0].line == line_of(source, code), report
    assert code in str(report) and "accumulate" in str(report)


@pytest.mark.parametrize("case", EDITS)
def test_the_changed_line_is_named(tmp_path, before, keep, case):
    source, code = EDITS[case]
    assert_names(tt.diff(before, record(tmp_path / "after", source, keep=keep)), source, code)


@pytest.mark.parametrize("case", HARMLESS)
def test_a_harmless_edit_is_cleared(tmp_path, before, keep, case):
    report = tt.diff(before, record(tmp_path / "after", HARMLESS[case], keep=keep))
    assert report.verdict == "match", report
    assert any("Only the range and the mean" in x for x in report.warnings) == (not keep)


def test_bfloat16_is_benign_and_hides_no_edit(tmp_path, before, keep):
    report = tt.diff(before, record(tmp_path / "half", MLP, "half", keep=keep))
    assert (report.verdict, report.cause) == ("benign", "rounding")
    source, code = EDITS["operation"]
    assert_names(
        tt.diff(before, record(tmp_path / "both", source, "half", keep=keep)), source, code
    )


def test_an_edit_of_a_constructor_is_named_after_the_line_that_it_affects(tmp_path, before):
    source = edited("Linear(16, 4)", "Linear(16, 4, bias=False)")
    report = tt.diff(before, record(tmp_path / "after", source))
    named = [line.line for line in report.culprit.lines]
    assert named == [line_of(source, "self.last(h"), line_of(source, "bias=False")]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("hidden = hidden.clamp(\n  min=0.1,\n  max=1.0)", "max=0.5"),
        (
            "low, high = hidden.chunk(2, 1)\n        hidden = low.repeat(1, 2) - high.sum()",
            "high, low",
        ),
    ],
    ids=["a later line of a call", "swapped names"],
)
def test_an_edit_that_is_not_on_the_line_of_the_operation(tmp_path, old, new):
    source = MLP.replace(SHIFT, f"        {old}\n")
    changed = source.replace("max=1.0", new).replace("low, high", new)
    report = tt.diff(record(tmp_path / "a", source), record(tmp_path / "b", changed))
    assert_names(report, changed, new)


def test_an_edit_is_named_although_only_a_later_value_was_selected(tmp_path):
    source, code = EDITS["literal"]
    for name, text in [("a", MLP), ("b", source)]:
        (tmp_path / f"{name}.py").write_text(text)
        words = ["--backend", "fx", "--select", "last", "--record", tmp_path / name]
        assert tensortap("trace", f"{tmp_path / name}.py:build", *words).status == 0
    assert_names(tt.diff(tmp_path / "a", tmp_path / "b"), source, code)


@pytest.mark.parametrize(("factor", "verdict"), [(1, "match"), (2, "inconclusive")])
def test_only_a_cast_of_a_compared_value_may_stay_unaligned(tmp_path, keep, factor, verdict):
    x = event("x")
    more = tt.Event("narrow", x.value.astype("f2") * factor, x.step)
    a, b = write(tmp_path / "a", [x], keep), write(tmp_path / "b", [x, more], keep)
    assert tt.diff(a, b).verdict == verdict


def test_only_the_definitions_that_ran_are_recorded(before):
    steps = (before / "rank-0/steps.jsonl").read_text()
    assert "self.gain = 1.5" in steps and "manual_seed" not in steps


def test_other_inputs_are_blamed_and_no_line(tmp_path, before, keep):
    after = record(tmp_path / "after", edited("torch.randn", "torch.rand"), keep=keep)
    report = tt.diff(before, after)
    assert (report.verdict, report.culprit.values) == ("diverged", ("x",))


def test_what_was_not_aligned_is_listed(tmp_path, before, keep):
    report = tt.diff(before, record(tmp_path / "after", HARMLESS["split"], keep=keep))
    assert [x.reason for x in report.unchecked] == ["in B, but not aligned with A"]
    assert report.coverage.steps == report.coverage.checked + 1


def test_a_new_result_is_never_a_match(tmp_path, before, keep):
    source = edited(RETURN, f"        extra = hidden.cos()\n{RETURN.rstrip()}, extra\n")
    report = tt.diff(before, record(tmp_path / "after", source, keep=keep))
    assert report.verdict == "inconclusive" and "extra" in report.warnings[0]


@pytest.fixture(scope="module")
def fused(tmp_path_factory):
    return record(tmp_path_factory.mktemp("diff") / "fused", MLP, backend="inductor")


@pytest.mark.slow
@pytest.mark.parametrize(
    "case", ["literal", "setting", "among new names", "after a new comment", "moved"]
)
def test_the_changed_line_is_named_inside_a_fused_kernel(tmp_path, fused, case):
    source, code = EDITS[case]
    assert_names(tt.diff(fused, record(tmp_path / "b", source, backend="inductor")), source, code)


@pytest.mark.slow
def test_fusion_and_precision_alone_are_no_divergence(tmp_path, fused):
    assert tt.diff(fused, record(tmp_path / "fx", MLP)).verdict == "match"
    assert tt.diff(fused, record(tmp_path / "half", MLP, "half", "inductor")).verdict == "benign"


def test_onnx_models_through_the_command_line(tmp_path):
    for name, graph in [("a", SCALED), ("b", SCALED.replace("Mul", "Add"))]:
        model = save_onnx(tmp_path / f"{name}.onnx", graph)
        assert tensortap("trace", model, "--record", tmp_path / name).status == 0
    assert tensortap("diff", tmp_path / "a", tmp_path / "a").status == 0
    outcome = tensortap("diff", tmp_path / "a", tmp_path / "b", "--json")
    assert outcome.status == 1
    assert (outcome.json["culprit"]["values"], outcome.json["culprit"]["ops"]) == (
        ["product"],
        ["Add"],
    )


def test_shifted_onnx_names_are_no_divergence(tmp_path):
    graphs = {
        "a": "v1 = Sin(x) v2 = Exp(v1) v3 = Cos(v2) y = Neg(v3)",
        "b": "v1 = Abs(x) v2 = Min(x, v1) v3 = Sin(v2) v4 = Exp(v3) v5 = Cos(v4) y = Neg(v5)",
    }
    for name, nodes in graphs.items():
        model = save_onnx(tmp_path / "m.onnx", f"g (float[9] x) => (float[9] y) {{ {nodes} }}")
        assert tensortap("trace", model, "--record", tmp_path / name).status == 0
    assert tt.diff(tmp_path / "a", tmp_path / "b").verdict == "match"


def test_the_earliest_call_and_its_rank_are_named(tmp_path):
    for folder, broken in [("a", {}), ("b", {0: 4, 1: 2})]:
        for rank in (0, 1):
            values = [np.full(3, np.nan if broken.get(rank) == call else 1.0) for call in range(6)]
            events = [event("x", value, call=call) for call, value in enumerate(values)]
            write(tmp_path / folder, events, keep=False, rank=rank, ranks=2)
    said = str(tt.diff(tmp_path / "a", tmp_path / "b"))
    assert "of call 2 on rank 1) has 0 NaN elements in A and 3 in B" in said


def test_nothing_that_was_not_compared_is_a_match(tmp_path):
    two = write(tmp_path / "two", [event(call=0), event(call=1)])
    one = write(tmp_path / "one", [event(call=0)])
    empty = write(tmp_path / "empty", [])
    assert tt.diff(two, one).verdict == "inconclusive"
    assert tt.diff(two, one).warnings == ("Only A has call 1.",)
    assert tt.diff(empty, empty).verdict == "inconclusive"


def traced(folder, last_line, backend):
    body = f"    y = x.sin()\n    z = y.cos()\n    {last_line}\n"
    source = f"import torch\ndef f(x):\n{body}def build():\n    return f, torch.linspace(0, 9, 256)"
    (file := folder.with_suffix(".py")).write_text(source)
    assert tensortap("trace", f"{file}:build", "--backend", backend, "--record", folder).status == 0
    return folder


@pytest.mark.parametrize("backend", ["fx", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("old", "new"),
    [("y, z, z", "y, z, y"), ("y, z", "z, y"), ("z.view(4, 64)", "z.view(64, 4)")],
)
def test_another_return_value_is_a_divergence(tmp_path, old, new, backend):
    a, b = (traced(tmp_path / k, f"return {x}", backend) for k, x in [("a", old), ("b", new)])
    assert tt.diff(a, a).verdict == "match"
    report = tt.diff(a, b)
    assert report.verdict == "diverged" and report.culprit.lines[0].line == 5, report


@pytest.mark.parametrize(
    ("body", "verdict"),
    [
        ("h = Cast<to = 10>(x) s = Sin(h) y = Exp(s)", "benign"),
        (
            "k = Constant<value_float = 0.02>() s = Sin(x) q = QuantizeLinear(s, k) "
            "d = DequantizeLinear(q, k) y = Exp(d)",
            "inconclusive",
        ),
    ],
    ids=["float16", "int8"],
)
def test_lower_precision_is_sent_to_compare(tmp_path, body, verdict):
    for name, nodes in [("a", "s = Sin(x) y = Exp(s)"), ("b", body)]:
        kind = "float16" if "Cast" in nodes else "float"
        model = save_onnx(tmp_path / "m.onnx", f"m (float[64] x) => ({kind}[64] y) {{ {nodes} }}")
        assert tensortap("trace", model, "--record", tmp_path / name).status == 0
    report = tt.diff(tmp_path / "a", tmp_path / "b")
    assert report.verdict == verdict and "tensortap compare" in str(report), report


def test_another_choice_is_not_a_tie(tmp_path):
    for name, nodes in [("a", "s = Tanh(x) y = ArgMax(s)"), ("b", "s = Tanh(t) y = ArgMin(s)")]:
        nodes = f"k = Constant<value_float = 1.0000002>() t = Mul(x, k) {nodes}"
        model = save_onnx(tmp_path / "m.onnx", f"m (float[64] x) => (int64[1] y) {{ {nodes} }}")
        assert tensortap("trace", model, "--record", tmp_path / name).status == 0
    assert tt.diff(tmp_path / "a", tmp_path / "b").culprit.ops == ("ArgMin",)
