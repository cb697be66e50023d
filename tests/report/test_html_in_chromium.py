"""The HTML report, driven in a real browser."""

import numpy as np
import pytest
from cli.command import MLP, save_onnx
from compare.nets import Net, tokens
from compare.test_compare_precision import CALLS, chain, lowered
from recording.recorded import event, record, write
from report.browsing import CHOSEN, html_of

import tensortap as tt
from tensortap._core.findings import Row
from tensortap._core.records import Anatomy
from tensortap._report.content import Evidence

expect = pytest.importorskip("playwright.sync_api").expect

PIXELS = "canvas => canvas.toDataURL()"


def test_a_fault_opens_at_its_culprit(visit, fault):
    page = visit(fault)
    expect(page.locator("h1")).to_contain_text("FAULT")
    expect(page.locator(".workaround")).to_contain_text("SimplifiedLayerNormFusion")
    expect(page.locator(f"{CHOSEN}.flagged")).to_be_visible()
    expect(page.locator("#detail")).to_contain_text("beyond rounding")
    expect(page.locator("#detail .histogram")).to_be_visible()
    expect(page.locator("#detail .map")).to_be_visible()
    expect(page.locator("#generated")).to_be_hidden()


def test_a_fused_step_goes_by_its_culprit(visit, tmp_path):
    operations = (("bins = floordiv(x)", None), ("y = norm(bins)", None))
    step = tt.Step(
        0, "y", ("y",), ("floordiv", "norm"), _anatomy=lambda: Anatomy((), (), operations)
    )
    culprit = tt.Culprit("codegen", None, "forward", ("floordiv",), ("bins",), (), "clock")
    evidence = Evidence(step=0, rows=(Row(step, error=1.0, allowance=1e-6, wrong=True),))
    tt.Report("fault", culprit=culprit, _evidence=evidence).save_html(tmp_path / "report.html")
    page = visit(tmp_path / "report.html")
    expect(page.locator(CHOSEN)).to_contain_text("bins = floordiv(x)")
    expect(page.locator("#detail .blamed")).to_have_text("bins = floordiv(x)")


def test_search_and_choosing_by_mouse_and_keyboard(visit, tmp_path):
    (tmp_path / "mlp.py").write_text(MLP)
    page = visit(html_of(tmp_path, "check", f"{tmp_path}/mlp.py:build", "--backend", "fx"))
    rows, detail = page.get_by_role("option"), page.locator("#detail")
    everything = rows.count()
    page.keyboard.press("/")
    page.keyboard.type("RELU")
    expect(rows).to_have_count(1)
    expect(detail).to_contain_text("hidden = torch.relu(hidden)")
    page.keyboard.press("Escape")
    expect(rows).to_have_count(everything)
    page.keyboard.press("ArrowUp")
    expect(page.locator(CHOSEN)).to_contain_text("self.first(x)")
    detail.get_by_role("button", name="x", exact=True).press("Enter")
    expect(detail.locator("h2")).to_contain_text("x")
    expect(rows.first).to_have_attribute("aria-selected", "true")
    rows.filter(has_text="self.last").click()
    expect(detail.locator("h2")).to_contain_text("out")
    page.keyboard.press("End")
    expect(rows.last).to_have_attribute("aria-selected", "true")
    page.locator("canvas").click(position={"x": 60, "y": 90})
    expect(rows.first).to_have_attribute("aria-selected", "true")
    page.locator("#search").fill("no such step")
    expect(page.locator("#steps")).to_have_text("No step matches.")


def test_the_theme_follows_the_system_and_the_button(visit, fault):
    page = visit(fault)
    body, chart = page.locator("body"), page.locator("canvas")
    light, light_chart = body.evaluate("x => getComputedStyle(x).color"), chart.evaluate(PIXELS)
    page.emulate_media(color_scheme="dark")
    expect(body).not_to_have_css("color", light)
    page.locator("#theme").press("Enter")
    expect(body).to_have_css("color", light)
    assert chart.evaluate(PIXELS) == light_chart
    page.locator("#theme").press("Enter")
    assert chart.evaluate(PIXELS) != light_chart


def test_a_diff_marks_the_changed_line(visit, tmp_path):
    before = record(tmp_path / "a", MLP)
    after = record(tmp_path / "b", MLP.replace("torch.relu", "torch.tanh"))
    page = visit(html_of(tmp_path, "diff", before, after))
    expect(page.locator("h1")).to_contain_text("DIVERGED")
    expect(page.locator(".culprit")).to_contain_text("hidden = torch.tanh(hidden)")
    expect(page.locator(".listing h2")).to_have_text("B, model.py:13")
    expect(page.locator(".caption")).to_contain_text("peaks at 0.6, in hidden_2")
    page.locator("#flagged").check()
    expect(page.get_by_role("option").first).to_contain_text("tanh")
    expect(page.get_by_role("option").last).to_contain_text("softmax")


