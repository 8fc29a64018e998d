import json

import httpx2
from playwright.sync_api import expect

from tests.system.console.fleet import MARKS, NEW, SUBJECT, button, give_key, go, hanging, held, look

pytestmark = MARKS


def test_versions_labels_diffs_and_decoders(fleet, page):
    assert page.locator("#text").inner_text() == json.dumps(NEW, indent=2)
    expect(page.locator("#facts")).to_contain_text("#/properties/why: the string is free text")
    expect(page.locator("#facts")).to_contain_text(
        f"2 of 2 connected decoders hold it: {', '.join(sorted(fleet.names))}"
    )
    expect(page.locator("#decoders .good")).to_have_text(["in step"] * 2)
    page.get_by_text("v1 · production").press("Enter")
    expect(page.locator("#text")).not_to_contain_text("why")
    expect(page.get_by_text("v1 · production")).to_be_focused()
    page.get_by_label("Compare").focus()
    page.keyboard.press("ArrowDown")
    expect(page.locator("#text .removed").nth(1)).to_contain_text('"why": {')
    expect(page.get_by_label("Compare")).to_be_focused()
    look(page, "registry")
    page.get_by_label("Filter the subjects").fill("<i>none")
    expect(page.locator("#subjects")).to_have_text("No subject matches “<i>none”.")


def test_the_page_follows_the_registry_and_shows_no_subject_under_anothers_error(fleet, page):
    fleet.register("!first", {"const": 1}, {"const": 2})
    fleet.label("!first", 1)
    page.get_by_role("link", name="!first").focus()
    expect(page.locator("#version h2")).to_have_text(SUBJECT)
    page.keyboard.press("Enter")
    expect(page.locator("#version h2")).to_have_text("!first")
    page.get_by_text("v1 · production").focus()
    fleet.label("!first", 2)
    expect(page.locator("#versions a")).to_have_text(["v1", "v2 · production"])
    expect(page.locator("#versions a").first).to_be_focused()
    fleet.call("DELETE", "!first")
    expect(page.locator("#no-version")).to_contain_text("Subject '!first' not found. It may have been deleted.")
    expect(page.get_by_role("link", name="!first")).to_be_hidden()
    for address in ("registry/unknown", "registry/%", "registry/a%23"):
        page.get_by_role("link", name=SUBJECT).click()
        expect(page.locator("#version")).to_be_visible()
        go(page, address)
        expect(page.locator("#no-version .warning")).to_be_visible()
        expect(page.locator("#version")).to_be_hidden()
    go(page, "registry/..")
    expect(page.locator("#no-version .warning")).to_have_text("A browser cannot ask for the name “.” or “..”.")


def test_a_page_says_that_it_is_stale_while_the_compiler_hangs(fleet, page):
    with hanging(fleet.compiler):
        expect(page.get_by_role("alert")).to_contain_text("has not answered for 5 seconds. This page is stale")
        expect(page.locator("#version h2")).to_have_text(SUBJECT)
        go(page, "registry/other")
        expect(page.locator("#version")).to_be_hidden()
    expect(page.get_by_role("alert")).to_be_hidden()
    expect(page.locator("#decoders .good")).to_have_count(2)


def test_a_decoder_that_hangs_is_named_on_every_page(fleet, page):
    (stuck, sound), tabs = fleet.names, [page.context.new_page() for _ in range(2)]
    for tab, name in zip(tabs, ("metrics", "playground"), strict=True):
        tab.goto(f"{fleet.url}#{name}")
        give_key(tab, "reader")
    metrics, playground = tabs
    expect(metrics.locator("#metrics svg")).to_have_count(6)
    expect(page.locator("#decoders .good")).to_have_count(2)
    go(page, "registry/late")
    with hanging(fleet.decoders[0]):
        fleet.register("late", {"const": "late"})
        expect(page.locator("#facts")).to_contain_text(
            f"1 of 2 connected decoders hold it: {sound}.Not yet on {stuck}."
        )
        expect(page.locator("#decoders li", has_text=stuck)).to_contain_text("behind")
        look(page, "behind")
        button(playground, "Generate").click()
        expect(playground.get_by_role("status")).to_contain_text("Nothing has come for 5 seconds")
        button(playground, "Stop").press("Enter")
        expect(playground.get_by_role("status")).to_have_text("Stopped before the first token.")
        expect(button(playground, "Stop")).to_be_focused()
        expect(metrics.get_by_role("alert")).to_contain_text(f"{fleet.decoder_urls[0]} has not answered for 5 seconds.")
        look(metrics, "stale")
        expect(page.locator("#decoders li", has_text=stuck)).to_contain_text("It has stopped or hangs.")
    expect(page.locator("#facts")).to_contain_text("2 of 2 connected decoders")
    expect(metrics.get_by_role("alert")).to_be_hidden()


