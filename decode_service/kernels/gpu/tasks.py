"""Cuts a pass's attention into tiles and tasks, on the host, in a time that does not depend on the contexts' lengths.

A *tile* is adjacent rows of one prompt with their whole context, so its result is final. A *task* is adjacent rows and
a range of slots that they all read: decoding, a draft, a prefix that requests share, or a piece of a context that is
split to fill the card. Each task gives its rows one more *part*, and a row's parts are merged at the end.

Take three decoding rows with contexts of 110, 120 and 300 tokens, where the first two share 100, on one processor:

    rows   positions    part
    0, 1   0 to 100     0      The shared prefix is read once for both
    0      100 to 110   1
    1      100 to 120   1
    2      0 to 128     0      The long context is split in three
    2      128 to 256   1
    2      256 to 300   2

The first entry of each table is its count. The size of every array depends only on the number of rows.
"""

import numpy as np

from guiderail_shared.jit import Ints, int64, kernel

TASK_FIELDS = 6  # First row, rows, start in the slots, lowest position, end position, number of the part.
TILE_FIELDS = 4  # First row, rows, start in the slots, end position.
SPLITS = 4  # About so many tasks keep one processor busy.
_FEWEST_SHARED = 32  # Tokens that are worth a part of their own.
_STRIDE = 128  # A range is split into multiples of this.
_SHORT = 512  # A context that is not worth splitting, however idle the card.
_TILE_SPEED = 3  # A tile gets through its context so many times as fast as tasks do.


@kernel()
def most_parts(rows: int, wide_rows: int, processors: int) -> int:
    """Return a bound on a pass's parts: two for each row, and one for each row of each split."""
    return 2 * rows + SPLITS * processors * min(wide_rows, rows)


@kernel()
def make_tasks(
    slots: Ints, starts: Ints, positions: Ints, most_rows: tuple[int, int, int], processors: int, shares_prefixes: bool
) -> tuple[Ints, Ints, Ints, Ints, Ints]:
    """Return the tables of tiles, narrow tasks, wide tasks and rows to merge, and where each row's parts begin.

    `most_rows` is for a narrow task, a wide one and a tile.
    """
    rows, (narrow_rows, wide_rows, tile_rows) = len(starts), most_rows
    tiles, runs, merged = _cut(starts, positions, wide_rows, tile_rows, processors)
    ranges, work = _ranges(slots, starts, positions, runs, wide_rows if shares_prefixes else 0), 0
    for _, _, low, high in ranges:
        work += high - low
    length = _STRIDE * (work // (SPLITS * processors * _STRIDE) + 1)
    most = rows + rows // 2 + SPLITS * processors  # One for each row, a shared one for every two, and the splits.
    tables, parts = np.zeros((2, 1 + most, TASK_FIELDS), np.int32), np.zeros(rows + 1, np.int32)
    for first, end, low, high in ranges:
        kind = int64(end - first > narrow_rows)
        for begin in range(low, high, length):
            tables[kind, 0, 0] += 1
            task = first, end - first, int64(starts[first]), begin, min(begin + length, high), int64(parts[first + 1])
            for field, value in enumerate(task):
                tables[kind, tables[kind, 0, 0], field] = value
            for row in range(first, end):
                parts[row + 1] += 1
    for row in range(rows):
        parts[row + 1] += parts[row]
    return tiles, tables[0], tables[1], merged, parts


@kernel()
def _cut(
    starts: Ints, positions: Ints, wide_rows: int, tile_rows: int, processors: int
) -> tuple[Ints, list[tuple[int, int]], Ints]:
    """Return the table of tiles; the other rows as runs that fit a task; and the table of those rows and the padding.

    A chunk of more than half a tile becomes tiles, unless they are so few and long that most of the card would idle.
    """
    rows, bounds, work = len(starts), [0], 0
    for row in range(1, rows + 1):
        if row == rows or starts[row] != starts[row - 1]:
            if 2 * (row - bounds[-1]) > tile_rows:
                work += (row - bounds[-1] + tile_rows - 1) // tile_rows * int64(positions[row - 1])
            bounds.append(row)
    longest = max(_TILE_SPEED * work // processors, _SHORT)
    tiles, merged = np.zeros((1 + 2 * rows // (tile_rows + 1), TILE_FIELDS), np.int32), np.zeros(1 + rows, np.int32)
    runs = [(0, 0)][:0]
    for index in range(len(bounds) - 1):
        first, end = bounds[index], bounds[index + 1]
        if starts[first] >= 0 and 2 * (end - first) > tile_rows and positions[end - 1] <= longest:
            # Counted from the end, the one tile that is not full has the shortest context.
            for stop in range(end, first, -tile_rows):
                row = max(stop - tile_rows, first)
                _insert(tiles, (row, stop - row, int64(starts[row]), int64(positions[stop - 1] + 1)))
            continue
        for row in range(first, end):
            merged[0] += 1
            merged[merged[0]] = row
        if starts[first] >= 0:
            for row in range(first, end, wide_rows):
                runs.append((row, min(row + wide_rows, end)))
    return tiles, runs, merged


@kernel()
def _insert(tiles: Ints, tile: tuple[int, int, int, int]) -> None:
    """Add a tile to its table, which has the longest first, so that the card does not end by waiting for one."""
    tiles[0, 0] += 1
    place = int64(tiles[0, 0])
    while place > 1 and tiles[place - 1, -1] < tile[-1]:
        for field in range(TILE_FIELDS):
            tiles[place, field] = tiles[place - 1, field]
        place -= 1
    for field, value in enumerate(tile):
        tiles[place, field] = value


@kernel()
def _ranges(
    slots: Ints, starts: Ints, positions: Ints, runs: list[tuple[int, int]], most_rows: int
) -> list[tuple[int, int, int, int]]:
    """List the tasks before splitting, as rows from first to end and positions from low to high.

    Adjacent runs of up to `most_rows` in all are joined over a shared prefix, for as long as that saves more reads.
    """
    ranges, run = [(0, 0, 0, 0)][:0], 0
    while run < len(runs):
        (first, end), joined = runs[run], 1
        common = int64(positions[first])
        while run + joined < len(runs) and runs[run + joined][0] == end and runs[run + joined][1] - first <= most_rows:
            same = _common_length(slots, starts[first], starts[end], min(common, positions[end]))
            if same < _FEWEST_SHARED or same * joined < common * (joined - 1):
                break
            end, joined, common = runs[run + joined][1], joined + 1, same
        if joined > 1:
            ranges.append((first, end, 0, common))
        for own in range(run, run + joined):
            first, end = runs[own]
            ranges.append((first, end, common if joined > 1 else 0, int64(positions[end - 1] + 1)))
        run += joined
    return ranges


@kernel()
def _common_length(slots: Ints, ours: int, theirs: int, most: int) -> int:
    """Find by bisection how many leading slots two contexts share, up to `most`. Too few to use may count as 0."""
    low, high = _FEWEST_SHARED, most
    # Each probe may miss the cache, so the two usual answers are tried first.
    if low > high or slots[ours + high - 1] == slots[theirs + high - 1]:
        return high
    if slots[ours + low - 1] != slots[theirs + low - 1]:
        return 0
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if slots[ours + middle - 1] == slots[theirs + middle - 1] else (low, middle)
    return low
