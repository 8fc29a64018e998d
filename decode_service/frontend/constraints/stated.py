"""Finds the one constraint in a body, under any of its names. Whatever asks for one is enforced or refused."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple, cast

from decode_service.frontend.constraints import structural_tags
from decode_service.frontend.constraints.schemas import object_source, parsed, schema_source
from decode_service.frontend.constraints.structural_tags import StructuralTag
from decode_service.frontend.errors import RequestError, unsupported
from decode_service.frontend.request import lookalikes
from decode_service.frontend.request.bodies import Body, ResponseFormat
from guiderail_shared.grammar.source import REGISTRY_SCHEME, CompileOptions, Kind, Source, Tail, escape_surrogates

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
    "structural_tag": "structural_tag",
}
_OF_A_TAG = ("format", "structures", "triggers")
_OBJECT = {"type": "object"}


class StatedConstraint(NamedTuple):
    """A constraint as a request states it. `fallback` is how to read a text that is not of its own kind."""

    grammar: Source | str | StructuralTag
    options: CompileOptions
    param: str
    fallback: Kind | None = None


def constraint_of(body: Body, defaults: CompileOptions, *, has_tools: bool = False) -> StatedConstraint | None:
    asked = _only(list(_stated(body)), style_of(body, defaults))
    is_answered_by_tools = has_tools and body.task_kind in _STRICT_TASKS
    if body.task_kind is not None and (body.task_kind in _TASKS) != bool(asked) and not is_answered_by_tools:
        raise RequestError(f"task_kind '{body.task_kind}' {'takes no' if asked else 'needs a'} constraint", "task_kind")
    for name in ("relaxed_fields", "tail"):
        if getattr(body, name) and (not asked or body.task_kind in _STRICT_TASKS):
            raise RequestError(f"{name} needs a constraint, and task_kind 'mixed' or none", name)
    if body.tail and has_tools:
        raise RequestError("tail cannot be combined with tools", "tail")
    if not asked:
        if body.schema_in_prompt:
            raise RequestError("schema_in_prompt needs a constraint", "schema_in_prompt")
        return None
    options: dict[str, Any] = {"is_shown": body.schema_in_prompt}
    if body.task_kind == "mixed" or body.relaxed_fields:
        fields = sorted(set(map(escape_surrogates, body.relaxed_fields)))
        options["tail"] = Tail(fields=tuple(fields), is_needed=body.tail is None)
        if asked.options.key_order == "any" and not body.structured_outputs.key_order:
            options["key_order"] = "auto"  # Only a request that asks for both is refused.
    if isinstance(asked.grammar, StructuralTag):
        if body.schema_in_prompt:
            raise unsupported("schema_in_prompt", "a structural tag cannot be shown to the model")
        if options.pop("tail", None) and (body.relaxed_fields or not body.tail):
            raise RequestError(
                "only a JSON Schema has fields to relax; a structural tag takes tail: 'text'", asked.param
            )
    return asked._replace(options=asked.options.model_copy(update=options))


def style_of(body: Body, defaults: CompileOptions) -> CompileOptions:
    """How the request wants its JSON written. Where it is silent, the server's defaults hold."""
    given = body.structured_outputs
    implied = {"extra_keys": "declared"} if given.disable_additional_properties else {}
    implied |= {"whitespace": "spaced"} if given.disable_any_whitespace else {}
    return defaults.model_copy(update=implied | given.model_dump(include=_STYLE, exclude_none=True))


def _only(stated: list[tuple[str, str, Any]], style: CompileOptions) -> StatedConstraint | None:
    """The constraint that these come to. One may be stated twice, and a schema may stand beside `json_object`."""
    needs_object = any(form == "json_object" for _, form, _ in stated)
    if needs_object and any(form in ("json", "registry") for _, form, _ in stated):
        asked = [_beside_json_object(*one, style) for one in stated if one[1] != "json_object"]
    else:
        asked = [_read(*one, style) for one in stated]
    if other := next((one for one in asked if one.grammar != asked[0].grammar), None):
        raise RequestError(
            f"a request takes one constraint, but this has {asked[0].param} and {other.param}", other.param
        )
    return asked[0] if asked else None


