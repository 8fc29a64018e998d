"""A structural tag as a request states it: xgrammar's tree of formats, or vLLM's older structures and triggers.

Any type or field that is not named here is refused.
"""

import re
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import ConfigDict, Field, StrictInt

from decode_service.frontend.constraints.schemas import parsed
from decode_service.frontend.errors import RequestError
from decode_service.frontend.request.bodies import Schema
from decode_service.frontend.request.parsing import Fields, Items

# In the path of an error, pydantic puts each format's type after the field that holds it.
_TYPE_IN_PATH = re.compile(r"(\.format|\.content|\.elements\.\d+|\.rules\.\d+\.1)\.\w+")

Mark = Annotated[str, Field(min_length=1, max_length=1_000)]
Marks = Annotated[Items[Mark], Field(max_length=128)]


class _Strict(Fields):
    model_config = ConfigDict(extra="forbid")


class ConstString(_Strict):
    type: Literal["const_string"]
    value: str


class JsonSchema(_Strict):
    type: Literal["json_schema"]
    json_schema: Schema
    style: Literal["json"] = "json"
    any_order: bool = False
    excludes: list[str] = Field(default=[], max_length=0)  # xgrammar's own classes write this default out.


class Regex(_Strict):
    type: Literal["regex"]
    pattern: str


class Grammar(_Strict):
    type: Literal["grammar"]
    grammar: str


class AnyText(_Strict):
    type: Literal["any_text"]
    excludes: Marks = []


class OneToken(_Strict):
    type: Literal["token"] = "token"
    token: StrictInt | str


class Group(_Strict):
    type: Literal["sequence", "or"]
    elements: Items["Format"] = Field(min_length=1)


class Loop(_Strict):
    type: Literal["optional", "plus", "star"]
    content: "Format"


class Repeat(_Strict):
    type: Literal["repeat"]
    content: "Format"
    min: int = Field(ge=0)
    max: int = Field(ge=-1)


class Tag(_Strict):
    type: Literal["tag"] = "tag"
    begin: str | OneToken
    content: "Format"
    end: str | Annotated[Items[str], Field(min_length=1, max_length=128)] | OneToken


class _Tags(_Strict):
    tags: Items[Tag] = Field(min_length=1)
    at_least_one: bool = False
    stop_after_first: bool = False


class TriggeredTags(_Tags):
    type: Literal["triggered_tags"]
    triggers: Marks
    excludes: Marks = []


class TagsWithSeparator(_Tags):
    type: Literal["tags_with_separator"]
    separator: str


class Dispatch(_Strict):
    type: Literal["dispatch"]
    rules: Items[tuple[Mark, "Format"]] = Field(max_length=128)
    loop: bool = True
    excludes: Marks = []


Part = JsonSchema | Regex | Grammar  # These are compiled apart.
Format = Annotated[
    Part
    | ConstString
    | AnyText
    | OneToken
    | Group
    | Loop
    | Repeat
    | Tag
    | TriggeredTags
    | TagsWithSeparator
    | Dispatch,
    Field(discriminator="type"),
]


class _Tree(_Strict):
    type: Literal["structural_tag"] = "structural_tag"
    format: Format


class _Structure(_Strict):
    begin: str
    content: Schema = Field(True, alias="schema")
    end: str


class _Structures(_Strict):
    type: Literal["structural_tag"] = "structural_tag"
    structures: Items[_Structure] = Field(min_length=1)
    triggers: Marks


class StructuralTag(NamedTuple):
    """A tree of formats. For error messages, `path` locates its root and `list_name` names its lists of tags."""

    root: Format
    path: str
    list_name: str = "tags"


def parse_tag(value: Any, param: str) -> StructuralTag:
    """Validate a structural tag. The older form, of structures and triggers, is converted to a tree."""
    if not isinstance(fields := parsed(param, value), dict):
        raise RequestError(f"{param} must be an object, or the text of one", param)
    if "structures" not in fields:
        try:
            return StructuralTag(_Tree.of(fields, param).format, f"{param}.format")
        except RequestError as error:
            path = _TYPE_IN_PATH.sub(r"\1", error.param or param)
            raise RequestError(str(error).replace(error.param or param, path, 1), path) from None
    legacy = _Structures.of(fields, param)
    tags = [
        Tag(begin=one.begin, content=JsonSchema(type="json_schema", json_schema=one.content), end=one.end)
        for one in legacy.structures
    ]
    return StructuralTag(TriggeredTags(type="triggered_tags", tags=tags, triggers=legacy.triggers), param, "structures")
