"""Defines the standard formats, as regexes over the decoded string.

`certain` is what is generated. `possible` covers at least every valid string, and is used where a format must *not*
hold. Where the two differ by more than rarities, the caveat says what is left out.
"""

from functools import cache
from typing import NamedTuple

from compiler_service.automata.dfa import Dfa
from compiler_service.frontends.regex.lower import regex_dfa

_ANYTHING = r"[\s\S]*"


class Format(NamedTuple):
    certain: str
    possible: str = _ANYTHING
    caveat: str | None = None
    longest: int | None = None


_HEX = "[0-9A-Fa-f]"
_FOURTH = "(?:0[48]|[2468][048]|[13579][26])"
_DATE = (
    "(?:(?!0000)[0-9]{4}-(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
    f"|(?:[0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29)"
)
_ANY_DATE = f"(?:{_DATE}|0000-[0-9]{{2}}-[0-9]{{2}})"
_CLOCK = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](?:\.[0-9]{{1,12}})?(?:[Zz]|[+-]{_CLOCK})"
_ANY_TIME = rf"{_CLOCK}:(?:[0-5][0-9]|60)(?:\.[0-9]+)?(?:[Zz]|[+-]{_CLOCK})\n?"
_COUNT = "[0-9]{1,12}"
_HOURS = f"T(?:{_COUNT}H(?:{_COUNT}M(?:{_COUNT}S)?)?|{_COUNT}M(?:{_COUNT}S)?|{_COUNT}S)"
_DAYS = f"(?:{_COUNT}Y(?:{_COUNT}M(?:{_COUNT}D)?)?|{_COUNT}M(?:{_COUNT}D)?|{_COUNT}D)"

_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_IPV4 = rf"{_OCTET}(?:\.{_OCTET}){{3}}"


def _ipv6() -> str:
    """Return the regex for eight groups, or fewer around one `::`. The last two may be written as an IPv4 address."""
    group = f"{_HEX}{{1,4}}"
    forms = [f"(?:{group}:){{6}}(?:{group}:{group}|{_IPV4})"]
    for after in range(8):
        before = f"(?:{group}(?::{group}){{0,{6 - after}}})?" if after < 7 else ""
        ends = [":".join([group] * after), *([f"(?:{group}:){{{after - 2}}}{_IPV4}"] if after >= 2 else [])]
        forms.append(f"{before}::(?:{'|'.join(ends)})")
    return f"(?:{'|'.join(forms)})"


# Dashes in the third and fourth place mark an encoded label, whose validity no regex can check.
_LABEL = "(?![A-Za-z0-9-]{2}--)[A-Za-z0-9](?:[A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_HOSTNAME = rf"{_LABEL}(?:\.{_LABEL})*"
_ATOM = "[A-Za-z0-9!#$%&'*+/=?^_`{|}~-]+"
_MAIL_LABEL = "[A-Za-z0-9](?:[A-Za-z0-9-]*[A-Za-z0-9])?"
_EMAIL = rf"{_ATOM}(?:\.{_ATOM})*@{_MAIL_LABEL}(?:\.{_MAIL_LABEL})+"
_HAS_AT = f"{_ANYTHING}@{_ANYTHING}"

_ESCAPED = f"%{_HEX}{{2}}"
_SCHEME = "[A-Za-z][A-Za-z0-9+.-]*:"
_INTERNATIONAL = r"\xa0-\ud7ff\uf900-\ufdcf\ufdf0-\uffef" + "".join(
    rf"\U{plane:04x}0000-\U{plane:04x}fffd" for plane in range(1, 14)
)


def _uri(*, relative: bool, letters: str = "") -> str:
    """Return the regex for a URI of RFC 3986 or, with more letters, an IRI of RFC 3987."""

    def char(more: str) -> str:
        return f"(?:[A-Za-z0-9._~!$&'()*+,;={more}{letters}-]|{_ESCAPED})"

    authority = rf"(?:{char(':')}*@)?(?:\[{_ipv6()}\]|{char('')}*)(?::[0-9]*)?"
    segments = f"(?:/{char(':@')}*)*"
    rooted = f"//{authority}{segments}|/(?:{char(':@')}+{segments})?"
    start = f"{_SCHEME}(?:{rooted}|{char(':@')}+{segments}|)"
    if relative:
        start = f"(?:{start}|{rooted}|{char('@')}+{segments}|)"
    return rf"{start}(?:\?{char(':@/?')}*)?(?:#{char(':@/?')}*)?"


