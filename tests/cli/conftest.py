from pathlib import Path

import pytest
from cli.command import MLP, SCALED, save_onnx


@pytest.fixture(autouse=True)
def folder_with_models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mlp.py").write_text(MLP)
    save_onnx("scaled.onnx", SCALED)
