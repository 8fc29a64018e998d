from random import Random

from decode_service.frontend.output.text_stream import TextStream


def test_any_split_into_tokens_gives_the_text_before_the_first_stop():
    random = Random(0)
    for _ in range(2000):
        text, stop = ("".join(random.choices("ab猫", k=size)) for size in (10, 3))
        stream, data, pieces = TextStream([stop, ""]), text.encode(), []
        while data and not stream.stopped_by:
            size = random.randint(1, 5)
            pieces.append(stream.push(data[:size]))
            data = data[size:]
        assert ("".join(pieces) + stream.flush(), bool(stream.stopped_by)) == (text.partition(stop)[0], stop in text)
