"""Random schemas and values over the same few names and numbers, so that they often meet, and their judge."""

from benchmarks.judge import Judge

NAMES = ("a", "b", "ab", 'é"')
NUMBERS = (-12, -1.5, -1, 0, 0.25, 1, 2, 2.5, 10, 101)
STRINGS = ("", "a", "b", "ab", "ba", "aab", "abab", "12", "é\n", "猫🍋", "2024-02-29", "2023-02-29", "10.0.0.1")
PATTERNS = ("^a", "b$", "^(ab)*$", "[0-9]", "^[^b]+$", "^.{2,3}$")
TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
DRAFTS = {
    4: "http://json-schema.org/draft-04/schema#",
    6: "http://json-schema.org/draft-06/schema#",
    7: "http://json-schema.org/draft-07/schema#",
    2019: "https://json-schema.org/draft/2019-09/schema",
    2020: "https://json-schema.org/draft/2020-12/schema",
}

_COMBINATORS = ("allOf", "anyOf", "oneOf", "not", "if", "$ref", "enum", "const", "type")
KEYWORDS = {
    "object": (
        "properties", "required", "additionalProperties", "patternProperties", "propertyNames", "minProperties",
        "maxProperties", "dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties",
    ),
    "array": ("items", "prefixItems", "minItems", "maxItems", "contains", "uniqueItems", "unevaluatedItems"),
    "string": ("pattern", "minLength", "maxLength", "format"),
    "number": ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}  # fmt: skip


def random_value(random, depth=2, of=None):
    kind = ("number", "string", None, "array", "object").index(of) if of else random.randrange(5 if depth else 3)
    if kind == 3:
        return [random_value(random, depth - 1) for _ in range(random.randrange(4))]
    if kind == 4:
        return {name: random_value(random, depth - 1) for name in random.sample(NAMES, random.randrange(4))}
    return random.choice((NUMBERS, STRINGS, (None, True, False))[kind])


def random_schema(random, depth=3, inside=False, draft=2020, of=None):
    """Make a random schema. `inside` says that a value lies between here and the root, so `$ref` may recurse."""
    if depth < 3 and draft > 4 and random.random() < 0.1:
        return random.random() < 0.7
    return _keywords(random, depth, inside, draft, of)


def random_document(random, of=None):
    """A schema of any draft. It may hold keywords of later drafts, which validators ignore."""
    draft = random.choice([*DRAFTS, 2020, 2020, 2020])
    schema = {"$schema": DRAFTS[draft], **_keywords(random, random.randint(1, 3), False, draft, of)}
    return schema | {"type": of} if of else schema


def _keywords(random, depth, inside, draft, of):
    makers = _makers(random, depth, inside, draft, of)
    names = [name for kind in ([of] if of else KEYWORDS) for name in KEYWORDS[kind] * (2 if of else 1)]
    schema = {}
    for name in random.choices([name for name in (*names, *_COMBINATORS) if name in makers], k=random.randint(1, 4)):
        schema |= makers[name]()
    return schema


def _makers(random, depth, inside, draft, of):
    def member():
        if random.random() < 0.25:  # Few values, which unique items and required keys can use up.
            return random.choice([{"enum": constants()}, {"type": "integer", "minimum": 0, "maximum": 2}])
        return random_schema(random, depth - 1, True, draft, random.choice([None, None, *KEYWORDS]))

    def rest():
        return member() if draft == 4 or random.random() < 0.7 else False

    def branch():
        return random_schema(random, depth - 1, inside, draft, of)

    def constant(kind=of):  # A constant keeps its own key order, so an object in one has a single key.
        value = random_value(random, 1, random.choice([kind, None]))
        return dict(list(value.items())[:1]) if isinstance(value, dict) else value

    def constants():
        return [constant(None) for _ in range(random.randint(1, 4))]

    def names():
        return random.sample(NAMES, random.randint(1, 2))

    def key():
        return random.choice([{"enum": names()}, random_schema(random, min(depth - 1, 1), False, draft, "string")])

    def some(**makers):
        return {name: make() for name, make in makers.items() if random.random() < 0.6}

    def count():
        return random.randrange(4)

    def exclusive(bound):
        number, keyword = random.choice(NUMBERS), f"exclusive{bound.title()}"
        return {bound: number, keyword: random.random() < 0.8} if draft == 4 else {keyword: number}

    def prefix():
        items = [member() for _ in range(random.randint(1, 2))]
        return {"prefixItems": items} if draft == 2020 else {"items": items, **some(additionalItems=rest)}

    values = {
        "type": lambda: random.sample(TYPES, random.randint(1, 3)),
        "enum": lambda: [constant() for _ in range(random.randint(1, 6))],
        "const": constant,
        "pattern": lambda: random.choice(PATTERNS),
        "format": lambda: random.choice(("date", "ipv4")),
        "multipleOf": lambda: random.choice((0.25, 0.5, 1, 1.5, 2, 10)),
        "uniqueItems": lambda: random.random() < 0.9,
        "required": names,
        "dependentRequired": lambda: {name: names() for name in names()},
        **{f"{end}{kind}": count for end in ("min", "max") for kind in ("Length", "Items", "Properties")},
        **dict.fromkeys(("minimum", "maximum"), lambda: random.choice(NUMBERS)),
    }
    groups = {"exclusiveMinimum": lambda: exclusive("minimum"), "exclusiveMaximum": lambda: exclusive("maximum")}
    if inside:
        values["$ref"] = lambda: "#"
    if depth:
        values |= {
            "properties": lambda: {name: member() for name in random.sample(NAMES, random.randint(1, 3))},
            "patternProperties": lambda: {one: rest() for one in random.sample(PATTERNS, random.randint(1, 2))},
            "propertyNames": key,
            "dependentSchemas": lambda: {name: branch() for name in names()},
            "items": member,
            "additionalProperties": rest,
            "not": branch,
            **dict.fromkeys(("allOf", "anyOf", "oneOf"), lambda: [branch() for _ in range(random.randint(1, 3))]),
        }
        if draft <= 7:  # Validators of later drafts ignore it, and the compiler does not.
            values["dependencies"] = lambda: {name: random.choice([names, branch])() for name in names()}
        if draft != 2019:  # There `jsonschema` departs from the standard on what has been evaluated.
            values |= dict.fromkeys(("unevaluatedProperties", "unevaluatedItems"), rest)
        groups |= {
            "prefixItems": prefix,
            "if": lambda: {"if": branch(), **some(**{"then": branch, "else": branch})},
            "contains": lambda: {"contains": member(), **some(minContains=count, maxContains=count)},
        }
    return groups | {name: lambda name=name: {name: values[name]()} for name in values}


def is_valid(schema, text):
    """Judge a text by `jsonschema`. Numbers are read as exact decimals, and a repeated key is a fault."""
    return Judge(schema).fault(text) is None
