"""Random grammars in llguidance's dialect, over so few characters that short texts tell their languages."""

from tests.support.paths import EXAMPLES


def random_guidance(random, *, is_flat=False):
    """If it `is_flat`, no rule calls itself."""

    def regex(depth):
        if not depth or random.random() < 0.2:
            return random.choice(["a", "b", "a", "b", "ab", "[ab]", "[^a]", " "])
        left, right = regex(depth - 1), regex(depth - 1)
        repeat = random.choice(["*", "+", "+", "?", "{2}", "{1,3}", "{2,}", "+?"])
        return random.choice([left + right, left + right, f"({left}|{right})", f"({left}){repeat}"])

    def terminal():
        left, right = f"/{regex(2)}/", f"/{regex(2)}/"
        composed = ['"a"+', '"a".."b"', '"a" "b"?', '("a" | "ab")', '"b"{1,2}', '"A"i', f"/[ab]+/ & ~{right}"]
        return random.choice([left, left, left, f"{left} | {right}", random.choice(composed)])

    def item(names, depth):
        if not depth or random.random() < 0.6:
            return random.choice([*names, "A", "A", "B", "B", "z", '"a"', '"b"', '"ab"', '" "', "/b+/", "<think>"])
        inner = alternatives(names, depth - 1)
        operator = random.choice(["", "?", "*", "+", "~2", "{,2}", "{2,}"])
        return random.choice([f"({inner}){operator}", f"({inner}){operator}", f"[{inner}]"])

    def alternatives(names, depth):
        sequences = (" ".join(item(names, depth) for _ in range(random.choice((1, 1, 2, 2, 3)))) for _ in range(2))
        return " | ".join(dict.fromkeys(sequences))

    names = ["start", "x", "y"]
    lines = [f"{name}: {alternatives(names[at + 1 :] if is_flat else names, 1)}" for at, name in enumerate(names)]
    lines += [f"A: {terminal()}", f"B: {terminal()}"]
    lazy = [f"z[lazy]: /{regex(2)}b/", f'z[suffix="b"]: /{regex(2)}/', "z[suffix=/ +/]: A", f"z: /{regex(2)}/"]
    lines += [random.choice(lazy)]
    lines += [
        f"%ignore {one}" for one in random.sample(['" "', "/ +/", "/ a*/", '" b"'], random.choice((0, 0, 0, 1, 2)))
    ]
    flags = [f'"{flag}": true' for flag in ("allow_initial_skip", "ignore_once") if random.random() < 0.15]
    return "\n".join([f"%llguidance {{{', '.join(flags)}}}"] * bool(flags) + lines) + "\n"


# Grammars of the kinds that people write.
USUAL = {
    "patch": (EXAMPLES / "grammars" / "patch.guidance").read_text(),
    "calls in text": r"""
        start: (switch | count)* TEXT
        TEXT: /(.|\n)*/
        opening[lazy]: TEXT "<f"
        switch: opening "=switch>" %json {"type": "array", "items": {"enum": ["on", "off"]}, "maxItems": 2} ";"
        count: opening "=count>" /[0-9]+/ ";"
    """,
    "thoughts": r"""
        start: <think> "\n" /(.|\n){10,3000}/ </think> answer
        answer[capture, suffix=";"]: /\w{1,500}/ & ~/null|none/
    """,
    "json": r"""
        ?start: value
        ?value: "[" [value ("," value)*] "]" | "{" [pair ("," pair)*] "}" | ESCAPED_STRING | SIGNED_NUMBER | "null"i
        pair: ESCAPED_STRING ":" value -> member
        %import common (ESCAPED_STRING, SIGNED_NUMBER, WS)
        %ignore WS
    """,
    "markup": r"""
        start: "<" NAME attribute{,3} (">" (start | /[^<]+/)* "</" NAME ">" | "/>")
        attribute: " " NAME "=" /"[^"]*"/
        NAME: "a".."c"~1..2
    """,
    "bounded": r"""
        start: (/[^\n;x]{1,10000}/ "\n"){1,200} | "x" /[^;]{0,1000}/ ";" | KEY "=" /\pL{2,500}/
        KEY: /y[a-z]{1,300}(\.[a-z]{1,300}){0,50}/
    """,
}
