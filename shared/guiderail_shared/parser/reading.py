"""The parser's scanner: runs text through the lexemes being read, and asks what follows wherever one can end."""

from guiderail_shared.grammar.automaton import ACCEPTS, DEAD, TICKS
from guiderail_shared.grammar.multiples import Multiples
from guiderail_shared.parser.distinct import SPENT
from guiderail_shared.parser.earley import EarleyItem, EarleyRow, Ending, Parser, Thread

MID_LEXEME = EarleyRow()
_FEW_THREADS = 8  # So many cost less to follow than to compare.


def read_text(parser: Parser, threads: tuple[Thread, ...], text: bytes) -> tuple[tuple[Thread, ...], EarleyRow]:
    """Read a text that is not empty. Return the threads after it, and the parser's row.

    The row is `MID_LEXEME` unless a lexeme ends where the text does.
    """
    going: list[Thread] = []
    endings: dict[int, dict[Ending, None]] = {}  # By the count of bytes that are left.
    while True:
        first = 1 << text[0]
        for thread in threads:
            if thread[1] or thread[0].first_bytes & first:
                _run(thread, text, going, endings)
        if len(going) > _FEW_THREADS:
            going = _drop_dominated(parser, going)
        if not endings:
            return tuple(dict.fromkeys(going) if len(going) > 1 else going), MID_LEXEME
        left = max(endings)
        row = parser.after(endings.pop(left))
        if not left:
            return tuple(dict.fromkeys((*going, *row.threads))) if going else row.threads, row
        threads, text = row.threads, text[-left:]


def forced_text(
    parser: Parser, threads: tuple[Thread, ...], row: EarleyRow, most: int, *, ends_strings: bool = True
) -> bytes:
    """Return up to `most` bytes with which every completion starts.

    Unless `ends_strings` is set, the text stops before what may end a string: a quote that is not part of a literal, or
    the closing tag of a raw one.
    """
    text = b""
    while len(text) < most and not row.complete and not row.specials and (piece := _only_byte(threads)):
        item, state, _, _ = threads[0]
        if not ends_strings and any(_may_end_string(thread, piece) for thread in threads):
            break
        if len(threads) == 1 and _is_literal(item):
            piece = item.lexeme.automaton.forced(state, most - len(text))
        threads, row = read_text(parser, threads, piece)
        text += piece
    return text


def _may_end_string(thread: Thread, byte: bytes) -> bool:
    automaton, state = thread[0].lexeme.automaton, thread[1]
    if byte == b"<" and not state:
        # A tag is read with the whitespace after it. It is a literal only up to a special token, or as Gemma's quote.
        return automaton.forced(0, 6) in (b"</", b'<|"|>') if automaton.is_tree else automaton.forced(0, 2) == b"</"
    return (byte == b'"' or (byte == b"'" and automaton.ends_with(state, byte[0]))) and not automaton.is_tree


def _is_literal(item: EarleyItem) -> bool:
    """Tell whether an item reads a set of literals, and nothing outside its automaton limits it."""
    lexeme = item.lexeme
    return lexeme.automaton.is_tree and lexeme.length is None and item.bans is None and lexeme.multiples is None


def _drop_dominated(parser: Parser, threads: list[Thread]) -> list[Thread]:
    """Drop each thread that another covers: one that is alike but has counted less, and yet enough.

    Where a text can be shared among repeats in many ways, as in `(\\w+ ?){1,500}`, this keeps a few of those ways.
    """
    kept: dict[object, list[tuple[int, Thread]]] = {}
    for thread in sorted(threads, key=lambda thread: (thread[0].position[3].ticks, thread[2])):
        item, state, length, read = thread
        index, node, origin, (ticks, marks, texts) = item.position
        count, bounds = parser.rules[index].count, item.lexeme.length
        counted = min(ticks, count.least if count else 0), min(length, bounds.least if bounds else 0)
        alike = kept.setdefault((item.lexeme, state, read, index, node, origin, marks, texts, counted), [])
        if not alike or length < alike[-1][0]:
            alike.append((length, thread))
    survivors = {thread for alike in kept.values() for _, thread in alike}
    return [thread for thread in threads if thread in survivors]


def _only_byte(threads: tuple[Thread, ...]) -> bytes:
    """Return the one byte that the threads can read next, or no bytes if there is a choice."""
    bits = 0
    for item, state, length, _ in threads:
        automaton, bounds = item.lexeme.automaton, item.lexeme.length
        if bounds is None or (bounds.is_safe(length) and bounds.is_safe(length + 1)):
            bits |= automaton.next_bytes(state)
        else:
            for low, high, target in automaton.arcs(state):
                if bounds.admits(length + bool(automaton.flags[target] & TICKS), target):
                    bits |= (2 << high) - (1 << low)
                    if bits.bit_count() > 1:
                        break
        if bits.bit_count() > 1:
            return b""
    return bytes((bits.bit_length() - 1,)) if bits else b""


def _run(thread: Thread, text: bytes, going: list[Thread], endings: dict[int, dict[Ending, None]]) -> None:
    """Note each point of the text at which the thread can end, and keep the thread if it can go on after all of it."""
    item, state, length, read = thread
    if item.lexeme.multiples:
        _run_multiple(thread, item.lexeme.multiples, text, going, endings)
        return
    automaton, bounds, banned = item.lexeme.automaton, item.lexeme.length, item.bans
    step, flags, left = automaton.step, automaton.flags, len(text)
    for byte in text:
        state, left, ban = step(state, byte), left - 1, None
        if state == DEAD:
            return
        if bounds is not None and flags[state] & TICKS:
            length = bounds.increment(length)
        if banned is not None:
            read += bytes((byte,))
            if (ban := banned.kinds.get(read)) == SPENT:
                return
        if flags[state] & ACCEPTS and not ban and (bounds is None or bounds.least <= length <= bounds.most):
            endings.setdefault(left, {})[item, read] = None
    if automaton.continues(state) and (bounds is None or bounds.admits(length, state)):
        going.append((item, state, length, read))


def _run_multiple(
    thread: Thread, multiples: Multiples, text: bytes, going: list[Thread], endings: dict[int, dict[Ending, None]]
) -> None:
    """Do as `_run` does, for a number that must be a multiple."""
    item, state, length, read = thread
    for count, byte in enumerate(text, 1):
        if (state := item.lexeme.automaton.step(state, byte)) == DEAD:
            return
        if multiples.accepts(read + text[:count]):
            endings.setdefault(len(text) - count, {})[item, b""] = None
    if any(multiples.endings(read + text)):
        going.append((item, state, length, read + text))
