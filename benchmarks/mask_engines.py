"""Three grammar engines behind one interface, each on one thread, with flexible whitespace and open objects."""

import json
from collections.abc import Callable
from typing import Any, Protocol

from benchmarks.maskbench import Llama3
from compiler_service import GrammarError, compile_grammar
from guiderail_shared import Matcher, Snapshot

Step = Callable[[int], bool]  # Computes the mask, and accepts the token if the mask allows it.


class RefusedError(Exception):
    pass


class Engine(Protocol):
    def compile(self, schema: Any) -> Callable[[], Step]:
        """Compile and compute the first mask. What is returned starts a matcher."""


class Guiderail:
    def __init__(self, tokenizer: Llama3, **options: Any) -> None:
        self._vocabulary = tokenizer.vocabulary
        self._options = options

    def compile(self, schema: Any) -> Callable[[], Step]:
        try:
            data = compile_grammar(schema, vocabulary=self._vocabulary, **self._options).to_bytes()
        except GrammarError as error:
            raise RefusedError from error
        snapshot = Snapshot.from_bytes(data)
        Matcher(snapshot, self._vocabulary).mask()

        def start() -> Step:
            matcher = Matcher(snapshot, self._vocabulary)

            def step(token: int) -> bool:
                if allowed := matcher.mask().item(token >> 5) >> (token & 31) & 1:
                    matcher.accept(token)
                return bool(allowed)

            return step

        return start


class Llguidance:
    def __init__(self, tokenizer: Llama3) -> None:
        import llguidance.numpy
        import llguidance.tiktoken

        self._matcher = llguidance.LLMatcher
        self._tokenizer = llguidance.tiktoken.lltokenizer_from_encoding(tokenizer.encoding, eos_token=tokenizer.end)
        self._bits = llguidance.numpy.allocate_token_bitmask(1, len(tokenizer.tokens))[0]

    def compile(self, schema: Any) -> Callable[[], Step]:
        bits, address, size = self._bits, self._bits.ctypes.data, self._bits.nbytes
        try:
            grammar = self._matcher.grammar_from_json_schema(json.dumps(schema))
        except ValueError as error:
            raise RefusedError from error
        first = self._matcher(self._tokenizer, grammar, log_level=0)
        first.unsafe_compute_mask_ptr(address, size)
        if first.is_error():
            raise RefusedError

        def start() -> Step:
            first.reset()  # It keeps the lexer states that it has built.

            def step(token: int) -> bool:
                first.unsafe_compute_mask_ptr(address, size)
                return bool(bits.item(token >> 5) >> (token & 31) & 1 and first.consume_token(token))

            return step

        return start


class Xgrammar:
    def __init__(self, tokenizer: Llama3, *, dynamic: bool) -> None:
        import xgrammar

        self._library = xgrammar
        info = xgrammar.TokenizerInfo(tokenizer.tokens, stop_token_ids=[tokenizer.end])
        self._compiler = xgrammar.GrammarCompiler(info, max_threads=1, enable_dynamic_compilation=dynamic)
        self._mask = xgrammar.allocate_token_bitmask(1, len(tokenizer.tokens))

    def compile(self, schema: Any) -> Callable[[], Step]:
        mask, bits = self._mask, self._mask.numpy()[0]
        try:
            grammar = self._compiler.compile_json_schema(json.dumps(schema), any_whitespace=True, strict_mode=False)
        except RuntimeError as error:
            raise RefusedError from error
        self._library.GrammarMatcher(grammar).fill_next_token_bitmask(mask)

        def start() -> Step:
            matcher = self._library.GrammarMatcher(grammar)

            def step(token: int) -> bool:
                matcher.fill_next_token_bitmask(mask)
                return bool(bits.item(token >> 5) >> (token & 31) & 1 and matcher.accept_token(token))

            return step

        return start


ENGINES: dict[str, Callable[[Llama3], Engine]] = {
    "llguidance": Llguidance,
    "guiderail": Guiderail,
    "guiderail-any-order": lambda tokenizer: Guiderail(tokenizer, key_order="any"),
    "xgrammar": lambda tokenizer: Xgrammar(tokenizer, dynamic=False),
    "xgrammar-dynamic": lambda tokenizer: Xgrammar(tokenizer, dynamic=True),
}
