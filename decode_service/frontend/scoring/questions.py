"""Puts a question with fixed options to the model, and spells the replies that pick each.

A question's prompt depends on nothing but itself and the input, so asking another never changes its answer.
"""

import json
from collections.abc import Collection, Sequence
from typing import NamedTuple

from decode_service.frontend.errors import RequestError
from decode_service.frontend.prompts.tokenizer import PromptTokenizer
from decode_service.frontend.request.parsing import Json
from decode_service.frontend.scoring.fields import names_of
from decode_service.frontend.scoring.option_tree import Spelling

_LEADS_FROM = 4  # So many times as long as a plain input, a question is the part that is worth caching.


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

    def spellings(self, tokenizer: PromptTokenizer, stop_tokens: Collection[int], param: str) -> list[list[Spelling]]:
        """Tokenize each option as a whole reply. A yes or a no may have either case, and go on in any way. Blocks."""

        def spell(text: str) -> list[Spelling]:
            if not (found := [one for space in tokenizer.spaces if (one := tokenizer.spell(space + text))]):
                raise RequestError(f"the model has no tokens for the option {json.dumps(text)}", param)
            return found

        if not self.options:
            return [spell(word) + spell(word.title()) for word in ("yes", "no")]
        return [[(*tokens, stop) for tokens in spell(name) for stop in sorted(stop_tokens)] for name in self._names()]

    def _names(self) -> list[str]:
        return names_of([option.value for option in self.options])
