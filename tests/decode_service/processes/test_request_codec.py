import pickle
from random import Random

from decode_service.engine.messages import EngineRequest, KeyedSnapshot, SamplingParams
from decode_service.processes.request_codec import RequestDecoder, RequestEncoder


def request_with(snapshot, number=0):
    return EngineRequest(number, [1, 2], SamplingParams(max_tokens=3), snapshot, caller="key")


def test_every_request_arrives_whole_while_snapshots_come_and_go():
    random, encoder, decoder = Random(0), RequestEncoder(100), RequestDecoder(100)
    snapshots = [None, *(KeyedSnapshot(str(size), random.randbytes(size)) for size in (0, 10, 20, 30, 45, 70, 101))]
    for number in range(2_000):
        request = request_with(random.choice(snapshots), number)
        assert decoder.decode(pickle.loads(pickle.dumps(encoder.encode(request)))) == request


def test_a_snapshots_bytes_are_sent_once():
    encoder, request = RequestEncoder(), request_with(KeyedSnapshot("key", b"the snapshot"))
    assert [b"the snapshot" in pickle.dumps(encoder.encode(request)) for _ in range(3)] == [True, False, False]
