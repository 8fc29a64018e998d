import json
import re
from urllib.parse import quote

from playwright.sync_api import expect

from tests.support.schemas import is_valid
from tests.system.console.fleet import MARKS, NEW, SUBJECT, button, go, held, look

pytestmark = MARKS
ORIGINS = ("sampled", "drafted", "forced")


def generate(page):
    with page.expect_request("**/v1/chat/completions") as sent:
        button(page, "Generate").click()
    expect(page.get_by_role("status")).to_contain_text("Done")
    return sent.value.post_data_json


def long_schema(last):
    """Make a schema whose line 63 is `last`, after lines that wrap."""
    lines = [f'    "field_{number}": {{"const": "{"some words " * (number % 7)}"}},' for number in range(60)]
    return "\n".join(['{"type": "object",', '  "properties": {', *lines, f"    {last}", "  }", "}"])


def test_the_address_names_the_version_and_each_draft_survives(fleet, page):
    source, stored = page.locator("#source"), json.dumps(NEW, indent=2)
    page.get_by_role("link", name="Playground").click()
    source.fill('{"const": "scratch"}')
    page.get_by_label("Prompt").fill("My prompt")
    page.get_by_role("link", name="Registry").click()
    page.get_by_role("link", name="Try it").press("Enter")
    expect(page).to_have_url(f"{fleet.url}/#playground/{quote(SUBJECT, safe='')}/2")
    expect(page.locator("#playground")).to_be_focused()
    page.reload()
    expect(source).to_have_value(stored)
    source.fill('{"const": "edit"}')
    page.go_back()
    page.get_by_role("link", name="Try it").click()
    page.reload()
    expect(page.locator("#base")).to_have_text(f"This is your edit of {SUBJECT} v2.")
    expect(source).to_have_value('{"const": "edit"}')
    page.once("dialog", lambda question: question.accept())
    button(page, "Discard my edits").click()
    expect(source).to_have_value(stored)
    page.get_by_role("link", name="Scratch pad · edited").click()
    expect(source).to_have_value('{"const": "scratch"}')
    expect(page.get_by_label("Prompt")).to_have_value("My prompt")


def test_a_version_with_named_references_is_shown_compared_and_tried(fleet, page):
    schema = {"$id": "https://example.com/a/order.json", "type": "array", "minItems": 2, "maxItems": 2}
    schema["prefixItems"] = [{"$ref": "./city.json#/$defs/name"}, {"const": {"$ref": "city.json"}}]
    for version, city in enumerate(("Lima", "Oslo"), 1):
        fleet.register("city", {"$defs": {"name": {"const": city}}})
        fleet.register("order", schema, references=[{"name": "city.json", "subject": "city", "version": version}])
    go(page, "registry/order/2/1")
    expect(page.locator("#version .reference")).to_have_text("city.json refers to city v2")
    expect(page.locator("#text .removed")).to_have_text("-reference city.json: city/1")
    page.get_by_role("link", name="Try it").click()
    expect(page.locator("#verdict")).to_contain_text("Oslo")
    expect(page.locator("#base .reference")).to_have_text("city.json refers to city v2")
    assert generate(page)["structured_outputs"] == {"registry": "order/2"}
    page.locator("#source").fill(json.dumps(schema | {"minItems": 3, "maxItems": 3, "items": {"const": 7}}))
    expect(page.locator("#reply")).to_be_empty()
    expect(page.get_by_role("status")).to_contain_text("The grammar has changed.")
    generate(page)
    assert json.loads(page.locator("#reply").text_content()) == ["Oslo", {"$ref": "city.json"}, 7]


def test_an_error_stands_beside_its_line(page):
    cases = [
        ("JSON", '{"anyOf": [{}, {"properties": {"a/b": {"pattern": "(a"}}}]}', 1, '"(a"', "The regex is broken"),
        ("JSON", '{"title": "🙂", oops}', 1, "oops", "not valid JSON"),
        ("LARK", 'start: "a"\n  | missing', 2, "missing", "missing"),
        ("GUIDANCE", 'start: "a"{2} /b*/\n  | missing', 2, "missing", "missing"),
        ("REGEX", r"\\1(a)\1", 1, r"\1", "repeats what a group has matched"),
        ("JSON", long_schema('"field_4": {}'), 63, '"field_4"', 'The key "field_4" is already on line 7.'),
        ("JSON", long_schema(r'"a": {"pattern": "(a)\\1"}'), 63, r'"(a)\\1"', "repeats what a group has matched"),
        ("JSON", long_schema('"a": {"$ref": "#/$defs/b"}'), 63, '"#/$defs/b"', "is not defined in this schema"),
    ]
    page.get_by_role("link", name="Playground").click()
    for kind, source, line, marked, words in cases:
        page.get_by_label("Kind of grammar").select_option(kind)
        page.locator("#source").fill(source)
        expect(page.locator("#marks > div").nth(line - 1).locator("mark")).to_have_text(marked)
        expect(page.locator("#verdict .bad")).to_contain_text(re.compile(f"^Line {line} .*{re.escape(words)}"))
        expect(page.locator(".faulty #callout")).to_be_in_viewport()
    look(page, "error")
    button(page, "Line 63").click()
    page.keyboard.type('"#/properties/field_1"')
    expect(page.locator("#verdict")).to_contain_text("A random text")
    assert page.locator("#source").evaluate("area => area.scrollHeight == area.clientHeight")  # Both wrap alike.


