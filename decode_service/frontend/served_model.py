"""The model that a decoder serves, with all that it takes to answer a request."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import NamedTuple

from decode_service.frontend.adapters import BASE_MODEL, Adapter, Adapters
from decode_service.frontend.constraints.output_constraints import OutputConstraints, compile_constraints
from decode_service.frontend.lanes import Lane
from decode_service.frontend.prompts.tokenizer import PromptTokenizer
from decode_service.frontend.request.bodies import Body
from decode_service.grammars.store import SnapshotCache
from decode_service.metrics.tally import Tally
from decode_service.processes.engine_client import EngineClient
from guiderail_shared.tokens.vocabulary import Vocabulary


class ServedModel(NamedTuple):
    """The parts that all requests of a process share: the tokenizer, the snapshots, the engine and the tally."""

    name: str
    vocabulary: Vocabulary
    tokenizer: PromptTokenizer
    snapshots: SnapshotCache
    engine: EngineClient
    tally: Tally
    adapters: Adapters
    sampling_defaults: Mapping[str, float] = {}  # By field name, for the fields that a request leaves out.
    aliases: Sequence[str] = ()  # Other names that a request may call the model by.

    def adapter_in(self, name: str | None) -> str | None:
        """Return the name of the adapter that a request's `model` asks for, unless that is the base model."""
        return None if name == self.name or name in self.aliases else name

    def use_adapter(self, name: str | None) -> AbstractAsyncContextManager[Adapter]:
        """Hold the adapter that a request's `model` asks for, which may be the base model."""
        adapter = self.adapter_in(name)
        return nullcontext(BASE_MODEL) if adapter is None else self.adapters.use(adapter)

    async def compile_constraints(self, body: Body, lane: Lane) -> OutputConstraints:
        call_format = self.tokenizer.template.call_format
        return await compile_constraints(body, self.snapshots, call_format, self.vocabulary, lane)

    def token_text(self, token: int) -> str:
        """Return a token's text as log-probabilities show it. A special token shows as its name."""
        return self.vocabulary.tokens[token].decode(errors="replace") or self.vocabulary.names.get(token, "")
