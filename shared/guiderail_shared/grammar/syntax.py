r"""The ways other than JSON in which models write a tool's arguments. The compiler enforces them, a decoder reads them.

    style    {"city": "Lima", "days": [1, 2]}
    python   (city='Lima', days=[1, 2])
    gemma    {city:<|"|>Lima<|"|>,days:[1,2]}
    tags     <parameter=city>\nLima\n</parameter>\n<parameter=days>\n[1, 2]\n</parameter>\n

The last two write strings *raw*, with no escapes, so no string may hold the text that ends one.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Literal

from pydantic import BaseModel, ConfigDict


class ArgumentSyntax(BaseModel):
    """A style, and the fixed texts that it needs."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    style: Literal["python", "gemma", "tags"]
    before_key: str = ""
    after_key: str = ""
    before_string: str = ""
    before_other: str = ""  # Before a value of any other type.
    after_value: str = ""  # It ends a raw string.
    padding: str = ""  # On both sides of a value, and no part of it. Models may leave out the second.
    line_break: str = ""  # What models usually write between tags. Any whitespace is allowed there.
    tokens: tuple[str, ...] = ()  # The special tokens whose names stand in these texts.

    @property
    def texts(self) -> tuple[str, ...]:
        return self.before_key, self.after_key, self.before_string, self.before_other, self.after_value

    @property
    def has_value_tag(self) -> bool:
        """Whether a value has an element of its own, after that of its key."""
        return self.before_string.startswith("<")

    @property
    def hides_types(self) -> bool:
        """Whether only the schema tells the string "2" from the number 2."""
        return self.style == "tags" and self.before_string == self.before_other


def split_at_tokens(text: str, names: Iterable[str]) -> Iterator[tuple[str, bool]]:
    """Split a text at the names of tokens. Yield each piece, with whether it is such a name."""
    found = sorted((name for name in names if name in text), key=len, reverse=True)
    parts = re.split(f"({'|'.join(map(re.escape, found))})", text) if found else [text]
    return ((part, bool(index % 2)) for index, part in enumerate(parts) if part)
