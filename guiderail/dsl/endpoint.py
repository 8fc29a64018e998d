"""Makes the calls to a server that programs need, and holds the default backend."""

from collections.abc import Iterator, Sequence
from itertools import dropwhile

from guiderail.client import URL, server_root
from guiderail.dsl.choices import Entries, mean_logprob
from guiderail.dsl.expressions import LOGPROB_OPTIONS
from guiderail.http import Http, Json

_BATCH = 128  # The most prompts that a server takes in one request.


class RuntimeEndpoint:
    """The server that a program runs against. Only its constructor and `flush_cache` are public."""

    def __init__(self, base_url: str = URL, api_key: str | None = None, *, timeout: float = 600) -> None:
        self._url, self._http = server_root(base_url), Http(api_key, timeout)

    def flush_cache(self) -> None:
        """Empty the server's prefix cache."""
        self._http.call("POST", f"{self._url}/flush_cache")

    def render(self, messages: Sequence[Json], *, is_answered: bool) -> str:
        """Render messages in the server's chat template.

        If `is_answered`, it ends where the assistant's text begins.
        """
        return str(self._post("tokenize", {"messages": messages, "add_generation_prompt": is_answered})["prompt"])

    def generate(self, text: str, options: Json, *, stream: bool) -> Iterator[Json]:
        """Continue a text. Yield one reply or a stream of them, each of which holds all of the new text so far."""
        outer = {name: options[name] for name in LOGPROB_OPTIONS if name in options}
        body = {"text": text, "sampling_params": options, "stream": stream, **outer}
        return self._http.events(f"{self._url}/generate", body) if stream else iter([self._post("generate", body)])

    def score(self, text: str, choices: Sequence[str], *, also_alone: bool = False) -> Json:
        """Score each choice's tokens after the text and, if asked, `also_alone`.

        A choice's tokens are those from the first that the text alone does not have, since the two may merge.
        """
        own = self._post("tokenize", {"prompt": text})["tokens"]
        if not own:
            raise ValueError("select needs some text before it, since a first token has no score")
        start, scored = max(len(own) - 2, 0), []
        for entries in self._score_prompts("text", [text + choice for choice in choices], start):
            new = dropwhile(lambda pair: own[pair[0] : pair[0] + 1] == [pair[1][1]], enumerate(entries, start))
            scored.append([entry for _, entry in new if entry[0] is not None])
        scores: Json = {"normalized_prompt_logprobs": list(map(mean_logprob, scored)), "input_token_logprobs": scored}
        if also_alone:
            alone = self._score_prompts("input_ids", [[entry[1] for entry in one] for one in scored if one], 0)
            scores["unconditional_token_logprobs"] = [next(alone) if one else [] for one in scored]
        return scores

    def _score_prompts(self, field: str, prompts: Sequence[str | list[int]], start: int) -> Iterator[Entries]:
        options = {"return_logprob": True, "return_text_in_logprobs": True, "logprob_start_len": start}
        for first in range(0, len(prompts), _BATCH):
            body = {field: prompts[first : first + _BATCH], "sampling_params": {"max_new_tokens": 0}, **options}
            for reply in self._http.call("POST", f"{self._url}/generate", json=body):
                yield reply["meta_info"]["input_token_logprobs"]

    def _post(self, route: str, body: Json) -> Json:
        reply: Json = self._http.call("POST", f"{self._url}/{route}", json=body)
        return reply


_default: RuntimeEndpoint | None = None


def set_default_backend(backend: RuntimeEndpoint) -> None:
    """Set the server for the programs that are run without `backend=`."""
    global _default
    _default = backend


def default_backend() -> RuntimeEndpoint:
    if _default is None:
        raise RuntimeError("there is no backend: call set_default_backend(RuntimeEndpoint(url)), or pass backend=")
    return _default
