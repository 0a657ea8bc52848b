"""Fixtures for tests in Chromium. The tests of one file share a browser."""

import shutil

import pytest

PHONE = {"viewport": {"width": 390, "height": 800}, "has_touch": True, "is_mobile": True}
PATIENCE_MS = 60_000


@pytest.fixture(scope="module")
def browser():
    """Playwright runs an event loop in this thread, so it must end before `asyncio.run` is used."""
    from playwright.sync_api import expect, sync_playwright

    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium")
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def visit(browser):
    """Opens a page, with the options of a browser context. It may not fail, or load from afar."""
    contexts, problems = [], []

    def visit(url, script="", **options):
        contexts.append(context := browser.new_context(**options))
        context.set_default_timeout(PATIENCE_MS)
        context.add_init_script(script)
        page = context.new_page()
        page.on("pageerror", lambda error: problems.append(error))
        own = (url, "data:", "blob:")
        page.on("request", lambda sent: sent.url.startswith(own) or problems.append(sent.url))
        page.goto(url)
        return page

    yield visit
    for context in contexts:
        context.close()
    assert not problems
