"""Draws texts of a grammar without a model. They are meant to be read: words in free text, and short numbers."""

from random import Random
from string import ascii_lowercase, digits, whitespace

from compiler_service.rules.speller import END, Speller
from guiderail_shared.closing.closer import PostponedError

_WORDS = (
    *("amber", "birch", "cedar", "delta", "ember", "field", "garden", "harbor", "island", "juniper", "kite", "lemon"),
    *("maple", "north", "ocean", "pearl", "quiet", "river", "stone", "tulip", "velvet", "willow", "elm", "oak", "sky"),
)
_LETTERS, _DIGITS, _SPACES = (frozenset(text.encode()) for text in (ascii_lowercase, digits, whitespace))
_OPENERS, _CLOSERS = frozenset(b"[{("), frozenset((*b"]})", END))
_SPACE, _TIGHT = ord(" "), frozenset((*b" (),.;:", *_CLOSERS))
_SOFT_LIMIT = 25  # Choices after which a text would rather end than grow.
_HARD_LIMIT = 400  # Choices after which it is closed in the shortest way.
_LONGEST = 4_000  # Bytes after which a least length is filled by the closing, not with words.
_FEW_MARKS = 20  # Where more punctuation than this is allowed, it is the text's own and not the grammar's.


def sample_text(speller: Speller, random: Random, *, is_json: bool) -> str | None:
    """Draw a random text of the grammar, or return None if no way to finish it was found."""
    try:
        return _Sample(speller, random, is_json).finish()
    except PostponedError:
        return None


class _Sample:
    """One random text, as it is written byte by byte."""

    def __init__(self, speller: Speller, random: Random, is_json: bool) -> None:
        self._speller, self._random, self._is_json = speller, random, is_json
        self._state, self._tokens = speller.start, list[int]()
        self._choices = 0

    def finish(self) -> str | None:
        while self._choices < _HARD_LIMIT and self._tokens[-1:] != [END]:
            allowed = self._speller.allowed(self._state)
            if self._is_json and _LETTERS.issubset(allowed):
                allowed = sorted(self._speller.literal_bytes(self._state).intersection(allowed)) or allowed
            self._choices += len(allowed) > 1
            if not (_LETTERS.issubset(allowed) and self._write_words()):
                self._step(allowed)
        closing = self._speller.closing(self._state)
        return None if closing is None else self._speller.text([*self._tokens, *closing])

    def _write_words(self) -> bool:
        """Write whole words, and then the byte that leads on. Return False if no word fits."""
        if not self._add_word(b""):
            return False
        for _ in range(self._random.randrange(3) if self._is_free_text() else 0):
            self._add_word(b" ")
        closing = self._fill_least_length()
        allowed = self._speller.allowed(self._state)
        if (self._is_free_text() or self._is_json) and closing is not None:
            self._take(closing[0] if closing else END)
        else:
            self._step([token for token in allowed if not _is_alphanumeric(token)] or allowed)
        return True

    def _fill_least_length(self) -> tuple[int, ...] | None:
        """Add words for as long as they bring the end nearer, and return the closing from there."""
        before = None
        while (closing := self._speller.closing(self._state)) and _is_alphanumeric(closing[0]) and self._is_free_text():
            if len(self._tokens) > _LONGEST or (before and len(closing) >= len(before)) or not self._add_word(b" "):
                break
            before = closing
        return closing

    def _is_free_text(self) -> bool:
        allowed = self._speller.allowed(self._state)
        return sum(0x20 < token < 0x7F and not _is_alphanumeric(token) for token in allowed) > _FEW_MARKS

    def _add_word(self, before: bytes) -> bool:
        return any(self._take(*before, *word.encode()) for word in self._random.sample(_WORDS, 6))

    def _step(self, allowed: list[int]) -> None:
        """Append one random token of those allowed, or a space where a reader would expect one."""
        last = self._tokens[-1] if self._tokens else _SPACE
        is_between_lexemes = bool(self._state.row.threads)
        is_before_value = is_between_lexemes or ord('"') in allowed
        if self._is_json and last in (ord(","), ord(":")) and is_before_value and self._take(_SPACE):
            return
        unwanted = set(b"\\ " if self._is_json or last in _SPACES else b"\\")
        if self._is_json and last in _DIGITS and ord("f") not in allowed:
            unwanted |= set(b"eE")
        if self._is_json and len(allowed) < 16:  # The `T` and `Z` of a time.
            unwanted |= {token for token in b"tz" if token - 0x20 in allowed}
        plain = [token for token in allowed if 0x20 <= token < 0x7F or token >= END]
        options = [token for token in plain if token not in unwanted] or plain or allowed
        numerals = sum(token in _DIGITS for token in options)
        (token,) = self._random.choices(options, [self._weight(token, numerals) for token in options])
        is_apart = is_between_lexemes and not self._is_json and last not in _SPACES | _OPENERS and token not in _TIGHT
        if not (is_apart and self._take(_SPACE, token)):
            self._take(token)

    def _weight(self, token: int, numerals: int) -> float:
        is_long = self._choices > _SOFT_LIMIT * (2 if self._is_json else 1)
        if token in _DIGITS:  # Together they count as one option, and less so as a number grows.
            return (0.1 if _DIGITS.issuperset(self._tokens[-2:]) and self._tokens else 2) / numerals
        if token in _CLOSERS:
            return 8 if is_long else 0.05 if self._tokens and self._tokens[-1] in _OPENERS else 0.4
        is_padding = token == _SPACE and bool(self._state.row.threads)
        return 0.1 if is_padding or token in (ord("-"), ord("_")) or (is_long and token in _OPENERS) else 1

    def _take(self, *tokens: int) -> bool:
        """Append the tokens if the grammar allows all of them, and tell whether it did."""
        state = self._speller.after(self._state, tokens)
        if state is not None:
            self._state = state
            self._tokens += tokens
        return state is not None


def _is_alphanumeric(token: int) -> bool:
    return token < 0x80 and chr(token).isalnum()
