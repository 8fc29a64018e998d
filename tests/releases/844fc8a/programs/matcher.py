"""The compiler and the matcher as a library, with no server."""

import copy

from compiler_service import GrammarError, compile_grammar
from shared import BannedTokenError, Matcher, Snapshot, SnapshotError, Vocabulary

vocabulary = Vocabulary([b"", b'"', b"lo", b"w", b"high", b'w"', b"x"], [0], {"<end>": 0})
print(len(vocabulary), vocabulary.tokens, vocabulary.stop_tokens, vocabulary.named, vocabulary.names)
print(Vocabulary.from_bytes(vocabulary.to_bytes()).fingerprint)


def allowed(matcher):
    bits = matcher.mask()
    return [token for token in range(len(vocabulary)) if bits[token >> 5] >> (token & 31) & 1]


for kind, source in {
    "json_schema": {"enum": ["low", "high"]},
    "regex": '"(low|high)"',
    "choice": ['"low"', '"high"'],
    "lark": r'start: "\"" ("low" | "high") "\""',
    "gbnf": r'root ::= "\"" ("low" | "high") "\""',
}.items():
    snapshot = compile_grammar(source, kind=kind, vocabulary=vocabulary, whitespace="compact", key_order="any")
    matcher = Matcher(Snapshot.from_bytes(snapshot.to_bytes()), vocabulary)
    start, masks = copy.copy(matcher), []
    for token in (1, 2, 5):
        matcher.accept(token)
        masks.append(allowed(matcher))
    print(kind, masks, matcher.is_complete, matcher.is_finished, allowed(start), start.is_complete, snapshot.warnings)

for name in ("states", "snapshot_bytes", "compile_seconds", "forced_share"):
    print(name, type(getattr(snapshot.report, name)).__name__)
print(len(snapshot.report.wide), len(compile_grammar({"format": "colour"}, extra_keys="declared").warnings))

for source, kind in (({"items": {"type": 3}}, "json_schema"), ('start: "a"\n  | b', "lark")):
    try:
        compile_grammar(source, kind)
    except GrammarError as error:
        print(error.pointer, error.line, error.column, error.place, error.reason in str(error))
for mistake in (lambda: start.accept(6), lambda: Snapshot.from_bytes(b"none")):
    try:
        mistake()
    except (BannedTokenError, SnapshotError) as error:
        print(type(error).__name__)
