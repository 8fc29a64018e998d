"""Compares what a release recorded with what the checkout does. Anything may be added, and nothing taken away.

With the record `{"enum": ["a", "b"], "maximum": 5}`, the description `{"enum": ["b", "c", "a"], "maximum": 9}` loses
nothing, and `{"enum": ["a"], "maximum": 5, "minimum": 1}` loses both "b" and the numbers below 1.
"""

import json
import operator

from tests.support.paths import RELEASES

FOLDERS = sorted(RELEASES.glob("[0-9a-f]" * 7))

# Keys that restrict, so that adding one takes something away. Each has a test that today's value is no stricter.
RESTRICTIONS = {
    **dict.fromkeys(("maximum", "exclusiveMaximum", "maxItems", "maxLength", "maxProperties"), operator.ge),
    **dict.fromkeys(("minimum", "exclusiveMinimum", "minItems", "minLength", "minProperties"), operator.le),
    "required": lambda today, recorded: set(today) <= set(recorded),
    "enum": lambda today, recorded: set(today) >= set(recorded),
    "pattern": operator.eq,
}


def recorded_in(release, name):
    return json.loads((release / f"{name}.json").read_text())


def losses(recorded, today, place=""):
    """Return a line for each part of the record that today's description lacks."""
    if isinstance(recorded, dict) and isinstance(today, dict):
        found = []
        for key in recorded | today:
            inner = f"{place} > {key}" if place else key
            if key in RESTRICTIONS:
                if key in today and not (key in recorded and RESTRICTIONS[key](today[key], recorded[key])):
                    found.append(f"{inner}: {recorded.get(key)!r} has become {today[key]!r}")
            elif key not in today:
                found.append(f"{inner}: {recorded[key]!r} is gone")
            elif key in recorded:
                found += losses(recorded[key], today[key], inner)
        return found
    # A list of names or entries may grow. An empty one, or one of numbers, is a value.
    if isinstance(recorded, list) and isinstance(today, list) and not all(isinstance(one, int) for one in recorded):
        if not today:
            return [f"{place}: {item!r} is gone" for item in recorded]
        return [line for item in recorded for line in min((losses(item, one, place) for one in today), key=len)]
    is_same = recorded == today and isinstance(recorded, bool) == isinstance(today, bool)
    return [] if is_same else [f"{place}: {recorded!r} has become {today!r}"]
