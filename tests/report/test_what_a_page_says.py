"""What was run, the generated code, and whether a page's parts agree."""

import ast

import numpy as np
import onnxruntime
import pytest
import torch
from cli.command import MLP, in_own_process, line_of, save_onnx, tensortap
from recording.recorded import FIXTURE, event
from report.browsing import CHOSEN, html_of

import tensortap as tt
from tensortap._core.findings import Row
from tensortap._core.records import Anatomy, Generated
from tensortap._models.pytorch import rewrite
from tensortap._recording.writer import Writer
from tensortap._report.content import Evidence, Workaround

expect = pytest.importorskip("playwright.sync_api").expect

SINES = "m (float[4] x) => (float[4] y) { a = Sin(x) b = Sin(a) y = Exp(b) }"
SCRIPT = """\
import torch

def first(x): return x.sin()
def second(x): return x.cos()

for function in (first, second):
    torch.compile(function)(torch.ones(2))
"""


def test_a_check_says_what_was_run(visit, tmp_path):
    model = save_onnx(tmp_path / "sines.onnx", SINES)
    page = visit(html_of(tmp_path, "check", model, "--option", "optimization_level=basic"))
    about = page.locator(".about")
    ran = "Model sines.onnx Compiler ONNX Runtime Options optimization_level='basic' Versions"
    expect(about).to_contain_text(ran)
    expect(about).to_contain_text(f"onnxruntime {onnxruntime.__version__}")


@pytest.mark.slow
def test_a_script_says_whose_steps_are_shown(visit, tmp_path):
    (tmp_path / "two.py").write_text(SCRIPT)
    in_own_process("check", "two.py", "--html", "report.html", cwd=tmp_path)
    page = visit(tmp_path / "report.html")
    expect(page.locator(".about")).to_contain_text("From two.py Model first Compiler inductor")
    expect(page.locator(".caption")).to_have_text(
        "The steps below are those of call 0, of first. Calls of these were judged: first, second."
    )


def test_a_recording_has_its_own_versions(visit, tmp_path):
    about = visit(html_of(tmp_path, "view", FIXTURE)).locator(".about")
    expect(about.locator("dd").nth(1)).to_have_text("model.py:build on fx")
    expect(about.locator("dd").last).to_have_text(
        "python 3.11.7, tensortap 0.1.0, numpy 2.4.6, torch 2.13.0+cpu"
    )


def test_a_diff_says_how_far_the_results_are_apart(visit, tmp_path):
    np.save(tmp_path / "x.npy", x := np.float32([1, 2, 3, 4]))
    for name, last in (("a", "Exp"), ("b", "Cos")):
        model = save_onnx(tmp_path / f"{name}.onnx", SINES.replace("Exp", last))
        given = ("--inputs", tmp_path / "x.npy", "--option", "optimization_level=basic")
        tensortap("trace", model, *given, "--record", tmp_path / name)
    page = visit(html_of(tmp_path, "diff", tmp_path / "a", tmp_path / "b"))
    a, b = np.exp(np.sin(np.sin(x))), np.cos(np.sin(np.sin(x)))
    error = np.linalg.norm(a - b) / np.linalg.norm(a)
    expect(page.locator(".caption")).to_contain_text(f"result differs by a relative {error:.2g}.")
    expect(page.locator(".about")).to_contain_text("b.onnx on ONNX Runtime with optimization_level")


def test_a_recordings_culprit_has_a_row_although_it_was_fused_away(visit, tmp_path):
    first, second = tt.Line("m.py", 1), tt.Line("m.py", 2)
    anatomy = Anatomy(operations=(("root = sqrt(x)", first), ("y = neg(root)", second)))
    step = tt.Step(0, "y", ("y",), ("sqrt", "neg"), (second, first), _anatomy=lambda: anatomy)
    culprit = tt.Culprit(None, None, "forward", ("sqrt",), ("root",), (first,), None)
    report = tt.Report("fault", culprit=culprit, _evidence=Evidence(lines=(first,), step=0))
    with Writer(tmp_path / "run") as writer:
        for call in range(2):
            writer.add(tt.Event("y", np.array([np.nan]), step, call, lines=(second,)))
        writer.add_finding(report, 1)
    page = visit(html_of(tmp_path, "view", tmp_path / "run"))
    expect(page.locator("h1 .place")).to_have_text("m.py:1")
    expect(page.locator(f"{CHOSEN} .place")).to_have_text("m.py:1")
    expect(page.locator("#detail .blamed")).to_have_text("root = sqrt(x)")
    expect(page.locator("#detail")).to_contain_text("Its value was not recorded.")
    expect(page.locator(".chart h2").last).to_contain_text("y over the calls, as root")


