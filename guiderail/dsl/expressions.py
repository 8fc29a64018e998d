"""What can be added to a state. An expression is a flat run of steps, and does nothing until it is added."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from guiderail.dsl.choices import ChoicesMethod, token_length_normalized
from guiderail.exchanges import Schema, as_json_schema
from guiderail.http import Json

_SYNONYMS = {"max_new_tokens": "max_tokens", "min_new_tokens": "min_tokens"}
LOGPROB_OPTIONS = ("return_logprob", "logprob_start_len", "top_logprobs_num", "return_text_in_logprobs")
OPTIONS = {
    *("max_tokens", "min_tokens", "stop", "stop_token_ids", "ignore_eos", "seed"),
    *("temperature", "top_p", "top_k", "min_p", "frequency_penalty", "presence_penalty", "repetition_penalty"),
    *("on_budget", "task_kind", "relaxed_fields", "tail", "schema_in_prompt", "cache_salt"),
    *LOGPROB_OPTIONS,
    *_SYNONYMS,
}


class Gen(NamedTuple):
    name: str | None
    options: Json


class Select(NamedTuple):
    name: str | None
    choices: tuple[str, ...]
    method: ChoicesMethod


class Role(NamedTuple):
    """Begins a message, or with no name, ends one."""

    name: str | None


Step = str | Gen | Select | Role


@dataclass(frozen=True)
class Expression:
    """A run of steps, which `+` joins to text and to other expressions."""

    steps: tuple[Step, ...]

    def __add__(self, other: "Expression | str") -> "Expression":
        return Expression(self.steps + steps_of(other))

    def __radd__(self, other: str) -> "Expression":
        return Expression(steps_of(other) + self.steps)


def steps_of(value: Expression | str) -> tuple[Step, ...]:
    if not isinstance(value, Expression | str):
        raise TypeError(f"a program takes text, gen, select and roles, not {type(value).__name__}")
    return (value,) if isinstance(value, str) else value.steps


def checked_options(options: Json) -> Json:
    """Give options their usual names, and drop those that are None.

    An unknown one raises, since the server would ignore it.
    """
    options = {_SYNONYMS.get(name, name): value for name, value in options.items() if value is not None}
    if unknown := options.keys() - OPTIONS:
        raise TypeError(f"there is no option '{min(unknown)}'")
    return options


def gen(
    name: str | None = None,
    max_tokens: int | None = None,
    *,
    regex: str | None = None,
    json_schema: Schema | str | None = None,
    grammar: str | None = None,
    registry: str | None = None,
    choices: Sequence[str] | None = None,
    choices_method: ChoicesMethod | None = None,
    **options: Any,
) -> Expression:
    """Generate text, under at most one constraint, and keep it as `s[name]`. With `choices`, this is `select`."""
    schema = None if json_schema is None else as_json_schema(json_schema)
    given = {"regex": regex, "json": schema, "grammar": grammar, "registry": registry}
    constraint = {form: value for form, value in given.items() if value is not None}
    if len(constraint) + (choices is not None) > 1:
        raise TypeError("gen takes only one of regex, json_schema, grammar, registry and choices")
    options = checked_options({"max_tokens": max_tokens, **options})
    return (
        Expression((Gen(name, options | {"structured_outputs": constraint}),))
        if choices is None
        else select(name, choices, choices_method=choices_method or token_length_normalized)
    )


def select(
    name: str | None = None,
    choices: Sequence[str] = (),
    temperature: float = 0,
    choices_method: ChoicesMethod = token_length_normalized,
) -> Expression:
    """Add the best choice: by default, that with the best mean log-probability. `s.get_meta_info` has the scores."""
    if not isinstance(choices_method, ChoicesMethod):
        raise TypeError("choices_method takes one of guiderail's three, such as guiderail.greedy_token_selection")
    if isinstance(choices, str) or not choices or not all(isinstance(choice, str) and choice for choice in choices):
        raise ValueError("select needs a list of choices, and none may be empty")
    if temperature:
        raise ValueError("select takes the best choice, so its temperature is 0")
    return Expression((Select(name, tuple(choices), choices_method),))


def system(content: Expression | str) -> Expression:
    return _message("system", content)


def user(content: Expression | str) -> Expression:
    return _message("user", content)


def assistant(content: Expression | str) -> Expression:
    return _message("assistant", content)


def _message(role: str, content: Expression | str) -> Expression:
    return Expression((Role(role), *steps_of(content), Role(None)))
