"""Reads a line of OpenAI's Batch files: a whole request, and the id by which its result is found."""

from typing import NamedTuple

from guiderail.commands.fields import merged
from guiderail.http import Json

CHAT, COMPLETIONS, RESPONSES = ROUTES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
_STREAMING = ("stream", "stream_options")  # A result is always whole.
_BUDGETS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_JSON_FORMATS = ("json_schema", "json_object")


class BatchRequest(NamedTuple):
    route: str
    body: Json

    def with_fields(self, fields: Json) -> "BatchRequest":
        """Merge in the flags' fields, which replace the line's own."""
        body = self.body
        if "max_tokens" in fields:
            body = {name: value for name, value in body.items() if name not in _BUDGETS}
        body = merged(body, fields)
        if "max_tokens" in fields and self.route == RESPONSES:
            body["max_output_tokens"] = body.pop("max_tokens")
        return BatchRequest(self.route, body)

    @property
    def asks_for_json(self) -> bool:
        match self.body:
            case {"response_format": {"type": kind}} | {"text": {"format": {"type": kind}}} if kind in _JSON_FORMATS:
                return True
            case {"structured_outputs": {"json": schema}} | {"guided_json": schema} | {"json_schema": schema}:
                return schema is not None
        return False


def is_request(line: Json) -> bool:
    """Tell whether a line is meant as a request. Two of its three keys suffice, so that it is told of the third."""
    return sum(("custom_id" in line, "url" in line, isinstance(line.get("body"), dict))) > 1


def read_request(line: Json) -> BatchRequest:
    """Read a line's request. Raises a `ValueError` that says what is wrong with the line."""
    name, url, body = line.get("custom_id"), line.get("url"), line.get("body")
    if type(name) not in (str, int) or name == "":
        raise ValueError("it has no custom_id")
    if str(method := line.get("method") or "POST").strip().upper() != "POST":
        raise ValueError(f"its method is {method}, not POST")
    route = "/v1/" + str(url).strip(" /").removeprefix("v1/")  # Azure's files leave the version out.
    if route not in ROUTES:
        raise ValueError(f"its url is {url or 'missing'}, and must be one of {', '.join(ROUTES)}")
    if not isinstance(body, dict):
        raise ValueError("its body is not a JSON object")
    return BatchRequest(route, {name: value for name, value in body.items() if name not in _STREAMING})