_NO_SPACES = r'[^\x00-\x09\x0b-\x20"<>\\^`{|}]*'
_VARIABLE = r"[A-Za-z0-9_]+(?:\.[A-Za-z0-9_]+)*(?::[1-9][0-9]{0,2}|\*)?"
_TEMPLATE = rf"(?:[!#$&(-;=?-\[\]_a-z~{_INTERNATIONAL}]|{_ESCAPED}|\{{[+#./;?&]?{_VARIABLE}(?:,{_VARIABLE})*\}})*"
_POINTER = "(?:/(?:[^/~]|~[01])*)*"


def _regex(depth: int) -> str:
    """Return a regex for the regexes that ECMA-262 and Python both accept, with groups nested to this depth."""
    escape = r"\\[dDsSwWnrt.*+?^$|()\[\]{}/\\]"
    members = rf"\[\^?(?:a-z|A-Z|0-9|a-f|A-F|1-9|[^\[\]\\^&|~-]|{escape})+-?\]"
    group = rf"|\((?:\?:)?{_regex(depth - 1)}\)" if depth else ""
    quantifier = r"(?:[*+?]|\{[0-9]{1,3},?\}|\{[01],[1-9][0-9]{0,2}\})\??"
    return rf"(?:(?:[^\\^$.*+?()\[\]{{}}|]|\.|{escape}|{members}{group})(?:{quantifier})?|[$^|])*"


_ASCII_ONLY = "only ASCII is generated"
FORMATS = {
    "date": Format(_DATE, _ANY_DATE),
    "time": Format(_TIME, _ANY_TIME),
    "date-time": Format(f"{_DATE}[Tt]{_TIME}", f"{_ANY_DATE}[Tt]{_ANY_TIME}"),
    "duration": Format(f"P(?:{_DAYS}(?:{_HOURS})?|{_HOURS}|{_COUNT}W)", f"[+-]?[Pp]{_ANYTHING}"),
    "email": Format(_EMAIL, _HAS_AT),
    "idn-email": Format(_EMAIL, _HAS_AT, _ASCII_ONLY),
    "hostname": Format(_HOSTNAME, r"[\w.-]+\n?", longest=253),
    "idn-hostname": Format(_HOSTNAME, caveat=_ASCII_ONLY, longest=253),
    "ipv4": Format(_IPV4, _IPV4),
    "ipv6": Format(_ipv6(), _ipv6()),
    "uri": Format(_uri(relative=False), _SCHEME + _NO_SPACES),
    "uri-reference": Format(_uri(relative=True), _NO_SPACES),
    "iri": Format(_uri(relative=False, letters=_INTERNATIONAL), _SCHEME + _NO_SPACES),
    "iri-reference": Format(_uri(relative=True, letters=_INTERNATIONAL), _NO_SPACES),
    "uri-template": Format(_TEMPLATE),
    "uuid": Format(
        "-".join(f"{_HEX}{{{size}}}" for size in (8, 4, 4, 4, 12)), r"[\s\S]{8}(?:-[\s\S]{4}){3}-[\s\S]{12,}"
    ),
    "json-pointer": Format(_POINTER, _POINTER),
    "relative-json-pointer": Format(f"(?:0|[1-9][0-9]{{0,11}})(?:#|{_POINTER})", f"[0-9]{_ANYTHING}"),
    "regex": Format(_regex(2), caveat="groups nest twice at most, and only common ranges and counts are generated"),
}


@cache
def format_dfa(name: str, loose: bool) -> Dfa:
    """Return a format's automaton: `possible` if `loose`, or else `certain`.

    Its `longest` is left to be enforced as a length.
    """
    return regex_dfa(FORMATS[name].possible if loose else FORMATS[name].certain)
