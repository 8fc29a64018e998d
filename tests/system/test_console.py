"""The console in headless Chromium, against services that have keys. `CONSOLE_SHOTS` names a folder for screenshots."""

import json
import os
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

import guiderail
from tests.support.schemas import is_valid
from tests.support.services import serve

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
MARKUP = '<img src=x id="planted"><script>document.title="run"</script>'
SUBJECT = '<b id="planted">a%b'
OLD = {"type": "object", "properties": {"2": {"const": MARKUP}, "1": {"const": 10**20 + 1}}, "required": ["2", "1"]}
NEW = {**OLD, "properties": {**OLD["properties"], "why": {"type": "string"}}, "required": ["2", "1", "why"]}

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="there is no Chromium on the PATH")]


@pytest.fixture(scope="module")
def served(tiny_model, tmp_path_factory):
    keys = "--api-key", "reader", "--register-key", "writer"
    with serve(tiny_model, tmp_path_factory.mktemp("console"), *keys, key="writer") as server:
        with guiderail.Client(registry_url=server.registry_url, api_key="writer") as client:
            for schema in (OLD, NEW):
                client.register(SUBJECT, schema)
            label = f"{guiderail.exchanges.subject_url(server.registry_url, SUBJECT)}/labels/production"
            client._http.call("PUT", label, json={"version": 1})
        yield server


@pytest.fixture
def page(served, request):
    """Whatever a test does, no script fails, no text becomes markup, and nothing is fetched from elsewhere."""
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        page, errors, urls = playwright.chromium.launch(executable_path=CHROMIUM).new_page(), [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: urls.append(request.url))
        page.goto(served.registry_url)
        expect(page.get_by_role("alert")).to_have_text("This server needs a valid API key.")
        page.get_by_label("API key").fill("reader")
        page.keyboard.press("Enter")
        expect(page.locator("#version h2")).to_have_text(SUBJECT)
        yield page
        if folder := os.environ.get("CONSOLE_SHOTS"):
            page.screenshot(path=Path(folder) / f"{request.node.originalname}.png")
        assert (errors, page.title(), page.locator("#planted").count()) == ([], "Guiderail", 0)
        assert all(url.startswith((served.url, served.registry_url)) for url in urls)


def test_versions_labels_diffs_and_decoders(page):
    assert page.locator("#version pre").inner_text() == json.dumps(NEW, indent=2)
    expect(page.locator("#version")).to_contain_text("#/properties/why: the string is free text")
    expect(page.locator("#decoders")).to_contain_text("in step")
    page.get_by_text("v1 · production").click()
    expect(page.locator("#version pre")).not_to_contain_text("why")
    page.get_by_label("Compare").select_option("2")
    expect(page.locator("#version .removed").nth(2)).to_contain_text('"why": {')


@pytest.mark.parametrize(
    ("kind", "source", "marked"),
    [
        ("JSON", '{"anyOf": [{}, {"properties": {"a/b": {"type": "string", "pattern": "(a"}}}]}', '"(a"'),
        ("JSON", '{"title": "🙂", oops}', "oops"),
        ("LARK", 'start: "a"\n  | missing', "missing"),
        ("GUIDANCE", 'start: "a"{2} /b*/\n  | missing', "missing"),
    ],
)
def test_an_error_is_marked_in_place(page, kind, source, marked):
    page.get_by_role("link", name="Playground").click()
    expect(page.locator("#verdict")).to_contain_text("forced")
    page.get_by_label("Kind of grammar").select_option(kind)
    page.locator("#source").fill(source)
    expect(page.locator("#marks mark")).to_have_text(marked)
    expect(page.locator("#verdict .bad")).to_be_visible()


def test_a_reply_streams_with_its_tokens_marked_and_shows_in_the_charts(page):
    page.get_by_role("button", name="Try it").click()
    page.get_by_label("Relaxed tail").check()
    page.get_by_label("Most tokens").fill("150")
    page.get_by_role("button", name="Generate").click()
    expect(page.locator("#summary")).to_contain_text("seconds")
    assert is_valid(NEW, page.locator("#reply").text_content())
    core, tail = ("".join(page.locator(f"#reply .{part}").all_text_contents()) for part in ("core", "tail"))
    assert core.rstrip().endswith('"why"') and "".join(tail.split()).startswith(':"')
    for origin in ("forced", "sampled"):
        expect(page.locator("#summary")).to_contain_text(f"{page.locator(f'#reply .{origin}').count()} {origin}")
    page.get_by_role("link", name="Metrics").click()
    expect(page.locator("#metrics section", has_text="Batch mix")).to_contain_text("100% relaxed")
    expect(page.locator("#metrics svg:has(path)")).to_have_count(5)
