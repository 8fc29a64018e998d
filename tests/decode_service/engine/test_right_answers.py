"""A constraint never spoils a right answer, and a banned token's probability goes where the model meant it to."""

import json
import re
from collections import Counter
from random import Random

import numpy as np
import pytest
import torch

from decode_service.config import Capacity
from decode_service.engine.engine import Engine
from decode_service.engine.structured.mask_pool import MaskPool
from decode_service.kernels.gpu.backend import TritonKernels
from decode_service.kernels.reference import TorchKernels
from decode_service.runner.device_executor import DeviceExecutor
from tests.support.devices import DEVICE
from tests.support.engines import Always, engine_of, finish, reply, tokens_of
from tests.support.schemas import is_valid
from tests.support.scripts import END, PIECES, Scripted, asking, closed, encode, laid_out
from tests.support.seeds import seeds

MECHANISMS = {
    "masks": {},
    "jumps and drafts": {"encode": encode, "free_rows": 50},
    "overlap": {"encode": encode, "free_rows": 50, "overlap": Always()},
}
SCALARS = [
    ({"type": "integer"}, [40, -7, 0, 2500]),
    ({"type": "integer", "minimum": 1, "maximum": 100}, [1, 25, 100]),
    ({"type": "number"}, [1.5, 40, -0.25, 1e-7]),
    ({"type": "string"}, ["Lima", "", 'a "b", c.', "José\n", "北京"]),
    ({"type": "string", "maxLength": 11}, ["Main street", "é"]),
    ({"type": "string", "format": "date"}, ["2024-02-29"]),
    ({"type": "string", "pattern": "^[A-Zé]+-[0-9]+$"}, ["Aé-25", "B-100"]),
    ({"enum": ["Lima", "Limassol", 2, 25, None]}, ["Lima", "Limassol", 2, 25, None]),
    ({"type": ["boolean", "null"]}, [True, False, None]),
]
NAMES = ["name", "name_2", "n", "width", "größe", "a/b"]


def random_shape(random, depth=3):
    """A schema, and a function that makes a value for it. Its optional keys come anywhere."""
    kind = random.choice(["object", "object", "array", "map", "scalar"][: 5 if depth < 3 else 4]) if depth else "scalar"
    if kind == "scalar":
        schema, values = random.choice(SCALARS)
        return schema, lambda: random.choice(values)
    if kind != "object":
        schema, make = random_shape(random, depth - 1)
        if kind == "array":
            return {"type": "array", "items": schema}, lambda: [make() for _ in range(random.randrange(3))]
        return {"type": "object", "additionalProperties": schema}, lambda: {
            key: make() for key in random.sample(NAMES, 2)
        }
    members = {name: random_shape(random, random.randrange(depth)) for name in random.sample(NAMES, 4)}
    required = [name for name in members if random.random() < 0.5]

    def make_object():
        names = list(required)
        for name in (name for name in members if name not in required and random.random() < 0.7):
            names.insert(random.randint(0, len(names)), name)
        return {name: members[name][1]() for name in names}

    properties = {name: schema for name, (schema, _) in members.items()}
    return {"type": "object", "properties": properties, "required": required}, make_object


def replies(model, requests, **options):
    events = finish(engine_of(model, PIECES, **options), *requests)
    return [reply(events[request.id], PIECES).decode() for request in requests]


@pytest.mark.parametrize("features", MECHANISMS)
@pytest.mark.parametrize("seed", seeds(3))
def test_a_free_reply_that_is_valid_in_any_layout_is_kept_and_nothing_is_overruled(seed, features):
    random = Random(f"kept {seed}")
    shapes = [random_shape(random) for _ in range(8)]
    cases = [(schema, laid_out(make(), random)) for schema, make in shapes for _ in range(3)]
    assert all(is_valid(schema, text) for schema, text in cases)
    engine = engine_of(Scripted(*(text for _, text in cases)), PIECES, **MECHANISMS[features])
    events = finish(engine, *(asking(number, schema) for number, (schema, _) in enumerate(cases)))
    for number, (schema, text) in enumerate(cases):
        assert reply(events[number], PIECES).decode() == text, schema
        assert all(token.wish is None for token in tokens_of(events[number]))