def test_a_recording_shows_each_value_over_the_calls(visit, tmp_path):
    events = [
        event(name, np.array([0, call if name == "rises" else np.nan]), index, call)
        for call in range(500)
        for index, name in enumerate(["rises", "broken"])
    ]
    page = visit(html_of(tmp_path, "view", write(tmp_path / "recording", events, keep=False)))
    history = page.locator(".chart").last
    expect(history).to_contain_text("broken over the calls")
    page.get_by_role("option").first.click()
    expect(history).to_contain_text("rises over the calls")
    history.locator("canvas").hover(position={"x": 1204, "y": 60})
    expect(history.locator(".tooltip")).to_contain_text("0 to 499")


def test_names_stay_text_in_a_file_and_in_a_notebook(visit, tmp_path):
    name = "</script><img src=x onerror=alert(1)>{{7*7}}'&amp;"
    graph = f'g (float[2] x) => (float[2] "{name}") {{ "{name}" = Neg(x) }}'
    model = save_onnx(tmp_path / "<b>.onnx", graph)
    page = visit(html_of(tmp_path, "trace", model, "--time"))
    expect(page.locator("#detail h2")).to_have_text(name)
    expect(page.locator("h1")).to_contain_text("<b>.onnx")
    notebook = tmp_path / "notebook.html"
    notebook.write_text(tt.check(model, np.ones(2, "f4"))._repr_html_() * 2, "utf-8-sig")
    for frame in visit(notebook).locator("iframe").all():
        expect(frame.content_frame.locator("#detail h2")).to_contain_text(name)
        frame.content_frame.get_by_role("option").click()


def test_a_report_without_steps(visit, tmp_path):
    tt.Report("inconclusive", warnings=("<i>Nothing ran.",)).save_html(tmp_path / "empty.html")
    page = visit(tmp_path / "empty.html")
    page.locator("#theme").click()
    expect(page.locator("li")).to_have_text("<i>Nothing ran.")


@pytest.mark.slow
def test_ten_thousand_steps(visit, tmp_path):
    nodes = " ".join(f"v{index + 1} = Sin(v{index})" for index in range(10_000))
    model = save_onnx(
        tmp_path / "m.onnx", f"g (float[4, 8] v0) => (float[4, 8] v10000) {{{nodes}}}"
    )
    path = html_of(tmp_path, "check", model)
    page = visit(path)
    expect(page.locator("#count")).to_have_text("10,000 steps")
    assert page.get_by_role("option").count() < 50 and path.stat().st_size < 6e6
    page.locator("#steps").press("End")
    expect(page.locator(CHOSEN)).to_be_in_viewport()
    expect(page.locator(CHOSEN)).to_contain_text("v10000")
    page.locator("#search").fill("v7777")
    expect(page.get_by_role("option")).to_have_count(2)


def test_two_models_stand_side_by_side(visit, tmp_path):
    tt.compare(Net(), Net("scale"), tokens()).save_html(tmp_path / "report.html")
    page = visit(tmp_path / "report.html")
    expect(page.locator(".listing")).to_contain_text("h = h * 1.3")
    expect(page.locator("#columns")).to_contain_text("The referenceThe other model")
    expect(page.locator(f"{CHOSEN}.flagged")).to_contain_text("mul")
    expect(page.locator("#detail")).to_contain_text("of the reference")
    expect(page.locator(".about")).to_contain_text("Other model Net Compiler none, eager PyTorch")


def test_the_ranking_is_a_chart(visit, tmp_path):
    report = tt.compare(chain(), lowered(chain(), "dynamic", tmp_path), CALLS, max_error=0.05)
    report.save_html(tmp_path / "report.html")
    page = visit(tmp_path / "report.html")
    expect(page.locator(".losses code")).to_have_text([loss.node for loss in report.losses])
    first, second, *_ = (bar.bounding_box()["width"] for bar in page.locator(".bar span").all())
    assert second / first == pytest.approx(
        report.losses[1].effect / report.losses[0].effect, abs=0.01
    )
    left, right = (x.bounding_box() for x in page.locator("[aria-label=Source]").all())
    assert left["y"] == right["y"]
    expect(page.locator(CHOSEN)).to_contain_text("h2 = MatMul(h1, w2)")
    page.locator(".losses li").nth(1).click()
    expect(page.locator(CHOSEN)).to_be_in_viewport()
    effect = page.locator(".figures div", has_text="Effect on results").locator("dd")
    assert float(effect.inner_text()) == pytest.approx(report.losses[1].effect, rel=0.1)


@pytest.fixture(scope="module")
def special(tmp_path_factory):
    folder = tmp_path_factory.mktemp("special")
    sines = " ".join(f"s{k + 1} = Sin(s{k})" for k in range(14))
    graph = f"""m (float[8] x) => (float[8] y) {{
        masked = Neg(x) s0 = Sin(x) {sines} large = Exp(s0) y = Sum(masked, s14, large) }}"""
    np.save(folder / "x.npy", np.float32([0, 0, 0, 3.4e38, np.nan, np.inf, -np.inf, 0]))
    model = save_onnx(folder / "m.onnx", graph)
    return html_of(folder, "trace", model, "--inputs", folder / "x.npy")


