"""Cuts a pass's attention into tasks, on the host. A task is adjacent rows and a range of slots that they all read.

Decoding, drafts, prompt chunks, a prefix that requests share, and a long context that is split to fill the card are all
just tasks. Each gives its rows one more *part*, and a row's parts are merged at the end.

Take three decoding rows with contexts of 110, 120 and 300 tokens, where the first two share 100, and `splits` is 4:

    rows   positions    part
    0, 1   0 to 100     0      The shared prefix is read once for both
    0      100 to 110   1
    1      100 to 120   1
    2      0 to 128     0      The long context is split in three
    2      128 to 256   1
    2      256 to 300   2
"""

import numpy as np

from guiderail_shared.jit import Ints, int64, kernel

FIELDS = 6  # Of a task: first row, rows, start in the context, lowest position, end position, number of the part.
_FEWEST_SHARED = 32  # Tokens that are worth a part of their own.
_STRIDE = 128  # A range is split into multiples of this.


def most_tasks(rows: int, splits: int) -> int:
    """Return a bound on a pass's tasks: one for each row, a shared one for every two, and the splits."""
    return rows + rows // 2 + splits


def most_parts(rows: int, splits: int, most_rows: int) -> int:
    """Return a bound on a pass's parts: two for each row, and one for each row of each split."""
    return 2 * rows + splits * min(most_rows, rows)


@kernel()
def make_tasks(
    context: Ints, starts: Ints, positions: Ints, most_rows: int, splits: int, shares_prefixes: bool
) -> tuple[Ints, Ints]:
    """Return the tasks, and where each row's parts begin, followed by their end. Splitting adds at most `splits`."""
    ranges = _ranges(context, starts, positions, _runs(starts, most_rows), most_rows, shares_prefixes)
    length = _STRIDE * (sum([high - low for _, _, low, high in ranges]) // (splits * _STRIDE) + 1)
    tasks, parts = [(0, 0, 0, 0, 0, 0)][:0], np.zeros(len(starts) + 1, np.int32)
    for first, end, low, high in ranges:
        for begin in range(low, high, length):
            stop = min(begin + length, high)
            tasks.append((first, end - first, int64(starts[first]), begin, stop, int64(parts[first + 1])))
            parts[first + 1 : end + 1] += 1
    return np.array(tasks, np.int32), parts.cumsum().astype(np.int32)


@kernel()
def _runs(starts: Ints, most_rows: int) -> list[int]:
    """Return where each run of one request's rows begins, and where the last one ends."""
    bounds, rows = [0], int64((starts >= 0).sum())
    for row in range(1, rows + 1):
        if row == rows or starts[row] != starts[row - 1] or row - bounds[-1] == most_rows:
            bounds.append(row)
    return bounds


@kernel()
def _ranges(
    context: Ints, starts: Ints, positions: Ints, runs: list[int], most_rows: int, shares_prefixes: bool
) -> list[tuple[int, int, int, int]]:
    """List the tasks before splitting, as rows from first to end and positions from low to high.

    Runs are joined over a shared prefix for as long as that saves more reads.
    """
    ranges, run = [(0, 0, 0, 0)][:0], 0
    while run < len(runs) - 1:
        first, joined = runs[run], 1
        common = int64(positions[first])
        while shares_prefixes and run + joined < len(runs) - 1 and runs[run + joined + 1] - first <= most_rows:
            row, same = runs[run + joined], 0
            most = min(common, positions[row])
            while same < most and context[starts[first] + same] == context[starts[row] + same]:
                same += 1
            if same < _FEWEST_SHARED or same * joined < common * (joined - 1):
                break
            joined, common = joined + 1, same
        if joined > 1:
            ranges.append((first, runs[run + joined], 0, common))
        for own in range(run, run + joined):
            end = runs[own + 1]
            ranges.append((runs[own], end, common if joined > 1 else 0, int64(positions[end - 1] + 1)))
        run += joined
    return ranges