@pytest.mark.parametrize("features", MECHANISMS)
@pytest.mark.parametrize("seed", seeds(2))
def test_a_model_that_has_more_to_say_than_the_schema_asks_keeps_its_last_value(seed, features):
    random = Random(f"more {seed}")
    cases = [(closed(name=schema), value) for schema, values in SCALARS for value in values]
    scripts = [laid_out({"name": value, "more": 30}, random) for _, value in cases]
    requests = [asking(number, schema) for number, (schema, _) in enumerate(cases)]
    written = replies(Scripted(*scripts), requests, **MECHANISMS[features])
    assert list(map(json.loads, written)) == [{"name": value} for _, value in cases]


MEANT = [
    ("json_schema", closed(width="integer"), '{"width": 40, "height": 30}', '{"width": 40}'),
    ("json_schema", closed(width="integer"), '{"width": 40cm}', '{"width": 40}'),
    ("json_schema", closed(name="string"), '{"name": "Lima", "n": 1}', '{"name": "Lima"}'),
    ("json_schema", closed(name="string"), '{"name": "Lima.", "n": 1}', '{"name": "Lima."}'),
    ("json_schema", {"type": "string"}, '"Lima', '"Lima"'),
    ("json_schema", {"type": "string", "maxLength": 7}, '"Main street"', '"Main st"'),
    ("json_schema", {"type": "number"}, "40.\n", "40"),
    ("regex", "[0-9]+", "40 wide", "40"),
    ("regex", "[0-9]*", "40, I think", "40"),
    ("regex", "[A-Za-z0-9 ]+", "Main street. It is wide", "Main street"),
    ("regex", "[0-9]+;", "40, or so", "40;"),
    ("regex", r"w=-?[0-9]+(\.[0-9]+)?;", "w=40 wide", "w=40;"),
    ("regex", "[A-Za-z ]+!", "Main street. It is wide", "Main street!"),
    ("gbnf", 'root ::= "[" [0-9]+ "]"', "[40, 30]", "[40]"),
    ("lark", 'start: "x=" INT ";"\n%import common.INT', "x=40\n", "x=40;"),
    ("gbnf", 'root ::= [0-9]+ ("+" root)?', "25+40=65", "25+40"),
    ("choice", ["1", "10", "100"], "1, as it says", "1"),
]


@pytest.mark.parametrize("features", MECHANISMS)
def test_a_token_that_would_have_ended_the_value_still_ends_it(features):
    requests = [asking(number, source, kind) for number, (kind, source, *_) in enumerate(MEANT)]
    written = replies(Scripted(*(case[2] for case in MEANT)), requests, **MECHANISMS[features])
    assert [re.sub(r"\s+}", "}", text) for text in written] == [case[3] for case in MEANT]