def test_a_histogram_says_what_it_leaves_out(visit, special):
    page = visit(special)
    page.locator("#search").fill("masked neg")
    for words in ("1 of 8 NaN", "2 of 8 infinite", "1 of 8 at the end", "All others are 0"):
        expect(page.locator("#detail")).to_contain_text(words)
    expect(page.locator("#detail")).to_contain_text("All of float32[8]")
    figures = ["-3.400e38", "0", "-6.800e37", "1", "2"]
    expect(page.locator(".figures dd")).to_have_text(figures)
    page.locator("#search").fill("large exp")
    expect(page.locator("#detail")).to_contain_text("3 of 8 NaN")
    low, high, _, nans, infinities = map(float, page.locator(".figures dd").all_inner_texts())
    ends = map(float, page.locator(".ends span").all_inner_texts())
    assert [*ends, nans, infinities] == pytest.approx([low, high, 3, 0], rel=0.01)


def test_the_search_and_the_keys_need_no_click(visit, special):
    page = visit(special)
    page.keyboard.press("ArrowDown")
    expect(page.locator(f"{CHOSEN} .index")).to_have_text("1")
    for query, code in [("s13", "s13 = "), ("s12", "s12 = "), ("step 0", "s0 = ")]:
        page.locator("#search").fill(query)
        expect(page.locator(CHOSEN)).to_contain_text(code)
    page.locator("h1").click()
    page.keyboard.press("Escape")
    expect(page.locator("#search")).to_have_value("")


def test_a_shortened_name_keeps_the_number_of_its_layer(visit, tmp_path):
    name = "/encoder/layer.11/attention/output/dense/Neg_output_0"
    graph = f'g (float[2] x) => (float[2] "{name}") {{ "{name}" = Neg(x) }}'
    page = visit(html_of(tmp_path, "trace", save_onnx(tmp_path / "m.onnx", graph)))
    expect(page.locator(f"{CHOSEN} .code")).to_contain_text("…11…/dense/Neg_output_0")
    assert (
        page.evaluate("tail('encoder.layer.11.attention.output', 22)") == "…r.11.attention.output"
    )


def test_the_table_sorts_both_ways(visit, special):
    page = visit(special)
    page.get_by_role("button", name="Max").click()
    expect(page.locator(CHOSEN)).to_contain_text("large = Exp")
    page.get_by_role("button", name="Min").click(click_count=2)
    expect(page.locator(CHOSEN)).to_contain_text("e38")


def test_the_keys_go_on_after_a_click_in_the_chart_and_the_details_stay_in_view(visit, special):
    page = visit(special)
    page.set_viewport_size({"width": 800, "height": 700})
    page.locator("canvas").first.click(position={"x": 60, "y": 60})
    expect(page.locator(CHOSEN)).to_be_in_viewport()
    page.keyboard.press("ArrowDown")
    expect(page.locator(f"{CHOSEN} .index")).to_have_text("1")
    expect(page.locator("#detail h2")).to_be_in_viewport()
    assert page.evaluate("document.documentElement.scrollWidth") == 800
    cut = "cells => cells.filter(x => x.scrollWidth > x.clientWidth).map(x => x.textContent)"
    assert page.locator("#columns > *").evaluate_all(cut) == []


def test_a_reload_keeps_the_chosen_step_the_order_and_the_theme(visit, special):
    page = visit(special)
    page.get_by_role("button", name="Max").click()
    page.get_by_role("option").filter(has_text="s3 = ").click()
    page.locator("#theme").click()
    page.wait_for_url("**#*-s3*dark")
    page.reload()
    expect(page.locator("#detail h2")).to_contain_text("s3")
    expect(page.locator("html")).to_have_attribute("data-theme", "dark")
    expect(page.get_by_role("option").first).to_contain_text("large = Exp")


# The texts whose contrast with what is painted behind them is below 4.5, as WCAG reckons it.
FAINT = """() => {
  const pen = document.createElement("canvas").getContext("2d", { willReadFrequently: true });
  const painted = (colour) => {
    pen.fillStyle = colour;
    pen.fillRect(0, 0, 1, 1);
    const linear = (x) => (x <= 0.04045 ? x / 12.92 : ((x + 0.055) / 1.055) ** 2.4);
    const [r, g, b] = [...pen.getImageData(0, 0, 1, 1).data].map((x) => linear(x / 255));
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const behind = (x) =>
    x && (behind(x.parentElement), painted(getComputedStyle(x).backgroundColor));
  const hasText = (x) => [...x.childNodes].some((child) => child.data?.trim());
  return [...document.querySelectorAll("main *")].filter(hasText).filter((x) => {
    const ratio = behind(x) / painted(getComputedStyle(x).color);
    return Math.max(ratio, 1 / ratio) < 4.5;
  }).map((x) => x.textContent);
}"""


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_all_text_has_contrast(visit, fault, special, theme):
    for path in (fault, special):
        page = visit(path)
        page.emulate_media(color_scheme=theme)
        assert page.evaluate(FAINT) == []
