"""Installing outside the checkout, from a wheel and from a git URL, with each extra."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from cli.command import MLP, SCALED, save_onnx
from test_docs import run_page

ROOT = Path(__file__).parents[1]


def run(*words, cwd, status=0):
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    command = [str(word) for word in words]
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == status, f"{command}\n{done.stdout}\n{done.stderr}"
    return done


def wheel(folder):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, ROOT, cwd=folder)
    return next(folder.glob("*.whl")).as_uri()


def git_url(folder):
    """A repository of its own, so that the test sees edits that are not committed yet."""
    repository = folder / "repository"
    shutil.copytree(ROOT / "src", repository / "src")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, repository)
    settings = ["user.name=test", "user.email=test@example.invalid", "commit.gpgsign=false"]
    git = ["git", *(word for setting in settings for word in ("-c", setting))]
    for words in (["init"], ["add", "."], ["commit", "--message", "Everything"]):
        run(*git, *words, cwd=repository)
    return repository.as_uri().replace("file://", "git+file://localhost")  # older pips need a host


class Environment:
    def __init__(self, folder):
        self.folder = folder
        self.bin = folder / "venv/bin"
        run(sys.executable, "-m", "venv", "--without-pip", "venv", cwd=folder)

    def pip(self, *words):
        run(sys.executable, "-m", "pip", "--python", self.bin / "python", *words, cwd=self.folder)

    def install(self, requirement):
        self.pip("install", "--no-compile", "--constraint", ROOT / "constraints.txt", requirement)

    def tensortap(self, *words, status=0):
        return run(self.bin / "tensortap", *words, cwd=self.folder, status=status)

    def compilers(self):
        rows = self.tensortap("--version").stdout.splitlines()[2:]
        return {row.split()[0] for row in rows if "not found" not in row}

    def verdict(self, *words):
        return json.loads(self.tensortap("check", *words, "--json").stdout)["verdict"]

    def refusal(self, *words):
        return self.tensortap("check", *words, status=2).stderr


@pytest.fixture
def environment(tmp_path):
    (tmp_path / "mlp.py").write_text(MLP)
    save_onnx(tmp_path / "scaled.onnx", SCALED)
    yield Environment(tmp_path)
    shutil.rmtree(tmp_path / "venv")  # more than a gigabyte, and pytest would keep it


@pytest.mark.slow
@pytest.mark.parametrize("source", [wheel, git_url])
@pytest.mark.sampled(every=2)
def test_each_extra_installs_and_checks_a_model(environment, tmp_path, source):
    url = source(tmp_path)

    environment.install(f"tensortap @ {url}")
    assert environment.compilers() == set()
    assert "pip install 'tensortap[onnx]'" in environment.refusal("scaled.onnx")
    assert "pip install 'tensortap[torch]'" in environment.refusal("mlp.py:build")
    environment.tensortap("view", ROOT / "tests/recording/version-1", "--html", "view.html")
    assert "doubled" in (tmp_path / "view.html").read_text()

    environment.install(f"tensortap[onnx] @ {url}")
    assert environment.compilers() == {"onnx", "onnxruntime", "onnxscript"}
    assert environment.verdict("scaled.onnx") == "match"
    assert "pip install 'tensortap[tvm]'" in environment.refusal("scaled.onnx", "--backend", "tvm")
    assert "'tensortap[openvino]'" in environment.refusal("scaled.onnx", "--backend", "openvino")

    environment.pip("uninstall", "--yes", "onnx", "onnx-ir", "onnxruntime", "onnxscript")
    environment.install(f"tensortap[torch] @ {url}")
    assert environment.compilers() == {"torch"}
    assert environment.verdict("mlp.py:build", "--backend", "fx") == "match"

    environment.install(f"tensortap[all] @ {url}")
    assert environment.compilers() == {
        "torch",
        "onnx",
        "onnxruntime",
        "onnxscript",
        "openvino",
        "tvm",
    }
    assert environment.verdict("scaled.onnx", "--backend", "tvm") == "match"


@pytest.mark.slow
@pytest.mark.long
def test_the_readme_works_as_shown_from_a_wheel(environment, tmp_path):
    environment.install(f"tensortap[all] @ {wheel(tmp_path)}")
    run_page(ROOT / "README.md", tmp_path, environment.bin, is_exact=True)


@pytest.mark.slow
def test_a_provider_that_compiles(environment, tmp_path):
    """Its package takes the place of onnxruntime, and so needs an environment of its own."""
    environment.install(f"tensortap @ {wheel(tmp_path)}")
    for requirement in ("onnx", "pytest", "onnxruntime-openvino==1.24.1"):
        environment.install(requirement)
    tests = ROOT / "tests/compilers/onnxruntime/with_openvino_provider.py"
    run(environment.bin / "pytest", "--noconftest", "-p", "no:cacheprovider", tests, cwd=ROOT)
