"""Puts a question with fixed options to the model, as a conversation whose answer has been begun for it.

Beginning the answer has any chat template pass over the model's thoughts, and leaves the model only the value to write.
A question's prompt depends on nothing but itself and the input, so asking another never changes its answer.
"""

import json
from collections.abc import Sequence
from typing import NamedTuple

from decode_service.frontend.errors import RequestError
from decode_service.frontend.prompts.tokenizer import PromptTokenizer
from decode_service.frontend.request.parsing import Json
from decode_service.frontend.scoring.option_tree import Spelling

_OPENING = '{"answer":'
_LEADS_FROM = 4  # So many times as long as a plain input, a question is the part that is worth caching.


class Option(NamedTuple):
    value: str | bool
    description: str = ""

    @property
    def text(self) -> str:
        return json.dumps(self.value, ensure_ascii=False)


class Question(NamedTuple):
    instructions: str
    options: Sequence[Option]

    def conversation(self, messages: Sequence[Json]) -> list[Json]:
        """Join the question to an input's messages, and add the start of the answer."""
        listed = (f"- {one.text}: {one.description}" if one.description else f"- {one.text}" for one in self.options)
        asked = "\n".join([self.instructions, f"Reply with {_OPENING} ...}}, which holds one of these:", *listed])
        *earlier, last = messages
        if last["role"] != "user":
            earlier.append(last)
        elif not earlier and len(asked) >= _LEADS_FROM * len(last["content"]):
            asked = f"{asked}\n\nInput:\n{last['content']}"
        else:
            asked = f"{last['content']}\n\n{asked}"
        return [*earlier, {"role": "user", "content": asked}, {"role": "assistant", "content": _OPENING}]

    def spellings(self, tokenizer: PromptTokenizer, param: str) -> list[Spelling]:
        """Tokenize the rest of the answer for each option. Blocks."""
        spellings = []
        for option in self.options:
            if not (spelling := tokenizer.spell(f" {option.text}}}")):
                raise RequestError(f"the model has no tokens for the option {json.dumps(option.value)}", param)
            spellings.append(spelling)
        return spellings
