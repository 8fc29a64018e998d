"""The engine's loop in a thread, and two API processes' ends of real sockets, of which one misbehaves."""

import pickle
import socket
import struct
import threading
from collections import Counter

import pytest

from decode_service.engine.messages import EngineRequest, Pause, SamplingParams
from decode_service.processes.api_connection import ApiConnection
from decode_service.processes.rank import serve
from decode_service.processes.request_codec import RequestEncoder
from guiderail_shared.runtime.channel import BlockingChannel, PolledChannel
from tests.support.engines import Flat, engine_of

LONG = 1_000  # A socket holds the reports of far fewer steps.


class Api:
    def __init__(self, connection):
        connection.settimeout(60)
        self.socket, self._channel, self.counts = connection, BlockingChannel(connection), Counter()
        self.send = self._channel.send

    def tokens_of(self, number):
        """Read reports until a request has finished."""
        events = []
        while not (events and events[-1].finish):
            report = self._channel.inbox.get()
            self.counts.update(report.counts)
            events += [event for event in report.events if event.id == number]
        return [token.id for event in events for token in event.tokens]


@pytest.fixture
def served():
    engine, pairs = engine_of(Flat()), [socket.socketpair() for _ in range(2)]
    for ours, _ in pairs:
        ours.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 14)
    thread = threading.Thread(target=serve, args=(engine, [PolledChannel(ours) for ours, _ in pairs]), daemon=True)
    thread.start()
    yield engine, *(Api(theirs) for _, theirs in pairs)
    for _, theirs in pairs:
        theirs.close()
    thread.join(60)
    for ours, _ in pairs:
        ours.close()
    assert not thread.is_alive()


def request(number, max_tokens):
    return EngineRequest(number, [1], SamplingParams(max_tokens))


def encoded(number, max_tokens):
    return RequestEncoder().encode(request(number, max_tokens))


def test_a_process_that_does_not_read_holds_up_no_other_and_loses_nothing(served):
    _, healthy, stuck = served
    stuck.send([encoded(1, LONG)])
    healthy.send([encoded(0, LONG)])
    assert len(tokens := healthy.tokens_of(0)) == LONG
    assert stuck.tokens_of(1) == tokens
    assert stuck.counts["plain_rows"] >= LONG


def test_its_requests_give_up_their_places_until_it_reads(served, monkeypatch):
    monkeypatch.setattr("decode_service.processes.api_connection._PATIENCE_SECONDS", 0)
    engine, healthy, stuck = served
    stuck.send([encoded(1, 3 * LONG), encoded(3, 3 * LONG), Pause(request(3, 1).owner, True)])
    healthy.send([encoded(0, LONG)])
    assert len(healthy.tokens_of(0)) == LONG
    assert not engine.scheduler.running and len(engine.scheduler.waiting) == 2
    assert len(stuck.tokens_of(1)) == 3 * LONG
    assert engine.scheduler.waiting.paused == {request(3, 1).owner}  # What it has paused itself stays so.


def test_a_process_that_reads_during_a_long_step_is_not_taken_for_stuck(monkeypatch):
    monkeypatch.setattr("decode_service.processes.api_connection._PATIENCE_SECONDS", 0)
    engine, (ours, theirs) = engine_of(Flat()), socket.socketpair()
    with ours, theirs:
        connection = ApiConnection(engine, PolledChannel(ours), 0, 1)
        engine.add(request(0, 9))
        connection.channel.send(bytes(1 << 24))
        theirs.recv(1 << 24)
        connection.report(engine.step())
        assert engine.scheduler.running
        connection.report(engine.step())
        assert not engine.scheduler.running


def test_half_a_message_holds_up_no_other_process(served):
    _, healthy, stuck = served
    data = pickle.dumps([encoded(1, 5)])
    data = struct.pack("<Q", len(data)) + data
    for number, piece in enumerate((data[:3], data[3:-1], data[-1:])):
        stuck.socket.sendall(piece)
        healthy.send([encoded(2 * number, 5)])
        assert len(healthy.tokens_of(2 * number)) == 5
    assert len(stuck.tokens_of(1)) == 5


def test_the_requests_of_a_process_that_ends_are_dropped(served):
    engine, healthy, doomed = served
    doomed.send([encoded(1, 3 * LONG)])
    doomed.socket.close()
    healthy.send([encoded(0, 20)])
    assert len(healthy.tokens_of(0)) == 20
    assert not engine.scheduler.running and not engine.scheduler.waiting
