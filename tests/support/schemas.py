"""Random schemas and values over the same few names and numbers, so that they often meet, and their judge."""

import json
from decimal import Decimal

from jsonschema import Draft202012Validator

NAMES = ("a", "b", "ab", 'é"')
NUMBERS = (-12, -1.5, -1, 0, 0.25, 1, 2, 2.5, 10, 101)
STRINGS = ("", "a", "b", "ab", "ba", "aab", "abab", "12", "é\n", "猫🍋")
PATTERNS = ("^a", "b$", "^(ab)*$", "[0-9]", "^[^b]+$", "^.{2,3}$")
TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")


def random_value(random, depth=2):
    kind = random.randrange(5 if depth else 3)
    if kind == 3:
        return [random_value(random, depth - 1) for _ in range(random.randrange(4))]
    if kind == 4:
        return {name: random_value(random, depth - 1) for name in random.sample(NAMES, random.randrange(4))}
    return random.choice((NUMBERS, STRINGS, (None, True, False))[kind])


def random_schema(random, depth=3, inside=False):
    """`inside` says that a value lies between here and the root, so that `$ref` may recurse."""
    if depth < 3 and random.random() < 0.1:
        return random.random() < 0.7

    def member():
        return random_schema(random, depth - 1, inside=True)

    def branches():
        return [random_schema(random, depth - 1, inside) for _ in range(random.randint(1, 3))]

    def flat():  # A constant keeps its own key order, so an object in one has a single key.
        value = random_value(random, 1)
        return dict(list(value.items())[:1]) if isinstance(value, dict) else value

    keywords = {
        "type": lambda: random.sample(TYPES, random.randint(1, 3)),
        "enum": lambda: [flat() for _ in range(random.randint(1, 6))],
        "pattern": lambda: random.choice(PATTERNS),
        "required": lambda: random.sample(NAMES, random.randint(1, 2)),
        **dict.fromkeys(("minLength", "maxLength", "minItems", "maxItems"), lambda: random.randrange(4)),
        **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), lambda: random.choice(NUMBERS)),
    }
    if inside:
        keywords["$ref"] = lambda: "#"
    if depth:
        keywords |= {
            "properties": lambda: {name: member() for name in random.sample(NAMES, random.randint(1, 3))},
            "prefixItems": lambda: [member() for _ in range(random.randint(1, 2))],
            **dict.fromkeys(("items", "additionalProperties"), member),
            **dict.fromkeys(("anyOf", "allOf"), branches),
        }
    return {name: keywords[name]() for name in random.sample(sorted(keywords), random.randint(1, 5))}


def is_valid(schema, text):
    """Numbers are read as exact decimals, and a repeated key is an error."""

    def without_repeats(pairs):
        assert len(dict(pairs)) == len(pairs), f"repeated key in {text}"
        return dict(pairs)

    value = json.loads(text, parse_float=Decimal, object_pairs_hook=without_repeats)
    return Draft202012Validator(json.loads(json.dumps(schema), parse_float=Decimal)).is_valid(value)
