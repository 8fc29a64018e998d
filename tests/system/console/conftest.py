from contextlib import ExitStack

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.system.console.fleet import CHROMIUM, NEW, OLD, SUBJECT, Fleet, give_key


@pytest.fixture(scope="package")
def fleet(tiny_model, tmp_path_factory):
    with ExitStack() as stack:
        running = Fleet(stack, tiny_model, tmp_path_factory.mktemp("console"))
        running.register(SUBJECT, OLD, NEW)
        running.label(SUBJECT, 1)
        yield running


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=15_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def page(fleet, browser):
    """Whatever a test does, no script fails, no text becomes markup, and nothing is fetched from elsewhere."""
    with browser.new_context(viewport={"width": 1200, "height": 760}) as context:
        page, errors, urls = context.new_page(), [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: urls.append(request.url))
        page.goto(fleet.url)
        expect(page.get_by_role("alert")).to_have_text("This server needs a valid API key.")
        give_key(page, "reader")
        expect(page.locator("#version h2")).to_have_text(SUBJECT)
        yield page
        assert (errors, page.title(), page.locator("#planted").count()) == ([], "Guiderail", 0)
        assert all(url.startswith((fleet.url, fleet.decoder_urls[0])) for url in urls)
