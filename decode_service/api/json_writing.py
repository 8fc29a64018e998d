"""Writes JSON quickly, as compact ASCII.

Other characters are escaped because clients split a stream's lines at U+2028 too, or read it as Latin-1.
"""

import json

import orjson

_write_anything = json.JSONEncoder(separators=(",", ":")).encode


def write_json(value: object) -> bytes:
    """Write a value whose floats are finite."""
    try:
        if (data := orjson.dumps(value)).isascii():
            return data
    except orjson.JSONEncodeError:  # It takes no lone surrogate, no integer past 64 bits, and no deep nesting.
        pass
    return _write_anything(value).encode()
