"""A decoder's front end and a compiler in this process, for one chat template and a tokenizer of single bytes."""

import asyncio
from collections.abc import Iterable, Sequence
from itertools import count
from types import SimpleNamespace
from typing import Any, cast

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from compiler_service import GrammarError
from compiler_service.compile.jobs import CompileJob, run_job
from decode_service.engine.messages import (
    FinishReason,
    KeyedSnapshot,
    OutputToken,
    ReplyPart,
    RequestOutput,
    TokenOrigin,
)
from decode_service.frontend.adapters import BASE_MODEL
from decode_service.frontend.lanes import Lane, ThreadLane
from decode_service.frontend.output.choice import ChoiceBuilder, ChoiceDelta
from decode_service.frontend.preparation import GenerationRequest, prepare
from decode_service.frontend.prompts.chat_template import NO_OPTIONS, TemplateOptions
from decode_service.frontend.prompts.tokenizer import PromptTokenizer
from decode_service.frontend.request.bodies import ChatBody
from decode_service.frontend.served_model import ServedModel
from decode_service.grammars.link import RefusedError
from decode_service.grammars.store import SnapshotCache
from guiderail_shared import Matcher, Snapshot, Vocabulary
from guiderail_shared.grammar.source import SERVED, Source
from guiderail_shared.link import wire

_CONTEXT = 1 << 16
_LANE = Lane(ThreadLane(1), 0)


def tokenizer_for(template: str, control: Iterable[str], text: Iterable[str] = ()) -> Any:
    """Make a tokenizer of single bytes, with added tokens that are special (`control`) and that are not (`text`)."""
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({piece: token for token, piece in enumerate(pieces)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(["<begin>", "<end>", *control])
    backend.add_tokens(list(text))
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<begin>", eos_token="<end>", chat_template=template
    )


class LocalFrontend:
    """Prepares chat requests and reads their replies as a server does. `stops` name tokens that end a reply."""

    def __init__(self, tokenizer: Any, stops: Iterable[str] = (), options: TemplateOptions = NO_OPTIONS) -> None:
        added = tokenizer.get_added_vocab()
        self.tokenizer = tokenizer
        self.vocabulary = Vocabulary.from_tokenizer(tokenizer, [added[name] for name in stops if name in added])
        prompts = PromptTokenizer(tokenizer, self.vocabulary, _CONTEXT, options)
        self.template, absent = prompts.template, cast(Any, None)
        snapshots = SnapshotCache(absent, self._compile, self.vocabulary.fingerprint, lambda _: None, 1 << 26, SERVED)
        engine = cast(Any, SimpleNamespace(ids=count()))
        self._model = ServedModel("local", self.vocabulary, prompts, snapshots, engine, absent, absent)

    def prepare(self, fields: dict[str, Any]) -> ChoiceBuilder:
        """Return the builder of a request's first choice, which has its `engine_request`."""
        body = ChatBody.of(fields)
        request = GenerationRequest(body, body, body.max_tokens)
        return asyncio.run(prepare(self._model, [request], "", "", BASE_MODEL, _LANE))[0]

    def prompt(self, fields: dict[str, Any]) -> str:
        return str(self.tokenizer.decode(self.prepare(fields).engine_request.prompt))

    def matcher(self, builder: ChoiceBuilder) -> Matcher:
        assert builder.engine_request.snapshot
        return Matcher(Snapshot.from_bytes(builder.engine_request.snapshot.data), self.vocabulary)

    def encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False))

    async def _compile(self, key: str, question: wire.Compile) -> KeyedSnapshot:
        source, vocabulary = cast(Source, question.grammar), self.vocabulary.to_bytes()
        try:
            job = CompileJob(source, question.options, vocabulary=vocabulary, parts=question.parts)
            return KeyedSnapshot(key, run_job(job).snapshot)
        except GrammarError as error:
            raise RefusedError("invalid_grammar", str(error)) from None


def read(builder: ChoiceBuilder, tokens: Sequence[int]) -> ChoiceDelta:
    """Return the choice that a server makes of a whole reply with no thought."""
    sampled = [OutputToken(token, TokenOrigin.SAMPLED, ReplyPart.STRUCTURE) for token in tokens]
    return asyncio.run(builder.advance(RequestOutput(0, sampled, 0, FinishReason.STOP, False)))
