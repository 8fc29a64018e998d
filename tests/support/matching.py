"""Ways to drive a matcher, and slow oracles for its masks."""

import copy

import numpy as np

from shared import BannedTokenError, Matcher, Vocabulary

BYTES = Vocabulary([*(bytes([byte]) for byte in range(256)), b""], [256])


def allowed(matcher):
    return set(np.flatnonzero(np.unpackbits(matcher.mask().view(np.uint8), bitorder="little")).tolist())


def takes(matcher, *tokens):
    matcher = copy.copy(matcher)
    try:
        for token in tokens:
            matcher.accept(token)
    except BannedTokenError:
        return False
    return True


def accepts(snapshot, text):
    return takes(Matcher(snapshot, BYTES), *text.encode(), 256)


def one_by_one(matcher, vocabulary):
    """Build a mask with `accept`, which steps through bytes and shares no trie or cached mask with `mask`."""
    return {token for token in range(len(vocabulary)) if takes(matcher, token)}


def walk(snapshot, vocabulary, random, check=None, limit=400):
    """The text of a random walk through the masks, or None if it ran too long. Later steps favour closing."""
    matcher, text = Matcher(snapshot, vocabulary), b""
    closers = {token for token, piece in enumerate(vocabulary.tokens) if piece in (b"", b'"', b"]", b"}", b",")}
    for step in range(limit):
        tokens = allowed(matcher)
        assert tokens, f"dead end after {text}"
        if check:
            check(matcher, text, tokens)
        hurried = random.random() < min(step / 30, 0.85)
        token = random.choice(sorted(tokens & closers if hurried and tokens & closers else tokens))
        matcher.accept(token)
        if token in vocabulary.stop_tokens:
            return text.decode()
        text += vocabulary.tokens[token]
    return None


def assert_language(snapshot, texts, vocabulary):
    """Every mask that can be reached is exactly that of this finite set of texts."""
    texts = {text.encode() for text in texts}
    prefixes = {text[:end] for text in texts for end in range(len(text) + 1)}
    pending, seen = [(b"", Matcher(snapshot, vocabulary))], set()
    while pending:
        text, matcher = pending.pop()
        going = {token for token, piece in enumerate(vocabulary.tokens) if piece and text + piece in prefixes}
        assert allowed(matcher) == going | (vocabulary.stop_tokens if text in texts else set()), text
        for token in going:
            if (longer := text + vocabulary.tokens[token]) not in seen:
                seen.add(longer)
                pending.append((longer, copy.copy(matcher)))
                pending[-1][1].accept(token)
    assert texts - {b""} <= seen


def vocabulary_of(texts, alphabet=""):
    """The alphabet, and every piece of up to four bytes of these texts."""
    encoded = [text.encode() for text in (*texts, *alphabet)]
    pieces = {text[at : at + size] for text in encoded for at in range(len(text)) for size in range(1, 5)}
    return Vocabulary([b"", *sorted(pieces)], [0])
