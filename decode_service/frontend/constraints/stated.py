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
_TAG_FIELDS = ("format", "structures", "triggers")
_OBJECT = {"type": "object"}


class StatedConstraint(NamedTuple):
    """A constraint as a request states it, before it is compiled.

    A `grammar` that is a string is a reference to the registry. `param` is the field that states it. `fallback` is the
    kind to try if the text is invalid as its own.
    """

    grammar: Source | str | StructuralTag
    options: CompileOptions
    param: str
    fallback: Kind | None = None


def constraint_of(body: Body, defaults: CompileOptions, *, has_tools: bool = False) -> StatedConstraint | None:
    """Return a body's constraint with its compile options, or None. Refuse fields that contradict it."""
    stated = _single_constraint(list(_constraint_fields(body)), style_of(body, defaults))
    is_answered_by_tools = has_tools and body.task_kind in _STRICT_TASKS
    if body.task_kind is not None and (body.task_kind in _TASKS) != bool(stated) and not is_answered_by_tools:
        raise RequestError(
            f"task_kind '{body.task_kind}' {'takes no' if stated else 'needs a'} constraint", "task_kind"
        )
    for name in ("relaxed_fields", "tail"):
        if getattr(body, name) and (not stated or body.task_kind in _STRICT_TASKS):
            raise RequestError(f"{name} needs a constraint, and task_kind 'mixed' or none", name)
    if body.tail and has_tools:
        raise RequestError("tail cannot be combined with tools", "tail")
    if not stated:
        if body.schema_in_prompt:
            raise RequestError("schema_in_prompt needs a constraint", "schema_in_prompt")
        return None
    options: dict[str, Any] = {"is_shown": True} if body.schema_in_prompt else {}
    if body.task_kind == "mixed" or body.relaxed_fields:
        fields = sorted(set(map(escape_surrogates, body.relaxed_fields)))
        options["tail"] = Tail(fields=tuple(fields), is_needed=body.tail is None)
        if stated.options.key_order == "any" and not body.structured_outputs.key_order:
            options["key_order"] = "auto"  # Only a request that asks for both is refused.
    if isinstance(stated.grammar, StructuralTag):
        if body.schema_in_prompt:
            raise unsupported("schema_in_prompt", "a structural tag cannot be shown to the model")
        if options.pop("tail", None) and (body.relaxed_fields or not body.tail):
            raise RequestError(
                "only a JSON Schema has fields to relax; a structural tag takes tail: 'text'", stated.param
            )
    return stated._replace(options=stated.options.model_copy(update=options)) if options else stated


def style_of(body: Body, defaults: CompileOptions) -> CompileOptions:
    """Return the options for how JSON is written: the request's where it gives them, or else the server's."""
    if not (given := body.structured_outputs).model_fields_set:
        return defaults
    implied = {"extra_keys": "declared"} if given.disable_additional_properties else {}
    implied |= {"whitespace": "spaced"} if given.disable_any_whitespace else {}
    return defaults.model_copy(update=implied | given.model_dump(include=_STYLE, exclude_none=True))


def _single_constraint(fields: list[tuple[str, str, Any]], style: CompileOptions) -> StatedConstraint | None:
    """Reduce the stated constraints to one. It may be stated twice, and a schema may stand beside `json_object`."""
    needs_object = any(kind == "json_object" for _, kind, _ in fields)
    if needs_object and any(kind in ("json", "registry") for _, kind, _ in fields):
        found = [_parse_as_object(*one, style) for one in fields if one[1] != "json_object"]
    else:
        found = [_parse(*one, style) for one in fields]
    if other := next((one for one in found if one.grammar != found[0].grammar), None):
        raise RequestError(
            f"a request takes one constraint, but this has {found[0].param} and {other.param}", other.param
        )
    return found[0] if found else None


def _constraint_fields(body: Body) -> Iterator[tuple[str, str, Any]]:
    """Yield the field, the kind and the value of each constraint in a body."""
    if body.response_format:
        yield from (("response_format", *one) for one in stated_in(body.response_format, "response_format"))
    for name, value in body.structured_outputs if body.structured_outputs.model_fields_set else ():
        is_option = name in _STYLE or name.startswith("disable_")
        if value is not None and not is_option and (value or name != "json_object"):
            key = name.removesuffix("_schema")
            yield f"structured_outputs.{key}", key, value
    for name, key in _SYNONYMS.items():
        if (value := getattr(body, name)) is not None:
            yield name, key, value


def stated_in(response_format: ResponseFormat, param: str) -> list[tuple[str, Any]]:
    """Return the kind and the value of each constraint in a response format."""
    kind, named = response_format.type, response_format.json_schema
    schemas = [one for one in (named and named.content, response_format.bare_schema) if one is not None]
    tag = {name: value for name in _TAG_FIELDS if (value := getattr(response_format, name)) is not None}
    if schemas and kind in ("text", "structural_tag"):
        raise RequestError(f"{param} has a schema, but its type is '{kind}'", f"{param}.type")
    if kind == "structural_tag":
        return [("structural_tag", tag)]
    if tag:
        raise RequestError(f"{param}.{min(tag)} is for a structural tag, but the type is '{kind}'", f"{param}.type")
    if kind == "json_schema" and not schemas:
        missing = f"{param}.json_schema" if param == "response_format" else f"{param}.schema"
        raise RequestError(f"{missing} is required", missing)
    return [("json", schema) for schema in schemas] or ([("json_object", True)] if kind == "json_object" else [])


def _parse_as_object(param: str, kind: str, value: Any, style: CompileOptions) -> StatedConstraint:
    """Parse a constraint that stands beside `json_object`. A schema is narrowed to objects."""
    if kind not in ("json", "registry"):
        return _parse(param, kind, value, style)
    schema = (
        _schema(param, value) if kind == "json" else {"$ref": REGISTRY_SCHEME + value.removeprefix(REGISTRY_SCHEME)}
    )
    if (source := object_source(param, schema)) is None:
        raise RequestError(
            f"a request takes one constraint, but json_object is asked for and {param} is no object", param
        )
    return StatedConstraint(source, style, param)


def _schema(param: str, value: Any) -> Any:
    """Return the schema in a field. A wrapper around one is refused, since as a schema it would allow anything."""
    if (key := lookalikes.wrapped_in(schema := parsed(param, value))) is not None:
        advice = f"Give the schema under {key[:100]!r} itself or, if that is a property, put it under 'properties'"
        message = f"the schema in {param} has no keyword, and would allow any JSON. {advice}"
        raise RequestError(message, param, code="invalid_grammar")
    return schema


def _parse(param: str, kind: str, value: Any, style: CompileOptions) -> StatedConstraint:
    match kind:
        case "json" | "json_object":
            return StatedConstraint(
                schema_source(param, _schema(param, value) if kind == "json" else _OBJECT), style, param
            )
        case "choice":
            return StatedConstraint(Source.of_schema(value, "choice"), style, param)
        case "structural_tag":
            return StatedConstraint(structural_tags.parse_tag(value, param), style, param)
    if not isinstance(value, str):
        raise RequestError(f"{param} must be a string", param)
    text = escape_surrogates(value)
    if kind == "registry":
        return StatedConstraint(text.removeprefix(REGISTRY_SCHEME), style, param)
    if kind == "grammar" and not _GBNF_RULE.search(text):
        return StatedConstraint(Source(kind="lark", text=text), style, param, fallback="guidance")
    return StatedConstraint(Source(kind="gbnf" if kind == "grammar" else cast(Kind, kind), text=text), style, param)
