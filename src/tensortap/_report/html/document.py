"""Filling the template. Text from a model is escaped here, or set as text by the script."""

from __future__ import annotations

import base64
import hashlib
import html
import json
from importlib import resources
from pathlib import Path

from tensortap._core import files
from tensortap._core.text import printable, printable_code
from tensortap._report.html.pages import Page

_SCRIPTS = ("shared.js", "charts.js", "table.js", "detail.js", "main.js")
_INLINE_HEIGHT = 900


def save(page: Page, path: Path) -> None:
    files.write(path, _render(page).encode())


def is_page(path: Path) -> bool:
    return " · tensortap</title>" in files.start_of(path)


def inline(page: Page) -> str:
    """In a frame, which keeps our styles and the notebook's apart."""
    return (
        f'<iframe title="tensortap report" sandbox="allow-scripts" '
        f'style="width:100%;height:{_INLINE_HEIGHT}px;border:0" '
        f'srcdoc="{html.escape(_render(page))}"></iframe>'
    )


def _render(page: Page) -> str:
    import jinja2  # here, so that only a run that writes HTML pays for the import

    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(printable=printable, code=printable_code)
    script = "\n".join(map(_asset, _SCRIPTS))
    data = json.dumps(page.data, separators=(",", ":"), allow_nan=False)
    return environment.from_string(_asset("page.html")).render(
        page=page,
        styles=_asset("styles.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        data=data.replace("<", "\\u003c"),  # so that no name can close the script element
    )


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")
