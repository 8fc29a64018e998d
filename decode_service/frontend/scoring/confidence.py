"""Scores the values of a finished reply, by the model's probabilities before any mask.

A value's confidence is the probability that the model, left to itself, would have written it and then ended it. All
tokens that end it there count as one, since whether a comma or a brace follows says nothing of the value:

    {"city": "    Lima    ",  or  "}        0.9 * (0.6 + 0.38)
    {"code": "    AB      "                 0.8 * 0.001           The model wanted to go on, past `maxLength`.

A model repeats itself with certainty, so a string that the reply already has scores no higher than it did there.

Where the schema lists a value's options, each is put in its place, and they are weighed as `option_tree` describes.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from decode_service.engine.messages import EngineRequest, OutputToken, ReplyPart
from decode_service.frontend.prompts.tokenizer import PromptTokenizer
from decode_service.frontend.request.parsing import Json
from decode_service.frontend.scoring.fields import Field
from decode_service.frontend.scoring.option_tree import OptionTree, Spelling
from decode_service.frontend.scoring.probing import Weighing
from guiderail_shared.tokens.vocabulary import Vocabulary

# For each token of a reply. They hold its other endings, and show which options are not worth a pass.
ALTERNATIVES = 16

_TOLERANCE = 1e-2
_MOST_WEIGHED, _MOST_OPTIONS = 256, 16_384  # Fields of one reply, and their options together.


class FieldScorer:
    """Keeps the scored tokens of one choice. `follows_chat` tells whether a stop token is the only way to end it."""

    def __init__(self, request: EngineRequest, vocabulary: Vocabulary, *, follows_chat: bool) -> None:
        self._request, self._vocabulary, self._follows_chat = request, vocabulary, follows_chat
        self._tokens, self._starts = list[OutputToken](), list[int]()
        self._confidence, self._trees = dict[str, float](), list[tuple[Field, OptionTree, bool]]()

    def see(self, token: OutputToken, offset: int) -> None:
        """Add a token, whose bytes start at this offset of the reply. A thought's tokens have none."""
        if token.part != ReplyPart.STOP:
            self._tokens.append(token)
            self._starts.append(offset)

    def plan(self, text: bytes, fields: Iterable[Field], tokenizer: PromptTokenizer) -> list[Weighing]:
        """Score the fields of a reply, and return what is still to be weighed for them. Blocks."""
        weighings, options, said = list[Weighing](), 0, dict[str, float]()
        for field in fields:
            _, start, end = field.span
            first, following = self._index_at(start, text), self._index_at(end, text)
            # To want "High" is to want the option "high", unless that is another option.
            is_caseless = sum(name.casefold() == field.string for name in field.options) == 1
            confidence = self._confidence_of(text, first, field, bytes.lower if is_caseless else bytes)
            if field.string is not None and not field.options:
                confidence = said[field.string] = min(confidence, said.get(field.string, 1))
            self._confidence[field.span.pointer] = confidence
            is_last = end == len(text)  # Its ending is then a stop token, which the engine has not scored.
            options += len(field.options)
            has_options = len(field.options) > 1 and field.own is not None and options <= _MOST_OPTIONS
            field = field if has_options else field._replace(options={})
            if (has_options or is_last) and len(weighings) < _MOST_WEIGHED:
                weighing = self._weighing(text, field, first, following, tokenizer)
                weighings += [weighing] if weighing else []
                self._trees += [(field, weighing.tree, is_last)] if weighing else []
        return weighings

    def report(self, closed: Iterable[str], *, is_closed: bool) -> Json:
        """Return the members of the choice's `guiderail` object. The model had no say in the `closed` fields."""
        confidence, probabilities, closed = self._confidence, {}, {*closed, *[""] * is_closed}
        for field, tree, is_last in self._trees:
            weight = tree.weight(next((index for index, name in enumerate(field.options) if name == field.own), 0))
            confidence[field.span.pointer] = weight if is_last else max(weight, confidence[field.span.pointer])
            if field.options:
                probabilities[field.span.pointer] = dict(zip(field.options, tree.probabilities(), strict=True))
        confidence = {pointer: 0.0 if pointer in closed else min(value, 1.0) for pointer, value in confidence.items()}
        return {"confidence": confidence, "probabilities": probabilities}

    def _index_at(self, offset: int, text: bytes) -> int:
        """Return the index of the token that holds a byte of the reply or, at its end, the number of tokens."""
        return bisect_right(self._starts, offset) - (offset < len(text))

    def _confidence_of(self, text: bytes, first: int, field: Field, fold: Callable[[bytes], bytes]) -> float:
        """Multiply the probabilities of a value's tokens, each with those that `fold` to the same text.

        Only what follows a number, a word or a bare string shows that it ends.
        """
        texts, end = self._vocabulary.tokens, field.span.end
        is_open = field.is_bare or _goes_on(text[end - 1 : end])
        last = bisect_left(self._starts, end + is_open) - 1
        if last < first:
            return 1.0
        rest = fold(text[self._starts[last] : end])

        def is_alike(index: int, other: bytes) -> bool:
            if index < last:
                return bool(other) and fold(other) == fold(texts[self._tokens[index].id])
            after = other[len(rest) :][:1]
            ends = after == text[end : end + 1] if field.is_bare else not (is_open and _goes_on(after))
            return ends and fold(other).startswith(rest)

        def probability(index: int) -> float:
            token = self._tokens[index]
            alike = {one: logprob for one, logprob in token.alternatives if is_alike(index, texts[one])}
            return sum(map(math.exp, (alike | {token.id: token.logprob or 0}).values()))

        return math.prod(map(probability, range(first, last + 1)))

    def _weighing(
        self, text: bytes, field: Field, first: int, following: int, tokenizer: PromptTokenizer
    ) -> Weighing | None:
        """Put each option between what stands before and after a value in its tokens. None if that cannot be done.

        A field with no options is weighed alone, as it was written.
        """
        (_, start, end), own = field.span, self._tokens[first : following + 1]
        lead, stops = text[self._starts[first] : start] if own else b"", list[Spelling]([()])
        trail = b"".join(self._vocabulary.tokens[token.id] for token in own)[len(lead) + end - start :]
        if end == len(text):
            newline = None if self._follows_chat else tokenizer.spell("\n")
            stops = [(token,) for token in sorted(self._vocabulary.stop_tokens)] + ([newline] if newline else [])
        elif not trail:  # A special token follows.
            stops = [(own[-1].id,)]
        written = [tuple(token.id for token in own) + (stop if end == len(text) else ()) for stop in stops]
        spellings: list[Sequence[Spelling]] = [] if field.options else [written]
        for name, option in field.options.items():
            tokens = _spell(tokenizer, lead, option, trail)
            if tokens is None and name != field.own:
                return None
            # A mask may have split the reply's own option oddly, so that one has the tokenizer's spelling as well.
            usual = [] if tokens is None else [tokens + stop for stop in stops]
            spellings.append(usual + written * (name == field.own))
        prompt = self._request.prompt + [token.id for token in self._tokens[:first]]
        if len(prompt) + max(len(one) for each in spellings for one in each) > tokenizer.max_model_len:
            return None
        (tree := OptionTree(spellings, _TOLERANCE)).observe((), own)
        return Weighing(replace(self._request, prompt=prompt), tree)


def _spell(tokenizer: PromptTokenizer, lead: bytes, option: str, trail: bytes) -> Spelling | None:
    try:
        return tokenizer.spell((lead + option.encode() + trail).decode())
    except UnicodeError:  # A token ends inside a character, or the option is no text.
        return None


def _goes_on(byte: bytes) -> bool:
    return byte.isalnum() or byte == b"."
