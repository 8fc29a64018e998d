"""Queues the sequences that wait for a place in the batch. Keys take turns, and so do the API requests of each key."""

from collections import Counter, OrderedDict, deque
from collections.abc import Iterator
from itertools import chain, islice

from decode_service.engine.messages import Owner
from decode_service.engine.sequence import Sequence


class WaitingQueue:
    def __init__(self) -> None:
        self.paused: set[Owner] = set()  # Their sequences are passed over.
        self._callers: OrderedDict[str, OrderedDict[Owner, deque[Sequence]]] = OrderedDict()
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Sequence]:
        return chain.from_iterable(line for lines in self._callers.values() for line in lines.values())

    @property
    def is_ready(self) -> bool:
        """Whether any sequence could be admitted."""
        return any(owner not in self.paused for lines in self._callers.values() for owner in lines)

    def callers(self) -> list[str]:
        return list(self._callers)

    def append(self, sequence: Sequence) -> None:
        self._line(sequence.owner).append(sequence)
        self._length += 1

    def put_back(self, sequence: Sequence) -> None:
        """Add a sequence that has lost its place, at the front of its key's turns."""
        self._line(sequence.owner).appendleft(sequence)
        self._callers[sequence.owner.caller].move_to_end(sequence.owner, last=False)
        self._length += 1

    def remove(self, sequence: Sequence) -> None:
        owner, lines = sequence.owner, self._callers[sequence.owner.caller]
        lines[owner].remove(sequence)
        self._length -= 1
        if not lines[owner]:
            del lines[owner]
        if not lines:
            del self._callers[owner.caller]

    def take(self, sequence: Sequence) -> None:
        """Remove a sequence that is admitted. Its request and its key have had their turn."""
        self._callers.move_to_end(sequence.owner.caller)
        self._callers[sequence.owner.caller].move_to_end(sequence.owner)
        self.remove(sequence)

    def heads(self, caller: str, places: Counter[Owner], most: int) -> list[Sequence]:
        """List, in turn order, the next sequence of each of a key's requests that hold the fewest places."""
        ready = (line[0] for owner, line in self._callers[caller].items() if owner not in self.paused)
        heads = list(islice(ready, most))
        if any(head.owner in places for head in heads):
            heads += islice(ready, len(places))
        fewest = min((places[head.owner] for head in heads), default=0)
        return [head for head in heads if places[head.owner] == fewest][:most]

    def _line(self, owner: Owner) -> deque[Sequence]:
        return self._callers.setdefault(owner.caller, OrderedDict()).setdefault(owner, deque())
