from contextlib import ExitStack, suppress

import pytest

from decode_service.api.queue_limit import QueueLimit
from decode_service.frontend.errors import RequestError


def fill(stack, room, caller, choices):
    """Send such requests until one is refused. Returns what each is told its load by."""
    admitted = []
    with suppress(RequestError):
        while True:
            admitted.append(stack.enter_context(room.enter(caller, choices)))
    return admitted


def test_a_full_queue_still_takes_small_requests_and_other_keys_but_stays_bounded():
    with ExitStack() as stack:
        room = QueueLimit(1_024)
        counts = [len(fill(stack, room, *one)) for one in (("a", 128), ("a", 8), ("b", 128), ("a", 1), ("c", 100))]
        assert counts == [8, 120, 4, 0, 3]


def test_finished_choices_free_their_room_and_an_open_request_keeps_one():
    room = QueueLimit(10)
    with ExitStack() as stack:
        (recount,) = fill(stack, room, "", 10)
        recount(0)
        assert len(fill(stack, room, "", 1)) == 9
    with room.enter("", 10), pytest.raises(RequestError, match="full"), room.enter("", 6):
        pass
