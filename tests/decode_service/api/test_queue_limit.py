from contextlib import ExitStack, suppress

import pytest

from decode_service.api.ledger import Ledger
from decode_service.api.queue_limit import QueueLimit
from decode_service.frontend.errors import RequestError


def fill(stack, limit, caller, choices):
    """Send such requests until one is refused. Returns what each is told its load by."""
    admitted = []
    with suppress(RequestError):
        while True:
            admitted.append(stack.enter_context(limit.admit(caller, choices)))
    return admitted


def test_a_full_queue_still_takes_small_requests_and_other_keys_but_stays_bounded():
    with ExitStack() as stack:
        limit = QueueLimit(1_024, Ledger("abc"))
        counts = [len(fill(stack, limit, *one)) for one in (("a", 128), ("a", 8), ("b", 128), ("a", 1), ("c", 100))]
        assert counts == [8, 120, 4, 0, 3]


def test_processes_that_share_a_ledger_count_each_others_requests(tmp_path):
    first, second = (QueueLimit(10, Ledger("ab", tmp_path / "ledger", number, 2)) for number in range(2))
    with ExitStack() as stack:
        with first.admit("a", 6):
            assert [len(fill(stack, second, caller, 4)) for caller in "ab"] == [1, 1]
        assert len(fill(stack, first, "a", 2)) == 1


def test_finished_choices_free_their_room_and_an_open_request_keeps_one():
    limit = QueueLimit(10, Ledger(()))
    with ExitStack() as stack:
        (recount,) = fill(stack, limit, "", 10)
        recount(0)
        assert len(fill(stack, limit, "", 1)) == 9
    with limit.admit("", 10), pytest.raises(RequestError, match="full"), limit.admit("", 6):
        pass