def test_without_a_step_a_page_opens_at_its_line(visit, tmp_path):
    lines = [(tt.Line("m.py", number),) for number in range(3)]
    rows = tuple(Row(tt.Step(at, f"v{at}", (), (), x)) for at, x in enumerate(lines))
    report = tt.Report("benign", _evidence=Evidence(lines=lines[1], rows=rows))
    report.save_html(tmp_path / "report.html")
    page = visit(tmp_path / "report.html")
    expect(page.locator("#detail h2")).to_have_text("v1judged with a later step")


def test_a_histogram_of_a_sample_says_so(visit, tmp_path):
    sparse = np.zeros(3 * 4096)
    sparse[1] = 7
    with Writer(tmp_path / "run") as writer:
        writer.add(event(value=sparse), keep_value=True)
    detail = visit(html_of(tmp_path, "view", tmp_path / "run")).locator("#detail")
    for words in ("Max7", "A sample of 2,460 from float64[12288]", "in call 0"):
        expect(detail).to_contain_text(words)


def test_a_copied_workaround_fits_its_statement(visit, tmp_path):
    old, file = "hidden = torch.relu(hidden)", tmp_path / "mlp.py"
    file.write_text(MLP)
    edit = rewrite.in_eager(tt.Line(str(file), line_of(MLP, old)))
    workaround = Workaround("operation", str(edit), True)
    report = tt.Report("fault", workaround=workaround, _evidence=Evidence(lines=(edit.line,)))
    report.save_html(tmp_path / "report.html")
    page = visit(tmp_path / "report.html")
    page.context.grant_permissions(["clipboard-read"])
    page.get_by_role("button", name="Copy").click()
    copied = page.evaluate("navigator.clipboard.readText()")
    for selected in (old, f"        {old}"):
        assert ast.dump(ast.parse(MLP.replace(selected, copied))) == ast.dump(
            ast.parse(MLP.replace(old, edit.text))
        )


def test_inductors_steps_show_their_kernel_or_their_call(visit, tmp_path):
    x = torch.ones(4, 4)
    tt.check(lambda x: (x @ x).sin(), x).save_html(tmp_path / "report.html")
    page = visit(tmp_path / "report.html")
    (call,) = page.locator("#generated pre").all_inner_texts()
    assert call.startswith("extern_kernels.mm(") and "\n" not in call
    page.get_by_role("option").last.click()
    kernel, call = page.locator("#generated pre").all_inner_texts()
    assert 'extern "C"' in kernel and "sin(" in kernel and call.startswith("cpp_fused_sin")


def test_tvms_steps_share_the_tir_of_one_function(visit, tmp_path):
    pytest.importorskip("tvm")
    path = html_of(tmp_path, "trace", save_onnx(tmp_path / "m.onnx", SINES), "--backend", "tvm")
    assert path.read_text().count("T.sin(") == 1
    page = visit(path)
    for row, call in zip(page.get_by_role("option").all(), ("sin", "sin", "exp"), strict=True):
        row.click()
        expect(page.locator("#generated pre")).to_contain_text(f"T.{call}(")


def test_generated_code_is_cut_with_a_word_and_the_flagged_step_keeps_its_own(visit, tmp_path):
    def row(index):
        code = [Generated("kernel", f"{f'kernel_{index} ':_<99}\n" * 1000)]
        step = tt.Step(index, f"v{index}", (), (), _anatomy=lambda: Anatomy(generated=lambda: code))
        return Row(step, error=0.0, allowance=0.0, wrong=index == 99)

    path = tmp_path / "report.html"
    tt.Report("fault", _evidence=Evidence(rows=tuple(map(row, range(100))))).save_html(path)
    assert path.stat().st_size < 2e6
    page = visit(path)
    expect(page.locator("#generated pre")).to_contain_text("kernel_99")
    expect(page.locator("#generated p")).to_contain_text("400 more lines")
    page.locator("#steps").press("ArrowUp")
    expect(page.locator("#generated p")).to_have_text("Left out, to keep the page small.")