def test_a_label_moves_only_with_a_register_key_and_as_it_was_reviewed(fleet, page):
    fleet.register("levels", *({"enum": list(range(count))} for count in (1, 2, 3)))
    fleet.label("levels", 1)
    go(page, "registry/levels/2")
    expect(page.locator("#title")).to_contain_text("levelsv2")
    dialog = page.get_by_role("dialog")
    button(page, "Move a label here").click()
    expect(dialog).to_contain_text("This key may only read.")
    expect(button(page, "Move")).to_be_disabled()
    page.keyboard.press("Escape")
    expect(button(page, "Move a label here")).to_be_focused()
    give_key(page, "writer")
    button(page, "Move a label here").click()
    expect(dialog).to_contain_text("production moves from v1 to v2")
    expect(dialog.locator(".added").last).to_have_text("+    1")
    expect(dialog).to_contain_text("Backward compatible: v2 accepts all that v1 does.")
    expect(dialog).to_contain_text("Not forward compatible: v2 accepts 1, which v1 rejects.")
    look(page, "label")
    fleet.label("levels", 3)
    page.keyboard.press("Enter")
    expect(dialog).to_contain_text("The registry has changed meanwhile")
    expect(dialog).to_contain_text("Not backward compatible: v3 accepts 2, which v2 rejects.")
    assert fleet.call("GET", "levels", "/labels") == {"production": 3}
    page.keyboard.press("Enter")
    expect(page.locator("#versions a")).to_have_text(["v1", "v2 · production", "v3"])
    expect(dialog).to_be_hidden()


def test_an_edit_is_saved_as_a_version_if_the_subjects_level_allows_it(fleet, page):
    fleet.register("sizes", {"enum": ["s", "m"]})
    httpx2.put(f"{fleet.url}/config/sizes", json={"compatibility": "BACKWARD"}, auth=("", "writer")).raise_for_status()
    give_key(page, "writer")
    go(page, "playground/sizes/1")
    expect(page.locator("#base")).to_contain_text("sizes v1")
    dialog = page.get_by_role("dialog")
    for schema, finding in (('["s", "m"]', "already sizes v1"), ('["s"]', 'refuses it: version 1 accepts "m"')):
        page.locator("#source").fill(f'{{"enum": {schema}}}')
        button(page, "Save as a version").click()
        expect(dialog).to_contain_text(finding)
        expect(button(page, "Save")).to_be_disabled()
        button(page, "Cancel").click()
    page.locator("#source").fill('{"enum": ["s", "m", "<b id=planted>"]}')
    button(page, "Save as a version").click()
    page.get_by_label("Subject", exact=True).fill("other")
    expect(dialog).to_contain_text("This is a new subject")
    page.get_by_label("Subject", exact=True).fill("sizes")
    expect(dialog).to_contain_text("BACKWARD, allows it")
    expect(dialog.locator(".added").last).to_have_text('+    "<b id=planted>"')
    look(page, "save")
    button(page, "Save").dblclick()
    expect(page).to_have_url(f"{fleet.url}/#registry/sizes/2")
    assert fleet.call("GET", "sizes", "/versions/latest/schema") == {"enum": ["s", "m", "<b id=planted>"]}
    page.go_back()
    expect(page.locator("#drafts a")).to_have_text(["Scratch pad", "sizes v1"])


def test_a_change_that_was_sent_keeps_its_dialog_until_the_registry_answers(fleet, page):
    give_key(page, "writer")
    page.get_by_role("link", name="Playground").click()
    dialog, subject = page.get_by_role("dialog"), page.get_by_label("Subject", exact=True)
    listings, writes = held(page, f"{fleet.url}/subjects"), held(page, f"{fleet.url}/subjects/slow/versions")
    assert button(page, "Save as a version").evaluate("button => (button.click(), review.open)")
    subject.fill("slow")
    with page.expect_request(f"{fleet.url}/subjects/slow/versions"):
        button(page, "Save").click()
    expect(button(page, "Cancel")).to_be_disabled()
    expect(subject).not_to_be_editable()
    page.keyboard.press("Escape")
    go(page, "metrics")
    expect(page.locator("#metrics")).to_be_visible()
    expect(dialog).to_be_visible()
    writes.pop().fulfill(status=422, json={"message": "the schema is too wide"})
    expect(dialog).to_contain_text("The schema is too wide.")
    button(page, "Cancel").click()
    expect(dialog).to_be_hidden()
    for listing in listings:
        listing.abort()


def test_a_number_that_has_gone_to_other_content_is_not_taken_for_what_was_shown(fleet, page):
    def replace(value):
        for query in ("", "?permanent=true"):
            fleet.call("DELETE", "reused", f"/versions/2{query}")
        fleet.register("reused", {"const": value})

    fleet.register("reused", {"const": 1}, {"const": 2})
    fleet.label("reused", 1)
    give_key(page, "writer")
    go(page, "registry/reused/2")
    expect(page.locator("#title")).to_contain_text("reusedv2")
    button(page, "Move a label here").click()
    expect(page.get_by_role("dialog")).to_contain_text("production moves from v1 to v2")
    replace(3)
    button(page, "Move").click()
    expect(page.get_by_role("dialog")).to_contain_text("This v2 has been deleted since the page showed it.")
    assert fleet.call("GET", "reused", "/labels") == {"production": 1}
    go(page, "playground/reused/2")
    expect(page.locator("#source")).to_have_value('{\n  "const": 3\n}')
    replace(4)
    expect(page.locator("#source")).to_have_value('{\n  "const": 4\n}')
    expect(page.locator("#base")).to_have_text("This is the registered reused v2.")
