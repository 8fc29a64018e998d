"""Triton's attention against torch's, on ragged shapes. Whatever it should not read, or has yet to write, is NaN."""

import numpy as np
import pytest
import torch

from decode_service.kernels.gpu import shapes, tasks
from decode_service.kernels.interface import NO_SINK, Scoring
from tests.support.cards import CARDS
from tests.support.devices import DEVICE
from tests.support.kernels import assert_close, contexts_of, normal, on_device

pytestmark = pytest.mark.usefixtures("poisoned")
SLOTS = 8000


@pytest.fixture
def card(request, monkeypatch):
    """Use the blocks of another card. They are never larger than this one's."""
    monkeypatch.setattr(shapes, "card_of", lambda _: CARDS[request.param])
    shapes.shape_of.cache_clear()
    yield
    shapes.shape_of.cache_clear()


def ragged(random, count):
    """Decoding rows, drafts and chunks, over private slots and two shared stems."""
    free = iter(random.permutation(SLOTS))
    stems, requests = [[next(free) for _ in range(200)] for _ in range(2)], []
    for number in range(count):
        rows, own = random.choice([1, 1, 1, 4, 37]), random.choice([0, 3, 20, 400], p=[0.3, 0.3, 0.3, 0.1])
        slots = stems[2 * number // count][: random.choice([0, 131, 200, 200])]
        requests.append((rows, slots + [next(free) for _ in range(rows + own)]))
    return requests


def compare(pair, requests, kv_heads, group, size, window=SLOTS, cap=0.0, has_sinks=False):
    """Check the result and that of three rows of padding. Returns the counts of tiles, narrow tasks and wide ones."""
    rows, heads = sum(count for count, _ in requests), kv_heads * group
    (used,) = on_device(np.unique(np.concatenate([slots for _, slots in requests])))
    queries = normal(pair[0], rows + 3, heads, size)
    pool = queries.new_empty(2, kv_heads, SLOTS, size)
    pool[:, :, used] = normal(pair[0], 2, kv_heads, len(used), size)
    sinks = 3 + torch.randn(heads) if has_sinks else torch.full([heads], NO_SINK)
    scoring, results, metadata = Scoring(0.2, cap, window, sinks.to(DEVICE)), [], []
    for kernels, padding in zip(pair, (3, 0), strict=True):
        contexts = contexts_of(requests, padding)
        metadata.append(kernels.attention_metadata(contexts, heads, kv_heads, size, True))
        assert metadata[-1][0] is contexts.slots
        results.append(kernels.attend(queries[: rows + padding], *pool, on_device(*metadata[-1]), scoring))
    assert results[0].isfinite().all() and not results[0][rows:].any()
    assert_close(results[0][:rows], results[1])
    return [table[0, 0] for table in metadata[0][2:5]]


@pytest.mark.parametrize("seed", range(6))
def test_any_mix_of_rows(pair, seed):
    sizes = [(1, 1, 8), (2, 3, 80), (1, 4, 128), (1, 20, 16), (2, 2, 64), (1, 7, 12)][seed]
    window, cap = [(SLOTS, 0.0), (70, 0.0), (SLOTS, 3.0), (5, 0.0)][seed % 4]
    compare(pair, ragged(np.random.default_rng(seed), 1 + 2 * seed), *sizes, window, cap, has_sinks=seed % 2)


@pytest.mark.parametrize(
    ("rows", "length", "window"),
    [(70, 70, SLOTS), (32, 256, SLOTS), (33, 417, SLOTS), (40, 500, 330), (64, 384, 129), (40, 300, 17), (20, 90, 1)],
)
def test_a_prompt_needs_only_tiles_wherever_its_diagonal_and_its_window_fall(pair, rows, length, window):
    request = rows, np.random.default_rng(0).permutation(SLOTS)[:length]
    tiles, *others = compare(pair, [request], 1, 4, 16, window, cap=2.0 * (rows == 40), has_sinks=rows < 40)
    assert tiles and not any(others)


@pytest.mark.parametrize("card", ["T4"], indirect=True)
@pytest.mark.parametrize("pair", ["float32"], indirect=True)
def test_the_small_blocks_of_a_t4(pair, card):
    shape = shapes.shape_of(2, 1, 256, torch.float32, DEVICE)
    assert {blocks[:2] for blocks in (shape.narrow, shape.wide, shape.tile)} == {(16, 16)}
    assert compare(pair, [(21, range(100)), (1, range(100, 300)), (3, range(300, 340))], 1, 2, 256) == [3, 3, 0]


def tables_of(requests, most_rows=(4, 16, 32), processors=17, shares=True):
    """Return the tiles, the tasks, the rows to merge and the parts, without their spare room."""
    *tables, parts = tasks.make_tasks(*contexts_of(requests), most_rows, processors, shares)
    assert all(table.flat[0] < len(table) for table in tables)
    tiles, narrow, wide, merged = (table[1 : 1 + table.flat[0]].tolist() for table in tables)
    assert all(task[1] <= most_rows[0] for task in narrow) and all(task[1] <= most_rows[1] for task in wide)
    return tiles, narrow + wide, merged, parts


@pytest.mark.parametrize("seed", range(60))
def test_tiles_and_tasks_cover_each_context_once_within_their_bounds(seed):
    random = np.random.default_rng(seed)
    requests, processors = ragged(random, random.integers(1, 12)), int(random.choice([1, 17]))
    most_rows = [(1, 1, 1), (1, 3, 6), (4, 16, 16), (4, 16, 32), (16, 64, 128)][seed % 5]
    (tiles, found, merged, parts), (slots, starts, positions) = (
        tables_of(requests, most_rows, processors),
        contexts_of(requests),
    )
    assert parts[-1] <= tasks.most_parts(len(starts), most_rows[1], processors)
    assert [tile[3] for tile in tiles] == sorted((tile[3] for tile in tiles), reverse=True)
    for row, (start, position) in enumerate(zip(starts, positions, strict=True)):
        own = sorted((task for task in found if task[0] <= row < task[0] + task[1]), key=lambda task: task[5])
        assert [task[5] for task in own] == list(range(parts[row + 1] - parts[row]))
        reads = [slots[at + low : at + high] for _, _, at, low, high, _ in own]
        tiled = [slots[at : at + end - (a + rows - 1 - row)] for a, rows, at, end in tiles if a <= row < a + rows]
        assert (len(tiled), merged.count(row)) == ((0, 1) if own else (1, 0))
        assert list((tiled or [np.concatenate(reads)[: position + 1]])[0]) == list(slots[start : start + position + 1])


@pytest.mark.parametrize("shared", [0, 31, 32, 33, 500, 777, 999, 1000])
def test_a_shared_prefix_is_read_once_to_its_last_slot(shared):
    requests = [(1, [*range(shared), *range(2000 * number + shared, 2000 * number + 1001)]) for number in range(1, 17)]
    reads = [sum(high - low for *_, low, high, _ in tables_of(requests, shares=on)[1]) for on in (True, False)]
    assert reads == [16 * 1001 - 15 * shared * (shared >= 32), 16 * 1001]


def test_a_long_context_is_split_unless_its_tiles_fill_the_card():
    for rows in (1, 40):
        tiles, found, _, _ = tables_of([(rows, range(20_000))])
        assert not tiles and len(found) >= 2 * 17
    tiles, found, _, _ = tables_of([(2048, range(20_000))])
    assert len(tiles) == 2048 // 32 and not found


def test_the_arrays_that_a_graph_reads_depend_in_size_on_the_rows_alone(pair):
    batches = [[(64, range(64))], [(1, range(100 * n, 100 * n + 50)) for n in range(64)], [(3, range(5000))]]
    padded = [contexts_of(one, 64 - sum(rows for rows, _ in one)) for one in batches]
    assert len({tuple(one.shape for one in pair[0].attention_metadata(own, 8, 2, 64, True)[1:]) for own in padded}) == 1
