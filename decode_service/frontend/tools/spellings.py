"""The fixed texts of a call format. A *spelling* is such a text, with holes where models differ.

`{«gap»"name"«gap»:«space»"` stands for `{"name": "`, and for the same with any other whitespace.
"""

import re
from collections.abc import Iterable
from itertools import groupby

from decode_service.frontend.tools.marked import marked_text

_BLANKS = r"[ \t\n\r]{0,32}"
# Each hole's regex, and what a template writes there.
_HOLES = {
    "«gap»": (_BLANKS, ""),
    "«space»": (_BLANKS, " "),
    "«line»": (_BLANKS, "\n"),
    "«id»": ("[A-Za-z0-9]{9}", "000000000"),
    "«count»": ("[0-9]{1,6}", "0"),
}
_HOLE = re.compile(f"({'|'.join(_HOLES)})")


def usual(spelling: str) -> str:
    """Fill a spelling's holes as a template would."""
    return _HOLE.sub(lambda hole: _HOLES[hole[0]][1], spelling)


def as_regex(spelling: str) -> str:
    """Return the regex of a spelling's texts."""
    return "".join(_HOLES[part][0] if part in _HOLES else re.escape(part) for part in _HOLE.split(spelling))


def any_regex(spellings: Iterable[str]) -> str:
    """Return the regex of all these spellings' texts. Neighbours that are alike up to their last hole share that."""
    groups = groupby((spelling.rpartition("»") for spelling in spellings), lambda parts: parts[0] + parts[1])
    return "|".join(f"{as_regex(start)}(?:{'|'.join(re.escape(one[2]) for one in group)})" for start, group in groups)


def marked_regex(spellings: Iterable[str], tokens: tuple[str, ...]) -> bytes:
    """Return a regex for the marked bytes of any of these spellings. `tokens` are the names of special tokens."""

    def regex(part: str) -> bytes:
        return _HOLES[part][0].encode() if part in _HOLES else re.escape(marked_text(part, tokens))

    return b"(?:%s)" % b"|".join(b"".join(map(regex, _HOLE.split(spelling))) for spelling in spellings)