@pytest.mark.parametrize("kernels", [TritonKernels, TorchKernels])
def test_a_device_redirects_as_the_host_does(kernels):
    def run(engine):
        requests = [
            asking(number, source, kind, script=number % len(MEANT), temperature=number // len(MEANT), seed=number)
            for number, (kind, source, *_) in enumerate(MEANT + MEANT[:4])
        ]
        events = finish(engine, *requests)
        return [[(token.id, token.wish) for token in tokens_of(events[request.id])] for request in requests]

    model = Scripted(*(case[2] for case in MEANT), lead=30)
    executor = DeviceExecutor(
        lambda batch, _: torch.from_numpy(model(batch)).to(DEVICE),
        kernels(DEVICE, torch.float32),
        MaskPool(len(PIECES)),
        capacity := Capacity(999, 9999),
    )
    on_device = Engine(executor, PIECES, capacity, encode=encode, clock=lambda: 0)
    assert run(on_device) == run(engine_of(model, PIECES, encode=encode))


def weighing(*steps):
    """A model that gives each position's tokens these probabilities, and then ends."""

    def model(batch):
        logits = np.full((len(batch.wanted), len(PIECES)), -50, np.float32)
        for row, position in enumerate(batch.positions[batch.wanted]):
            for text, share in (steps[position] if position < len(steps) else {"": 1}).items():
                logits[row, [*encode(text), END][0]] = np.log(share)
        return logits

    return model


def test_in_sampling_the_votes_to_end_add_to_the_probability_of_ending():
    model = weighing({"4": 1}, {"0": 0.2, "": 0.1, ",": 0.3, " wide": 0.2, "a": 0.2})
    requests = [asking(number, "[0-9]+b?", "regex", script=0, temperature=1, seed=number) for number in range(600)]
    counts = Counter(replies(model, requests))
    # A letter could be a misspelt `b`, so it counts for nothing.
    assert counts.keys() == {"4", "40"} and counts["4"] / 600 == pytest.approx(0.6 / 0.8, abs=0.05)


def test_votes_do_not_outweigh_a_likeliest_token_that_is_allowed():
    model = weighing({"4": 1}, {"0": 0.3, ",": 0.25, ".": 0.25, " wide": 0.2})
    assert replies(model, [asking(0, "[0-9]+", "regex")]) == ["40"]


def test_a_word_is_no_vote_for_its_first_letter_and_prose_outlives_a_comma():
    assert replies(weighing({"Based": 0.9, "A": 0.06, "B": 0.04}), [asking(0, ["A", "B"], "choice")]) == ["A"]
    model = weighing({"Main": 1}, {",": 0.9, " street": 0.1})
    assert replies(model, [asking(0, "[A-Za-z ]+", "regex")]) == ["Main street"]


@pytest.mark.parametrize("item", ["true", "1"])
@pytest.mark.parametrize("wanted", ["", "}"])
def test_a_model_that_stops_or_closes_the_wrong_bracket_adds_no_item(wanted, item):
    model = weighing({"[": 1}, {item: 1}, {wanted: 0.9, ",": 0.09, "]": 0.01})
    assert replies(model, [asking(0, {"type": "array"})]) == [f"[{item}]"]


@pytest.mark.parametrize(
    ("regex", "first", "banned", "second"),
    [(r"[0-9]+\.[0-9]", "1", ",", "25"), ("[A-Za-z-]+", "Main", " street", "-"), (r"O(\\n|'s)", "O", "\\'", "'")],
)
def test_a_token_that_misspells_the_rest_of_a_value_leaves_it_to_the_next_likeliest(regex, first, banned, second):
    (text,) = replies(
        weighing({first: 1}, {banned: 0.6, second: 0.39, ".": 0.005, "": 0.005}), [asking(0, regex, "regex")]
    )
    assert text.startswith(first + second)


def test_a_token_that_is_biased_against_is_not_brought_back_by_a_redirect():
    model = weighing({"Main": 1}, {".\n": 0.9, ".": 0.09, "!": 0.01})
    requests = [
        asking(n, "Main[.!]", "regex", script=0, logit_bias={ord("."): bias}) for n, bias in enumerate((0, -100))
    ]
    assert replies(model, requests) == ["Main.", "Main!"]


def test_min_tokens_outranks_a_vote_to_end():
    assert replies(Scripted("4, or so"), [asking(0, "[0-9]+", "regex", min_tokens=2)]) == ["40"]


def test_a_redirected_token_has_its_own_log_probability():
    model = weighing({"4": 1}, {",": 0.7, "0": 0.2, ";": 0.1})
    tokens = tokens_of(finish(engine_of(model, PIECES), asking(0, "[0-9]+;", "regex", top_logprobs=1))[0])
    assert [token.id for token in tokens] == list(b"4;")
    assert tokens[1].logprob == pytest.approx(np.log(0.1), abs=1e-4) and tokens[1].alternatives[0][0] == ord(",")


def test_an_escape_is_no_way_round_a_pattern_or_a_format():
    for schema in ({"type": "string", "format": "date"}, {"type": "string", "pattern": '^[0-9]{4}"?$'}):
        request = asking(0, schema, logit_bias={ord("\\"): 9, ord("u"): 9})
        (text,) = replies(Scripted('"14/03/2024"'), [request])
        assert is_valid(schema, text) and "\\u" not in text
    assert text.endswith('\\""')