def test_a_reply_has_its_tokens_marked_in_the_colours_of_the_charts(page):
    page.get_by_role("link", name="Try it").click()
    expect(page.locator("#verdict")).to_contain_text("Line 10 #/properties/why")
    page.get_by_label("Relaxed tail").check()
    page.get_by_label("Most tokens").fill("150")
    page.get_by_label("Shade by").select_option("origin")
    generate(page)
    assert is_valid(NEW, page.locator("#reply").text_content())
    core, tail = ("".join(page.locator(f"#reply .{part}").all_text_contents()) for part in ("core", "tail"))
    assert core.rstrip().endswith('"why"') and "".join(tail.split()).startswith(':"')
    for origin in ORIGINS:
        expect(page.locator("#summary")).to_contain_text(f"{page.locator(f'#reply .{origin}').count()} {origin}")
    look(page, "origins")
    shade = "node => getComputedStyle(node).getPropertyValue('--shade')"
    shades = [page.locator(f"#origin-legend .{origin}").evaluate(shade) for origin in ORIGINS]
    page.get_by_role("link", name="Metrics").click()
    legend = page.locator("#metrics section", has_text="Tokens a second").locator("span.series")
    expect(legend).to_contain_text(list(ORIGINS))
    assert [one.evaluate(shade) for one in legend.all()] == shades and len(set(shades)) == 3
    latencies = page.locator("#metrics section", has_text="P95").locator("span.series")
    expect(latencies).to_contain_text([re.compile(r"^[\d.]+ relaxed"), "plain: none"])
    expect(page.locator("#metrics section", has_text="prefix cache")).to_contain_text("No request has finished")
    expect(page.locator("#rollouts tr", has_text=f"{SUBJECT} v2").locator("td").nth(1)).to_have_text("1")
    look(page, "metrics")


def test_a_decoder_without_traffic_shows_no_figure_for_it(fleet, page):
    page.route("**/metrics", lambda route: route.fulfill(response=route.fetch(url=f"{fleet.decoder_urls[1]}/metrics")))
    page.get_by_role("link", name="Metrics").click()
    for title in ("P95 latency", "Batch mix", "Grammar cache", "Masked share"):
        chart = page.locator("#metrics section", has_text=title)
        expect(chart.locator(".figures")).to_have_text(re.compile("^No .*requests in the last five minutes.$"))
        expect(chart.locator("path")).to_have_count(0)


def test_a_double_click_generates_once_and_stop_says_that_the_reply_is_incomplete(page):
    sent = []
    page.on("request", lambda request: request.url.endswith("/completions") and sent.append(request))
    page.get_by_role("link", name="Playground").click()
    page.get_by_label("Kind of grammar").select_option("REGEX")
    page.locator("#source").fill("[a-z ]{1,}!{9}")
    page.get_by_label("Most tokens").fill("100000")
    button(page, "Generate").dblclick()
    expect(page.locator("#status.bad")).to_contain_text("max_tokens")
    page.locator("#source").fill("([a-z] ){200}")
    page.get_by_label("Prompt").fill("Go")
    page.get_by_label("Most tokens").fill("420")
    button(page, "Generate").dblclick()
    # The tiny model is quick, so the page itself presses Stop when the first token shows.
    page.wait_for_function("() => reply.textContent && !document.getElementById('stop').click()")
    expect(page.get_by_role("status")).to_have_text("Stopped. The reply is incomplete.")
    expect(button(page, "Generate")).to_be_focused()
    expect(button(page, "Generate")).to_be_enabled()
    assert len(sent) == 2 and 0 < len(page.locator("#reply").text_content()) < 400


def test_a_reply_says_that_the_prompt_changed_while_it_was_awaited(page):
    page.get_by_role("link", name="Try it").click()
    expect(page.locator("#base")).to_contain_text("This is the registered")
    requests = held(page, "**/v1/chat/completions")
    with page.expect_request("**/v1/chat/completions"):
        button(page, "Generate").click()
    page.get_by_label("Prompt").fill("Another prompt")
    requests.pop().fulfill(body="data: [DONE]\n\n")
    expect(page.get_by_role("status")).to_have_text("This reply is to the earlier prompt.")


def test_the_metrics_hold_across_a_restart_and_round_no_share_to_none_or_all(page):
    def scrape(route):
        prompt, cached = counts.pop(0) if len(counts) > 1 else counts[0]
        version = {"request_latency_seconds_count": 1000, "requests_closed_early_total": 4}
        version["requests_overruled_total"] = 999
        lines = [f"prompt_tokens_total {prompt}", f"prompt_tokens_cached_total {cached}"]
        lines += [f'version_{name}{{subject="a",version="1"}} {value}' for name, value in version.items()]
        route.fulfill(body="".join(f"guiderail_{line}\n" for line in lines))

    counts = [(1000, 100), (1100, 200), (300, 0)]
    page.route("**/metrics", scrape)
    page.get_by_role("link", name="Metrics").click()
    expect(page.locator("#metrics section", has_text="prefix cache").locator(".figures")).to_have_text("25% cached")
    expect(page.locator("#rollouts td")).to_have_text(["a v1", "1,000", "0", "<1%", ">99%"])
