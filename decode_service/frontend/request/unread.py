"""Accounts for every field of a request that the server does not read: each is refused, or named in the reply."""

import re
from collections.abc import Container, Iterable, Iterator
from typing import Any, NamedTuple

from decode_service.frontend.errors import RequestError, unsupported
from decode_service.frontend.request import lookalikes
from decode_service.frontend.request.bodies import Body, Conversation, Message, Named
from decode_service.frontend.request.parsing import Fields

Path = tuple[str | int, ...]

_MAX_REPORTED, _LONGEST_NAME, _MAX_SEARCHED = 100, 200, 50_000
# Fields that would change the reply and cannot be honoured, each with the values under which it asks for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "best_of": (1,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "guided_whitespace_pattern": (),
    "no_stop_trim": (False,),
    "stop_regex": ("", []),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
}
_MEDIA = ("image", "images", "image_url", "image_data", "multi_modal_data")  # Where other servers take an image.
_TEMPLATE_FIELDS = ("documents", "reasoning_effort", "thinking_token_budget")
_CAPTIONS = ("description", "title")
_RESULT_FIELD = re.compile(r"output|re(turn|sponse|sult)|.*examples")  # In a tool, these do not describe its arguments.
_ADVICE = "it seems to ask for a constraint, which goes in response_format, structured_outputs or a tool's parameters"


class Unread(NamedTuple):
    """A field that has no effect. `owner` is the object that holds it, or None if it is never to be refused."""

    path: Path
    value: Any
    owner: Fields | None = None
    is_history: bool = False


def unread(fields: Fields, template_names: Container[str] = (), path: Path = ()) -> Iterator[Unread]:
    """Yield the fields of a body, at any depth, that neither the server nor the chat template reads."""
    for name, value in fields.others.items():
        if name in _MEDIA or not (isinstance(fields, Message) and name in template_names):
            yield Unread((*path, name), value, fields, fields.is_history)
    if isinstance(fields, Conversation):
        for name, value in fields.chat_template_kwargs.items():
            if name not in template_names:
                yield Unread(("chat_template_kwargs", name), value, fields)
        for name in _TEMPLATE_FIELDS:
            if name in fields.model_fields_set and name not in template_names:
                yield Unread((name,), None)
    for steps, member in _nested_models(fields):
        for one in unread(member, template_names, path + steps):
            yield one._replace(is_history=True) if fields.is_history else one


def ignored_fields(fields: Iterable[Unread]) -> tuple[str, ...]:
    """Return the dotted paths of these fields, or refuse one that should have had an effect."""
    named: dict[Path, str] = {}
    search = _ConstraintSearch()
    for field in fields:
        if found := field.owner and search.constraint_in(field):
            raise unsupported(_dotted(found), _ADVICE)
        if len(named) < _MAX_REPORTED:  # A field that each item of a list has is named once.
            named.setdefault(tuple(step for step in field.path if isinstance(step, str)), _dotted(field.path))
    return tuple(named.values())


def _nested_models(fields: Fields) -> Iterator[tuple[Path, Fields]]:
    given = fields.model_fields_set
    for name, value in vars(fields).items():
        if name not in given or isinstance(value, (str, int, float)):
            continue  # These tests are much quicker than pydantic's test for a model.
        if isinstance(value, Fields):
            yield (name,), value
        elif isinstance(value, list) and value and isinstance(value[0], Fields):
            yield from (((name, index), item) for index, item in enumerate(value))


class _ConstraintSearch:
    """Searches one request's unread fields for constraints, with one limit on the work for all of them."""

    def __init__(self) -> None:
        self._budget = _MAX_SEARCHED

    def constraint_in(self, field: Unread) -> Path | None:
        """Return the path of the first constraint at or under a field. Refuse an unsupported field outright."""
        path, value, name = field.path, field.value, str(field.path[-1])
        is_top_level = isinstance(field.owner, Body) and path[0] != "chat_template_kwargs"
        if is_top_level and name in _UNSUPPORTED and value not in _UNSUPPORTED[name]:
            raise unsupported(_dotted(path))
        if name in _MEDIA and value and (is_top_level or isinstance(field.owner, Message)):
            raise unsupported(_dotted(path), "only text is served")
        if field.is_history or name == "prediction":  # What was or may be said can be a schema too.
            return path if lookalikes.is_named_as_constraint(name, value) else None
        if name in _CAPTIONS or (path[0] == "tools" and _RESULT_FIELD.match(name)):
            return None
        if isinstance(field.owner, Named) and value is not True and not lookalikes.is_no_op(value):
            return path  # Whatever else a format holds is what it asks for.
        return self._search(path, value)

    def _search(self, path: Path, value: Any) -> Path | None:
        pending = [(path, value)]
        self._spend(1, path)
        for path, value in pending:
            if isinstance(value, str) and len(path) > 1 and str(path[-2]).endswith("metadata"):
                continue  # OpenAI defines these as labels, whatever they say.
            is_named = isinstance(step := path[-1], str) and lookalikes.is_named_as_constraint(step, value)
            if is_named or lookalikes.is_constraint(value := lookalikes.unquoted(value)):
                return path
            if isinstance(value, dict):
                members = list(value.items())
            elif isinstance(value, list):  # Numbers are passed over, since token ids come by the thousand.
                members = [pair for pair in enumerate(value) if isinstance(pair[1], (str, list, dict))]
            else:
                continue
            self._spend(len(members) * (1 + len(path) // 16), path)
            pending += (((*path, step), member) for step, member in members)
        return None

    def _spend(self, work: int, path: Path) -> None:
        self._budget -= work
        if self._budget < 0:
            message = f"fields that the server does not read may hold at most {_MAX_SEARCHED:,} values in all"
            raise RequestError(f"{_dotted(path[:1])}: {message}", _dotted(path[:1]))


def _dotted(path: Path) -> str:
    return ".".join(map(str, path))[:_LONGEST_NAME]