def _stated(body: Body) -> Iterator[tuple[str, str, Any]]:
    """Each constraint's field, form and value."""
    if body.response_format:
        yield from (("response_format", *one) for one in stated_in(body.response_format, "response_format"))
    for name, value in body.structured_outputs:
        is_option = name in _STYLE or name.startswith("disable_")
        if value is not None and not is_option and (value or name != "json_object"):
            key = name.removesuffix("_schema")
            yield f"structured_outputs.{key}", key, value
    for name, key in _SYNONYMS.items():
        if (value := getattr(body, name)) is not None:
            yield name, key, value


def stated_in(form: ResponseFormat, param: str) -> list[tuple[str, Any]]:
    """The form and value of each constraint in a response format."""
    schemas = [one for one in (form.json_schema and form.json_schema.content, form.bare_schema) if one is not None]
    tag = {name: value for name in _OF_A_TAG if (value := getattr(form, name)) is not None}
    if schemas and form.type in ("text", "structural_tag"):
        raise RequestError(f"{param} has a schema, but its type is '{form.type}'", f"{param}.type")
    if form.type == "structural_tag":
        return [("structural_tag", tag)]
    if tag:
        raise RequestError(
            f"{param}.{min(tag)} is for a structural tag, but the type is '{form.type}'", f"{param}.type"
        )
    if form.type == "json_schema" and not schemas:
        missing = f"{param}.json_schema" if param == "response_format" else f"{param}.schema"
        raise RequestError(f"{missing} is required", missing)
    return [("json", schema) for schema in schemas] or ([("json_object", True)] if form.type == "json_object" else [])


def _beside_json_object(param: str, form: str, value: Any, style: CompileOptions) -> StatedConstraint:
    if form not in ("json", "registry"):
        return _read(param, form, value, style)
    schema = (
        _schema(param, value) if form == "json" else {"$ref": REGISTRY_SCHEME + value.removeprefix(REGISTRY_SCHEME)}
    )
    if (source := object_source(param, schema)) is None:
        raise RequestError(
            f"a request takes one constraint, but json_object is asked for and {param} is no object", param
        )
    return StatedConstraint(source, style, param)


def _schema(param: str, value: Any) -> Any:
    """The schema in a field. A wrapper around one is refused, since as a schema it would allow anything."""
    if (key := lookalikes.wrapped_in(schema := parsed(param, value))) is not None:
        cure = f"Give the schema under {key[:100]!r} itself or, if that is a property, put it under 'properties'"
        message = f"the schema in {param} has no keyword, and would allow any JSON. {cure}"
        raise RequestError(message, param, code="invalid_grammar")
    return schema


def _read(param: str, form: str, value: Any, style: CompileOptions) -> StatedConstraint:
    match form:
        case "json" | "json_object":
            return StatedConstraint(
                schema_source(param, _schema(param, value) if form == "json" else _OBJECT), style, param
            )
        case "choice":
            return StatedConstraint(Source.of_schema(value, "choice"), style, param)
        case "structural_tag":
            return StatedConstraint(structural_tags.read(value, param), style, param)
    if not isinstance(value, str):
        raise RequestError(f"{param} must be a string", param)
    text = escape_surrogates(value)
    if form == "registry":
        return StatedConstraint(text.removeprefix(REGISTRY_SCHEME), style, param)
    if form == "grammar" and not _GBNF_RULE.search(text):
        return StatedConstraint(Source(kind="lark", text=text), style, param, fallback="guidance")
    return StatedConstraint(Source(kind="gbnf" if form == "grammar" else cast(Kind, form), text=text), style, param)
