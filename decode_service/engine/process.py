"""The program that the engine's process runs: load the model, then step for as long as there is work."""

import gc

import numpy as np

from decode_service.engine.client import Setup
from decode_service.engine.engine import Engine
from decode_service.engine.grammar import plain_encoder
from decode_service.engine.messages import Abort, Plan, Request, Sampling
from decode_service.model.loading import free_rows, load_model
from shared.automaton import ACCEPTS, TICKS, Automaton
from shared.bounds import UNBOUNDED, Bounds
from shared.child import Parent
from shared.grammar import Edge, Lexeme, Rule
from shared.serving import StartupError
from shared.snapshot import Snapshot


def main() -> None:
    parent = Parent()
    setup: Setup = parent.inbox.get()
    checkpoint, vocabulary, capacity, mechanisms, tokenizer = setup
    try:
        model = load_model(checkpoint, len(vocabulary), capacity.slots, shares_attention=mechanisms.shared_attention)
    except StartupError as error:
        parent.send(error)
        return
    engine = Engine(
        model,
        vocabulary,
        capacity,
        encode=plain_encoder(tokenizer) if mechanisms.jump_forward else None,
        free_rows=free_rows(model, capacity.context) if mechanisms.drafts else 0,
        shares_prefixes=mechanisms.prefix_caching,
    )
    _warm_up(engine)
    gc.freeze()  # Otherwise each full collection would stall a step to walk through torch and transformers.
    parent.send(model.kind.__name__)
    while True:
        messages = [parent.inbox.get()] if engine.is_idle else []
        messages += (parent.inbox.get() for _ in range(parent.inbox.qsize()))
        for message in messages:
            if isinstance(message, Abort):
                engine.remove(message.id)
            else:
                for request in message:
                    engine.add(request)
        parent.send(engine.step())


def _warm_up(engine: Engine) -> None:
    """Load every kernel now, with a reply that has to be closed: a counted printable text, and then a distinct one."""
    printable = Automaton.from_arcs([[(0x20, 0x7E, 1)]] * 2, [0, ACCEPTS | TICKS])
    counted = Lexeme(printable, Bounds(0, UNBOUNDED, np.array([[1, 0]], np.int32), 0))
    edges = (Edge(counted, 1),), (Edge(Lexeme(printable, taken=frozenset({b"00"})), 2),), ()
    snapshot = Snapshot((Rule(edges, frozenset({2})),), shortest=(), costs=(2,))
    plan = Plan("warm-up", snapshot.to_bytes())
    engine.add(Request(-1, [0], Sampling(max_tokens=1), plan, cache_salt="\0", closes=True))
    while not engine.is_idle:
        engine.step()


if __name__ == "__main__":
    main()
