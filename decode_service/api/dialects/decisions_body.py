"""The body of OpenAI's `/v1/decisions`, and the questions that it asks."""

import json
from collections import Counter
from typing import Annotated, Any, Literal, Self

from pydantic import Field, StrictBool, StrictStr, model_validator

from decode_service.api.dialects.responses_body import Item, Part, text_of
from decode_service.frontend.request.parsing import Fields, Items
from decode_service.frontend.scoring.questions import Option, Question

_MAX_QUESTIONS, _MAX_OPTIONS = 400, 1_024

Label = Annotated[StrictStr, Field(min_length=1, max_length=256)]


class Evidence(Part):
    """One part of an input or of a question. JSON and an earlier refusal count as their text."""

    @model_validator(mode="before")
    @classmethod
    def _as_text(cls, data: Any) -> Any:
        match data:
            case {"type": "input_json", "data": value, **others}:
                return others | {"type": "input_text", "text": json.dumps(value, ensure_ascii=False)}
            case {"type": "refusal", "refusal": text, **others}:
                return others | {"type": "output_text", "text": text}
        return data


class InputItem(Item):
    """One entry of `input`."""

    content: str | Items[Evidence] = ""  # type: ignore[assignment]


class _Asked(Fields):
    instructions: str | Items[Evidence]
    name: str | None = None

    @property
    def options(self) -> list[Option]:
        return []

    @model_validator(mode="after")
    def _check_options_differ(self) -> Self:
        for value, count in Counter(option.value for option in self.options).items():
            if count > 1:
                raise ValueError(f"{json.dumps(value)} is listed twice")
        return self

    def as_question(self) -> Question:
        return Question(text_of(self.instructions), self.options)


class Predicate(_Asked):
    """Asks how likely a statement is to be true."""

    type: Literal["predicate"]


class Candidate(Fields):
    value: Label | StrictBool
    description: str = ""


class Choice(_Asked):
    """Asks for one of some options."""

    type: Literal["choice"]
    choices: Items[Candidate] = Field(min_length=2, max_length=_MAX_OPTIONS)

    @property
    def options(self) -> list[Option]:
        return [Option(one.value, one.description) for one in self.choices]


class Level(Fields):
    label: Label
    description: str = ""


class Score(_Asked):
    """Asks for a place on a scale, whose levels count from 0."""

    type: Literal["score"]
    levels: Items[Level] = Field(min_length=2, max_length=_MAX_OPTIONS)

    @property
    def options(self) -> list[Option]:
        return [Option(one.label, one.description) for one in self.levels]


class DecisionsBody(Fields):
    """The body of `/v1/decisions`."""

    model: str | None = None
    input: str | Items[InputItem]
    questions: Items[Annotated[Predicate | Choice | Score, Field(discriminator="type")]] = Field(
        min_length=1, max_length=_MAX_QUESTIONS
    )
    prompt_cache_key: str = Field("", max_length=128)
