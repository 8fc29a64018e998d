"""Where a release's OpenAPI document allowed more than its server did. A request that was refused has no promise.

Each erratum replaces some keys of an entry in `routes.json`, which is then compared like any other.
"""

from tests.releases.promises import recorded_in


def _flat(*types):
    return {"$ref": "Flat", ".type": {"enum": list(types), "type": "string"}}


_TOOL = _flat("function", "custom") | {"required": ["type", "name"], ".name": {"$ref": "Function.name"}}
_CHOICE = {"enum": ["none", "auto", "required"], "type": "string"}, _flat("function", "custom", "allowed_tools")
_PART = {
    "type": "object",
    "required": ["type", "text"],
    ".type": {"enum": ["input_text", "output_text", "text"], "type": "string"},
    ".text": {"type": "string"},
}
_CONTENT = {"anyOf": [{"type": "string"}, {"items": _PART, "type": "array"}]}

ERRATA = {
    # `/v1/responses` checked these fields only as it translated its body to a `ChatBody`, and by that body's rules.
    "844fc8a": {
        "decoder ResponsesBody.top_logprobs": {"minimum": 0, "maximum": 20},
        "decoder ResponsesBody.tools": {"items": _TOOL, "maxItems": 512},
        "decoder ResponsesBody.tool_choice": {"anyOf": list(_CHOICE)},
        "decoder Text.format": {"anyOf": [_flat("text", "json_object", "json_schema"), {"type": "null"}]},
        "decoder Item.content": _CONTENT,
        "decoder Item.output": _CONTENT,
    },
}


def routes_of(release):
    routes = recorded_in(release, "routes")
    return routes | {name: routes[name] | keys for name, keys in ERRATA.get(release.name, {}).items()}
