"""Rewrites YAML 1.2 as JSON. In that version, `no` and `on` are strings."""

import json
import re
from decimal import Decimal, InvalidOperation
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.constructor import ConstructorError, SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, ScalarNode, SequenceNode

from compiler_service import limits
from compiler_service.errors import GrammarError
from guiderail_shared.runtime.validation import parse_json

_TAG = "tag:yaml.org,2002:"
_NOT_A_NUMBER = re.compile(r"_|^[-+]?0b")  # Only YAML 1.1 has such numbers.


class _JsonValues(SafeConstructor):
    """Builds only what JSON can hold: no dates and no rounded bounds. A key keeps its spelling and its place."""

    def construct_number(self, node: ScalarNode) -> Any:
        if _NOT_A_NUMBER.search(node.value):
            return node.value
        if node.tag == _TAG + "int":
            return self.construct_yaml_int(node)
        try:
            return parse_json(str(Decimal(node.value)))
        except InvalidOperation:  # `.inf` and `.nan`.
            return self.construct_yaml_float(node)

    def flatten_mapping(self, node: MappingNode) -> None:
        """Expand each merge key, `<<`, where it stands, and make every key a string."""
        members, taken = [], {key.value for key, _ in node.value}
        for key, value in node.value:
            if key.tag != _TAG + "merge":
                members.append((ScalarNode(_TAG + "str", key.value, key.start_mark, key.end_mark), value))
                continue
            for merged in value.value if isinstance(value, SequenceNode) else [value]:
                if not isinstance(merged, MappingNode):
                    raise ConstructorError(problem="only a mapping can be merged", problem_mark=merged.start_mark)
                self.flatten_mapping(merged)
                members += (member for member in merged.value if member[0].value not in taken)
                taken.update(name.value for name, _ in merged.value)
        node.value = members


for _tag in ("int", "float"):
    _JsonValues.add_constructor(_TAG + _tag, _JsonValues.construct_number)
for _tag in ("timestamp", "value"):
    _JsonValues.add_constructor(_TAG + _tag, _JsonValues.construct_yaml_str)


def as_json(text: str) -> str:
    """Return the JSON text of a YAML document. Raises `GrammarError`."""
    limits.YAML_SOURCE.check(len(text))
    reader = YAML(typ="safe", pure=True)
    reader.Constructor = _JsonValues
    try:
        parts, length = [], 0
        for part in json.JSONEncoder(allow_nan=False).iterencode(reader.load(text)):
            parts.append(part)
            limits.YAML_SOURCE.check(length := length + len(part))  # Aliases can make a short text huge.
    except MarkedYAMLError as error:
        mark, cause = error.problem_mark, ", ".join(filter(None, (error.context, error.problem)))
        place = (mark.line + 1, mark.column + 1) if mark else None
        raise GrammarError(f"the schema is neither JSON nor valid YAML: {cause}", place) from None
    except GrammarError:
        raise
    except (YAMLError, ValueError, TypeError, LookupError, AssertionError) as error:
        cause = str(error).partition("\n")[0]
        raise GrammarError(f"the schema is not valid JSON, nor YAML that JSON can hold: {cause}") from None
    return "".join(parts)
