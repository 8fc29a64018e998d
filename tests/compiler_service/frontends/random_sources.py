"""Random regexes, Lark grammars and GBNF grammars, over so few characters that short texts tell their languages."""

import itertools
import json
import re

import lark


def texts_over(alphabet, longest):
    return ["".join(chars) for size in range(longest + 1) for chars in itertools.product(alphabet, repeat=size)]


def random_regex(random, atoms, depth=3):
    if not depth or random.random() < 0.15:
        return random.choice(atoms)
    left, right = random_regex(random, atoms, depth - 1), random_regex(random, atoms, depth - 1)
    repeat = random.choice(["*", "+", "?", "{2}", "{0,2}", "{2,}"]) + random.choice(["", "", "?"])
    ahead, behind = f"(?{random.choice('=!')}{left})", f"(?<{random.choice('=!')}{random.choice(atoms)})"
    around = random.choice([ahead + right, right + ahead, right + behind, left + behind + right])
    return random.choice([left + right, left + right, f"({left}|{right})", f"({left}){repeat}", around])


def random_lark(random):
    def terminal():
        regex = random.choice("ab.") * (random.random() < 0.7) + random_regex(random, ["a", "b", "[ab]", "[^a]"], 2)
        composed = ['"a"+', '"a".."b"', '"a" "b"?', '("a" | "ab")', '"b"~1..2', '"A"i', '"b" /a*?/ "b"']
        return random.choice([f"/{regex}/", f"/{regex}/", random.choice(composed)])

    def item(depth):
        if not depth or random.random() < 0.6:
            return random.choice(["start", "x", "_y", "A", "A", "B", "B", '"a"', '"b"', '"ab"', '" "', "/b+/"])
        inner = alternatives(depth - 1)
        operator = random.choice(["", "?", "*", "+", "~2", "~0..2"])
        return random.choice([f"({inner}){operator}", f"({inner}){operator}", f"[{inner}]", f"twice{{{item(0)}}}"])

    def alternatives(depth):
        sequences = (" ".join(item(depth) for _ in range(random.choice((0, 1, 1, 2, 2, 3)))) for _ in range(2))
        return " | ".join(dict.fromkeys(sequences))

    lines = [f"{name}: {alternatives(1)}" for name in ("start", random.choice(["x", "?x", "x.2"]), "_y")]
    lines += ["twice{z}: z z", f"A: {terminal()}", f"{random.choice(['B', 'B.2'])}: {terminal()}"]
    lines += [f"%ignore {one}" for one in random.sample(['" "', "/ +/", "/ a*/", '" b"'], random.choice((0, 0, 1, 2)))]
    return "\n".join(lines) + "\n"


def lark_judge(source):
    parser = lark.Lark(source, ambiguity="forest")  # The default parser, spared the choice among trees.

    def parses(text):
        try:
            parser.parse(text)
        except lark.UnexpectedInput:
            return False
        except RuntimeError as error:  # Lark finds two parses and fails, if the end can be both read and ignored.
            assert "multiple start symbol items" in str(error)
        return True

    return parses


def random_gbnf(random):
    """A grammar, and the same as a regex. In that, `(?&name)` stands for a rule."""

    def part(depth):
        if not depth or random.random() < 0.25:
            if random.random() < 0.3:
                return (name := random.choice(["root", "x", "y-z"])), f"(?&{name})"
            if random.random() < 0.6:
                text = random.choice(["a", "b", "ab", "é", ""])
                return json.dumps(text, ensure_ascii=random.random() < 0.5), text
            return (chars := random.choice(["[ab]", "[^a]", "[b-é]", r"[\x61é]", "."])), chars
        (left, left_regex), (right, right_regex) = part(depth - 1), part(depth - 1)
        repeat = random.choice(["*", "+", "?", "{2}", "{0,2}", "{2,}", "{1,70}"])
        sequence = f"{left} {right}", left_regex + right_regex
        choice = f"({left} |\n {right})", f"({left_regex}|{right_regex})"
        return random.choice([sequence, sequence, choice, choice, (f"({left}){repeat}", f"({left_regex}){repeat}")])

    rules = {name: part(3) for name in ("root", "x", "y-z")}
    source = "".join(f"{name} ::= {body} # {name}\n" for name, (body, _) in rules.items())
    return source, {name: regex for name, (_, regex) in rules.items()}


def short_texts(regexes, texts):
    """Those of the texts that `root` matches, as a least fixed point. They must include each other's substrings."""
    found = {name: [] for name in regexes}
    longest = max(1, *map(len, texts))
    while True:
        following = {name: _matches(regex, found, texts, longest) for name, regex in regexes.items()}
        if following == found:
            return set(found["root"])
        found = following


def _matches(regex, found, texts, longest):
    def listed(reference):
        return f"(?:{'|'.join(map(re.escape, found[reference[1]])) if found[reference[1]] else '(?!)'})"

    matcher = re.compile(re.sub(r"\(\?&([\w-]+)\)", listed, regex).replace(",70}", f",{longest}}}"), re.DOTALL)
    return [text for text in texts if matcher.fullmatch(text)]
