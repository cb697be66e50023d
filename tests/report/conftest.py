import pytest
from report.browsing import CASES, CHROMIUM, html_of


@pytest.fixture(scope="module")
def browser():
    if CHROMIUM is None:
        pytest.skip("needs Chromium on the PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def visit(browser):
    """Opens a file. Any console message, script error or request fails the test."""
    page = browser.new_page(viewport={"width": 1280, "height": 900})
    trouble, opened = [], []
    page.on("console", lambda message: trouble.append(message.text))
    page.on("pageerror", trouble.append)
    page.on("dialog", trouble.append)
    page.on("request", lambda request: request.url in opened or trouble.append(request.url))

    def open_file(path):
        opened.append(path.as_uri())
        page.goto(opened[-1])
        return page

    yield open_file
    page.close()
    assert trouble == []


@pytest.fixture(scope="session")
def fault(tmp_path_factory):
    model = f"{CASES / 'ort_rms_norm_without_keepdims.py'}:build"
    return html_of(tmp_path_factory.mktemp("fault"), "check", model)
