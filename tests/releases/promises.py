"""Compares what a release recorded with what the checkout does. Anything may be added, and nothing taken away.

With the record `{"enum": ["a", "b"], "maximum": 5}`, the description `{"enum": ["b", "c", "a"], "maximum": 9}` loses
nothing, and `{"enum": ["a"], "maximum": 5, "minimum": 1}` loses both "b" and the numbers below 1.
"""

import json
import operator
import re

from tests.support.paths import RELEASES

FOLDERS = sorted(RELEASES.glob("[0-9a-f]" * 7))

# Keys that restrict, so that adding one takes something away. Each has a test that today's value is no stricter.
RESTRICTIONS = {
    **dict.fromkeys(("maximum", "exclusiveMaximum", "maxItems", "maxLength", "maxProperties"), operator.ge),
    **dict.fromkeys(("minimum", "exclusiveMinimum", "minItems", "minLength", "minProperties"), operator.le),
    "required": lambda today, recorded: set(today) <= set(recorded),
    "enum": lambda today, recorded: set(today) >= set(recorded),
    "pattern": operator.eq,
}
TOKEN_COUNTS = {"completion_tokens", "output_tokens", "total_tokens"}


def recorded_in(release, name):
    return json.loads((release / f"{name}.json").read_text())


def inlined(routes):
    """Put each body in the place of the references to it, since a client never sends its name.

    A body's fields become its keys, as `.name`. A body that nothing refers to, such as an error's, stays an entry.
    """
    named = set()

    def resolved(schema, service, within=()):
        if isinstance(schema, list):
            return [resolved(one, service, within) for one in schema]
        if not isinstance(schema, dict):
            return schema
        own = {key: resolved(value, service, within) for key, value in schema.items() if key != "$ref"}
        if "$ref" not in schema or (name := f"{service} {schema['$ref']}") in within:
            return own
        named.add(name)
        return resolved(with_fields(name), service, (*within, name)) | own

    def with_fields(name):
        return routes[name] | {key.removeprefix(name): routes[key] for key in routes if key.startswith(f"{name}.")}

    entries = [name for name in routes if "/" in name or "." not in name]
    found = {name: resolved(routes[name] if "/" in name else with_fields(name), name.split()[0]) for name in entries}
    return {name: entry for name, entry in found.items() if name not in named}


def promised_in(exchange):
    """Loosen a recorded exchange where it shows the engine's workings.

    A reply that ends by itself may count one token more, since the engine is free to sample its stop token or to spare
    that pass. One that its budget ends must count the same.

    The hash of the grammar that joins a request's tools covers their snapshots' keys, and so the compiler's version and
    the server's defaults. Any other hash is of what the client sent, and must stay.
    """
    is_cut, has_tools = '"length"' in json.dumps(exchange["reply"]), "tools" in exchange.get("body", ())

    def loosened(value, key=None):
        if isinstance(value, dict):
            return {name: loosened(inner, name) for name, inner in value.items()}
        if isinstance(value, list):
            return list(map(loosened, value))
        if key in TOKEN_COUNTS and isinstance(value, int) and not is_cut:
            return re.compile(f"{value}|{value + 1}")
        return re.compile("'[0-9a-f]{64}'") if key == "hash" and has_tools else value

    return exchange | {"reply": loosened(exchange["reply"])}


def losses(recorded, today, place=""):
    """Return a line for each part of the record that today's description lacks.

    A pattern in the record stands for any value whose `repr` it matches.
    """
    if isinstance(recorded, re.Pattern) and recorded.fullmatch(repr(today)):
        return []
    if isinstance(recorded, dict) and isinstance(today, dict):
        found = []
        for key in recorded | today:
            inner = f"{place} > {key}" if place else key
            if key == "additionalProperties":  # True, which is its default, allows every value.
                if today.get(key, True) is not True:
                    found += losses(recorded.get(key, True), today[key], inner)
            elif key in RESTRICTIONS:
                if key in today and not (key in recorded and RESTRICTIONS[key](today[key], recorded[key])):
                    found.append(f"{inner}: {recorded.get(key)!r} has become {today[key]!r}")
            elif key not in today:
                found.append(f"{inner}: {recorded[key]!r} is gone")
            elif key in recorded:
                found += losses(recorded[key], today[key], inner)
        return found
    # A list of names or entries may grow. An empty one, or one of numbers, is a value.
    if isinstance(recorded, list) and isinstance(today, list) and not all(isinstance(one, int) for one in recorded):
        if not today:
            return [f"{place}: {item!r} is gone" for item in recorded]
        return [line for item in recorded for line in min((losses(item, one, place) for one in today), key=len)]
    is_same = recorded == today and isinstance(recorded, bool) == isinstance(today, bool)
    return [] if is_same else [f"{place}: {recorded!r} has become {today!r}"]
