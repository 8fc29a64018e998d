import json
from functools import reduce

import pytest

from decode_service.api.json_writing import write_json
from decode_service.engine.messages import FinishReason

DEEP = reduce(lambda inner, _: [inner], range(300), [])


@pytest.mark.parametrize(
    "value",
    [{"a": [1, 0.5, None, ("b",)]}, 'a "b"\n\0', "é\u2028😀", "\ud800", 1 << 70, {1: 2}, FinishReason.STOP, DEEP],
)
def test_it_writes_what_the_standard_library_does(value):
    assert write_json(value) == json.dumps(value, separators=(",", ":")).encode()
