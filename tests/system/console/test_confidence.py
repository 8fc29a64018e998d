import json
import re

import pytest
from playwright.sync_api import expect

from tests.system.console.fleet import MARKS, MARKUP, button, look

pytestmark = MARKS


def test_each_value_of_a_given_reply_gets_the_shade_of_its_confidence(page):
    """The reply is made up, since a tiny model has neither thoughts nor a value of each shade."""
    answer = json.dumps({"a/b": MARKUP, "items": [{"n": 1.5}, True], "none": [], "kind": "high"})
    pieces = [('{"kind": "a thought"}', "reasoning"), *((answer[at : at + 7], "core") for at in range(0, 200, 7))]
    details = {
        "tokens": [{"text": text, "part": part, "origin": "sampled"} for text, part in pieces],
        "confidence": {"/a~1b": 0.9, "/items/0/n": 0.899, "/items/1": 0.5, "/kind": 0.05},
        "probabilities": {"/kind": {"high": 0.05, MARKUP: 0.95}},
        **{name: [] for name in ("closed_fields", "relaxed_violations")},
        **{f"{origin}_tokens": 1 for origin in ("sampled", "drafted", "forced")},
    }
    body = f"data: {json.dumps({'choices': [{'finish_reason': 'stop', 'guiderail': details}]})}\n\ndata: [DONE]\n\n"
    page.route("**/v1/chat/completions", lambda route: route.fulfill(body=body))
    page.get_by_role("link", name="Playground").click()
    button(page, "Generate").click()
    for shade, values in (("sure", [json.dumps(MARKUP)]), ("unsure", ["1.5", "true"]), ("doubtful", ['"high"'])):
        expect(page.locator(f"#reply .{shade}")).to_have_text(values)
    expect(page.locator("#reply")).to_have_text(pieces[0][0] + answer)
    expect(page.locator("#summary td mark")).to_have_text(["0.05", "0.50", "0.89", "0.90"])
    expect(page.locator("#summary tbody tr").first).to_contain_text(f"{MARKUP} 0.95, high 0.05")
    look(page, "confidence")
    page.get_by_label("Shade by").select_option("origin")
    expect(page.locator("#reply .sampled")).to_have_count(len(pieces))


def test_every_value_of_a_decoders_reply_is_shaded(page):
    properties = {"size": {"enum": ["small", "large"]}, "é": {"type": "string", "pattern": "^猫[a-z]{3}$"}}
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    page.get_by_role("link", name="Playground").click()
    page.locator("#source").fill(json.dumps(schema))
    button(page, "Generate").click()
    expect(page.locator("#reply mark")).to_have_count(2)
    reply = json.loads(page.locator("#reply").text_content())
    assert [json.loads(text) for text in page.locator("#reply mark").all_text_contents()] == list(reply.values())
    options = page.locator("#summary tr", has_text="/size").locator("td").last.text_content()
    probabilities = dict(one.split() for one in options.split(", "))
    assert probabilities.keys() == {"small", "large"}
    assert sum(map(float, probabilities.values())) == pytest.approx(1, abs=0.02)
    page.get_by_label("Kind of grammar").select_option("REGEX")
    page.locator("#source").fill("id-[0-9]{3}")
    page.get_by_label("Relaxed tail").check()
    button(page, "Generate").click()
    expect(page.locator("#reply mark")).to_have_text(re.compile("^id-[0-9]{3}$"))
    expect(page.locator("#summary td").first).to_have_text("the whole reply")
