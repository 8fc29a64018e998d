"""Has the engine score the branches of option trees. The prefix cache computes what their prompts share only once."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice

from decode_service.engine.messages import EngineRequest, OutputToken, SamplingParams
from decode_service.frontend.scoring.option_tree import OptionTree, Probe
from decode_service.processes.engine_client import EngineClient

MOST_PROBES = 64  # Of one API request, at a time.

_ALTERNATIVES = 64
_CERTAIN = 1e9  # As a bias, which comes after the log-probabilities.


@dataclass
class Weighing:
    """A tree of options, and what they follow: the prompt of `request`, under its salt and its adapter."""

    request: EngineRequest
    tree: OptionTree
    cached_tokens: int | None = None  # Of the prompt, when it was first run.


async def weigh(engine: EngineClient, weighings: Sequence[Weighing]) -> None:
    """Score all the trees, in rounds, until each is within its tolerance."""
    # Under a group of their own, probes are not paused with the reply whose reader is waiting for them.
    group, due = next(engine.ids), deque(weighings)
    while due:
        probes, asked = list[tuple[Weighing, Probe]](), list[Weighing]()
        while due and (room := MOST_PROBES - len(probes)):
            if own := [(due[0], probe) for probe in islice(due[0].tree.probes(), room)]:
                probes += own
                asked.append(due[0])
            due.popleft()
        if probes:
            await _run(engine, group, probes)
        due.extendleft(asked)  # A few are finished before others begin, so that their prompts are still cached.


async def _run(engine: EngineClient, group: int, probes: Sequence[tuple[Weighing, Probe]]) -> None:
    requests = [_engine_request(one.request, probe, next(engine.ids), group) for one, probe in probes]
    pending = {
        request.id: (one, probe, list[OutputToken]()) for request, (one, probe) in zip(requests, probes, strict=True)
    }
    with engine.running(requests, lambda _load: None, is_urgent=False) as events:
        while pending:
            output = await events.get()
            weighing, probe, scored = pending[output.id]
            scored += output.tokens
            if output.finish:
                del pending[output.id]
                weighing.tree.observe(probe.tokens[: probe.start], scored)
                if weighing.cached_tokens is None:
                    weighing.cached_tokens = min(output.cached_tokens, len(weighing.request.prompt))


def _engine_request(base: EngineRequest, probe: Probe, request_id: int, group: int) -> EngineRequest:
    """Make the request that scores a probe. Its last token is the reply, so that the model need not run that one."""
    *leading, last = probe.tokens
    sampling = SamplingParams(max_tokens=1, temperature=0, logit_bias={last: _CERTAIN}, top_logprobs=_ALTERNATIVES)
    alone = EngineRequest(request_id, base.prompt + leading, sampling, scored_from=len(base.prompt) + probe.start)
    return replace(alone, group=group, cache_salt=base.cache_salt, caller=base.caller, adapter=base.adapter)
