"""Finds the one constraint in a body, under any of its names. Whatever asks for one is enforced or refused."""

import re
from collections.abc import Iterator
from typing import Any, cast

from decode_service.api.bodies import Body
from decode_service.api.errors import ApiError, unsupported
from decode_service.grammars.plans import Constraint
from shared.plan import REGISTRY_SCHEME, Kind, Options, Source, Tail, escape_surrogates
from shared.validation import parse_json

_GBNF_RULE = re.compile(r"^[ \t]*[\w-]+\s*::=", re.MULTILINE)
_STRICT_TASKS = ("extract", "route", "tool_args")
_TASKS = (*_STRICT_TASKS, "mixed")
_STYLE = {"whitespace", "key_order", "extra_keys"}
# Top-level fields of vLLM, SGLang and llama.cpp, each with the key of `structured_outputs` that it stands for.
_SYNONYMS = {
    "guided_json": "json",
    "guided_regex": "regex",
    "guided_choice": "choice",
    "guided_grammar": "grammar",
    "json_schema": "json",
    "regex": "regex",
    "ebnf": "gbnf",
    "grammar": "grammar",
}
# Fields that cannot be honoured, each with the values under which it asks for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "best_of": (1,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "guided_whitespace_pattern": (),
    "no_stop_trim": (False,),
    "stop_regex": ("", []),
    "structural_tag": (),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
}


def constraint_of(body: Body, defaults: Options, *, has_tools: bool = False) -> Constraint | None:
    for name, harmless in _UNSUPPORTED.items():
        if name in body.others and body.others[name] not in harmless:
            raise unsupported(name)
    asked = list(_asked(body))
    if len(asked) > 1:
        raise ApiError(f"a request takes one constraint, but this has {asked[0][0]} and {asked[1][0]}", asked[1][0])
    is_answered_by_tools = has_tools and body.task_kind in _STRICT_TASKS
    if body.task_kind is not None and (body.task_kind in _TASKS) != bool(asked) and not is_answered_by_tools:
        raise ApiError(f"task_kind '{body.task_kind}' {'takes no' if asked else 'needs a'} constraint", "task_kind")
    for name in ("relaxed_fields", "tail"):
        if getattr(body, name) and (not asked or body.task_kind in _STRICT_TASKS):
            raise ApiError(f"{name} needs a constraint, and task_kind 'mixed' or none", name)
    if body.tail and has_tools:
        raise ApiError("tail cannot be combined with tools", "tail")
    if not asked:
        if body.schema_in_prompt:
            raise ApiError("schema_in_prompt needs a constraint", "schema_in_prompt")
        return None
    options: dict[str, Any] = {"is_shown": body.schema_in_prompt}
    if body.task_kind == "mixed" or body.relaxed_fields:
        fields = sorted(set(map(escape_surrogates, body.relaxed_fields)))
        options["tail"] = Tail(fields=tuple(fields), is_needed=body.tail is None)
        if defaults.key_order == "any":  # Only a request that asks for both is refused.
            defaults = defaults.model_copy(update={"key_order": "auto"})
    return Constraint(_grammar(*asked[0]), style_of(body, defaults).model_copy(update=options))


def style_of(body: Body, defaults: Options) -> Options:
    """How the request wants its JSON written. Where it is silent, the server's defaults hold."""
    given = body.structured_outputs
    implied = {"extra_keys": "declared"} if given.disable_additional_properties else {}
    implied |= {"whitespace": "spaced"} if given.disable_any_whitespace else {}
    return defaults.model_copy(update=implied | given.model_dump(include=_STYLE, exclude_none=True))


def _asked(body: Body) -> Iterator[tuple[str, str, Any]]:
    """Each constraint's field, form and value."""
    if form := body.response_format:
        schemas = [one for one in (form.json_schema and form.json_schema.content, form.bare_schema) if one is not None]
        if form.type == "text" and schemas:
            raise ApiError("response_format has a schema, but its type is 'text'", "response_format.type")
        if form.type == "json_schema" and not schemas:
            raise ApiError("response_format.json_schema is required", "response_format.json_schema")
        yield from (("response_format", "json", schema) for schema in schemas)
        if form.type == "json_object" and not schemas:
            yield "response_format", "json_object", True
    for name, value in body.structured_outputs:
        is_option = name in _STYLE or name.startswith("disable_")
        if value is not None and not is_option and (value or name != "json_object"):
            key = name.removesuffix("_schema")
            yield f"structured_outputs.{key}", key, value
    for name, key in _SYNONYMS.items():
        if name in body.others:
            yield name, key, body.others[name]


def _grammar(param: str, form: str, value: Any) -> Source | str:
    if form in ("json", "json_object"):
        return schema_source(param, value if form == "json" else {"type": "object"})
    if form == "choice":
        return Source.of_schema(value, "choice")
    if not isinstance(value, str):
        raise ApiError(f"{param} must be a string", param)
    text = escape_surrogates(value)
    if form == "registry":
        return text.removeprefix(REGISTRY_SCHEME)
    if form == "grammar":
        form = "gbnf" if _GBNF_RULE.search(text) else "lark"
    return Source(kind=cast(Kind, form), text=text)


def schema_source(param: str, schema: Any) -> Source | str:
    try:
        schema = parse_json(schema) if isinstance(schema, str) else schema
        source = Source.of_schema(schema)
    except (ValueError, RecursionError) as error:
        raise ApiError(f"the schema in {param} is not valid JSON: {error}", param) from None
    match schema:
        case {"$ref": str(target), **rest} if not rest and target.startswith(REGISTRY_SCHEME) and "#" not in target:
            return escape_surrogates(target).removeprefix(REGISTRY_SCHEME)
    return source
