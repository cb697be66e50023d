"""Making a page for a test."""

import shutil
from pathlib import Path

from cli.command import tensortap

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
CASES = Path(__file__).parents[1] / "cases"
CHOSEN = "[role=option][aria-selected=true]"


def html_of(folder, *words):
    path = folder / "report.html"
    assert tensortap(*words, "--html", path).status in (0, 1)
    return path
