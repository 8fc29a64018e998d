"""Puts a question with fixed options to the model, and spells the replies that pick each.

A question's prompt depends on nothing but itself and the input, so asking another never changes its answer.
"""

import json
from collections.abc import Iterable, Sequence
from itertools import product
from typing import NamedTuple

from decode_service.frontend.errors import RequestError
from decode_service.frontend.prompts.tokenizer import PromptTokenizer
from decode_service.frontend.request.parsing import Json
from decode_service.frontend.scoring.fields import names_of
from decode_service.frontend.scoring.option_tree import Spelling

_LEADS_FROM = 4  # So many times as long as a plain input, a question is the part that is worth caching.
# A small model seldom replies with a bare option, so its odds for one say little. After these words, it names one.
_OPENING, _ENDINGS = "The answer is", ('"', '".', '."')


class Option(NamedTuple):
    value: str | bool
    description: str = ""


class Question(NamedTuple):
    """What to ask. With no `options`, the answer is yes or no."""

    instructions: str
    options: Sequence[Option] = ()

    def conversation(self, messages: Sequence[Json]) -> list[Json]:
        """Join the question to an input's messages."""
        listed = (
            f"- {name}: {one.description}" if one.description else f"- {name}"
            for name, one in zip(self._names(), self.options, strict=True)
        )
        how = "Reply with one of these:" if self.options else "Reply with yes or no."
        asked, (*earlier, last) = "\n".join([f"{self.instructions} {how}", *listed]), messages
        if last["role"] != "user":
            earlier.append(last)
        elif not earlier and len(asked) >= _LEADS_FROM * len(last["content"]):
            asked = f"{asked}\n\nInput:\n{last['content']}"
        else:
            asked = f"{last['content']}\n\n{asked}"
        return [*earlier, {"role": "user", "content": asked}]

    def opening(self, tokenizer: PromptTokenizer) -> Spelling:
        """Tokenize the start of the reply, which is written for the model."""
        return (tokenizer.spell(tokenizer.spaces[-1] + _OPENING) or ()) if self.options else ()

    def spellings(self, tokenizer: PromptTokenizer, param: str) -> list[list[Spelling]]:
        """Tokenize each option in quotes, to follow the `opening`. A yes or a no is bare, in either case. Blocks."""

        def spell(name: str, texts: Iterable[str]) -> list[Spelling]:
            if not (found := [one for text in texts if (one := tokenizer.spell(text))]):
                raise RequestError(f'the model has no tokens for the option "{name}"', param)
            # A spelling that continues another is already part of that one's weight.
            return [one for one in found if not any(one[: len(other)] == other != one for other in found)]

        if self.options:
            return [spell(name, (f' "{name}{ending}' for ending in _ENDINGS)) for name in self._names()]
        return [spell(word, map("".join, product(tokenizer.spaces, (word, word.title())))) for word in ("yes", "no")]

    def _names(self) -> list[str]:
        """Name the options, with JSON's escapes, so that none can end its quotes or its line."""
        return [json.dumps(name, ensure_ascii=False)[1:-1] for name in names_of([one.value for one in self.options])]
