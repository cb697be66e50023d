"""Runs the `console` and `python` blocks of each page, in order, beside a copy of the examples."""

import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(console|python)\n(.*?)^```", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)
HEADLINE = re.compile(r"^(FAULT|DIVERGED|BENIGN|MATCH|NaN|NAN)\b.*", re.MULTILINE)
FOUND_SOMETHING = (1, 4)


def run(command, folder, programs):
    environment = {key: x for key, x in os.environ.items() if key != "PYTHONPATH"}
    done = subprocess.run(
        command,
        shell=True,
        cwd=folder,
        env={**environment, "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert "Traceback" not in done.stdout, f"{command}\n{done.stdout}"
    return done


def plain_compiler_differs(command):
    """For the example that a `tensortap check` names, without tensortap."""
    model, inputs = runpy.run_path(ROOT / re.search(r"(\S+\.py)", command)[1])["build"]()
    with torch.no_grad():
        if "onnxruntime" in command:
            exported = torch.onnx.export(model, inputs, dynamo=True, verbose=False)
            (actual,) = exported(*inputs)
        else:
            actual = torch.compile(model)(*inputs)
        expected = model(*inputs)
    return actual.shape != expected.shape or not torch.allclose(actual, expected, atol=1e-4)


def run_console(block, folder, programs, is_exact):
    for command, shown in COMMAND.findall(block):
        done = run(command, folder, programs)
        headline = HEADLINE.search(shown)
        if headline and headline[1] == "FAULT" and not plain_compiler_differs(command):
            pytest.skip("this compiler does not have the bug that the page shows")
        assert done.returncode in (0, *FOUND_SOMETHING), f"{command}\n{done.stdout}"
        lines = shown.splitlines() if is_exact else [headline[0]] if headline else []
        assert [x for x in lines if x not in done.stdout] == [], f"{command}\n{done.stdout}"


def run_page(page, folder, programs, is_exact=False):
    """`is_exact` asks for every line that is shown, and not only for the headline."""
    shutil.copytree(ROOT / "examples", folder / "examples")
    blocks = BLOCK.findall(page.read_text())
    for block in (text for kind, text in blocks if kind == "console"):
        run_console(block, folder, programs, is_exact)
    # A page's blocks build on each other, so they run as one script.
    (folder / "page.py").write_text("\n".join(text for kind, text in blocks if kind == "python"))
    done = run("python page.py", folder, programs)
    assert done.returncode == 0, done.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name
)
@pytest.mark.sampled(every=5)
def test_a_page_works_as_written(page, tmp_path):
    run_page(page, tmp_path, Path(sys.executable).parent)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)
    targets = re.findall(r"\]\(([^)#:]+)(?:#[^)]*)?\)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page_and_the_pages_run_every_example():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
    blocks = "".join(text for page in PAGES for _, text in BLOCK.findall(page.read_text()))
    assert [path.name for path in ROOT.glob("examples/*.py") if path.name not in blocks] == []
