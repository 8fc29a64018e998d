"""Gets the snapshot of a constraint as a request states it: one grammar, a text in either dialect of Lark, or a tag."""

import asyncio

from cachetools import LRUCache

from decode_service.frontend.constraints.stated import StatedConstraint
from decode_service.frontend.constraints.structural_tags import StructuralTag
from decode_service.frontend.constraints.tag_frames import TagFrame
from decode_service.frontend.errors import RequestError
from decode_service.grammars.link import RefusedError
from decode_service.grammars.store import Constraint, ResolvedGrammar, SnapshotStore
from guiderail_shared.grammar.source import CompileOptions, Kind, Source
from guiderail_shared.tokens.vocabulary import Vocabulary

_DIALECTS = {"lark": "Lark", "guidance": "llguidance's Lark"}
# The digests of texts that only their fallback reads. Refusals are not cached, so these would always need the compiler.
_FELL_BACK = LRUCache[str, bool](4_096)


async def compile_stated(asked: StatedConstraint, snapshots: SnapshotStore, vocabulary: Vocabulary) -> ResolvedGrammar:
    grammar = asked.grammar
    if isinstance(grammar, StructuralTag):
        return await _compile_tag(await asyncio.to_thread(TagFrame, grammar, asked.options, vocabulary), snapshots)
    if isinstance(grammar, Source) and asked.fallback:
        return await _compile_either(grammar, asked.fallback, asked.options, snapshots)
    return await snapshots.get(Constraint(grammar, asked.options))


async def _compile_either(
    source: Source, fallback: Kind, options: CompileOptions, snapshots: SnapshotStore
) -> ResolvedGrammar:
    digest, other = source.digest({}), Constraint(Source(kind=fallback, text=source.text), options)
    if _FELL_BACK.get(digest):
        return await snapshots.get(other)
    try:
        return await snapshots.get(Constraint(source, options))
    except RefusedError as error:
        if error.reason != "invalid_grammar":
            raise
        first = str(error)
    try:
        enforced = await snapshots.get(other)
    except RefusedError as error:
        if error.reason != "invalid_grammar" or str(error) == first:
            raise
        both = f"as {_DIALECTS[source.kind]}: {first}\nAs {_DIALECTS[fallback]}: {error}"
        raise RefusedError(error.reason, both) from None
    _FELL_BACK[digest] = True
    return enforced


async def _compile_tag(tag: TagFrame, snapshots: SnapshotStore) -> ResolvedGrammar:
    parts: dict[str, ResolvedGrammar] = {}
    for place, constraint in tag.parts.items():  # One at a time, so as to take no more than one compile worker.
        try:
            parts[place] = await snapshots.get(constraint)
        except RefusedError as error:
            raise RequestError.of_refusal(error, f"{place}: ", place) from None
    source = await asyncio.to_thread(tag.source, {place: part.snapshot.key for place, part in parts.items()})
    whole = await snapshots.get(Constraint(source, CompileOptions(), tuple(part.snapshot for part in parts.values())))
    warnings = tuple(f"{place}: {text}" for place, part in parts.items() for text in part.preface.warnings)
    return whole._replace(preface=whole.preface._replace(warnings=warnings))
