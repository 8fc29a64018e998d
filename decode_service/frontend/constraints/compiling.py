"""Gets the snapshot of a constraint as a request states it: one grammar, a text in either dialect of Lark, or a tag."""

import asyncio

from cachetools import LRUCache

from decode_service.frontend.constraints.stated import StatedConstraint
from decode_service.frontend.constraints.structural_tags import StructuralTag
from decode_service.frontend.constraints.tag_frames import TagFrame
from decode_service.frontend.errors import RequestError
from decode_service.grammars.link import RefusedError
from decode_service.grammars.store import Constraint, ResolvedGrammar, SnapshotCache
from guiderail_shared.grammar.source import CompileOptions, Kind, Source
from guiderail_shared.tokens.vocabulary import Vocabulary

_DIALECTS = {"lark": "Lark", "guidance": "llguidance's Lark"}
# The digests of texts that only their fallback reads. Refusals are not cached, so these would always need the compiler.
_FELL_BACK = LRUCache[str, bool](4_096)


async def compile_stated(stated: StatedConstraint, snapshots: SnapshotCache, vocabulary: Vocabulary) -> ResolvedGrammar:
    """Get the snapshot that enforces a constraint. Raises `RefusedError` or `RequestError` if there is none."""
    grammar = stated.grammar
    if isinstance(grammar, StructuralTag):
        return await _compile_tag(await asyncio.to_thread(TagFrame, grammar, stated.options, vocabulary), snapshots)
    if isinstance(grammar, Source) and stated.fallback:
        return await _compile_with_fallback(grammar, stated.fallback, stated.options, snapshots)
    return await snapshots.get(Constraint(grammar, stated.options))


async def _compile_with_fallback(
    source: Source, fallback: Kind, options: CompileOptions, snapshots: SnapshotCache
) -> ResolvedGrammar:
    """Compile a text in its own dialect of Lark or, if it is invalid there, in the other."""
    digest, other = source.digest({}), Constraint(Source(kind=fallback, text=source.text), options)
    if _FELL_BACK.get(digest):
        return await snapshots.get(other)
    try:
        return await snapshots.get(Constraint(source, options))
    except RefusedError as error:
        if error.reason != "invalid_grammar":
            raise
        first_error = str(error)
    try:
        resolved = await snapshots.get(other)
    except RefusedError as error:
        if error.reason != "invalid_grammar" or str(error) == first_error:
            raise
        both = f"as {_DIALECTS[source.kind]}: {first_error}\nAs {_DIALECTS[fallback]}: {error}"
        raise RefusedError(error.reason, both) from None
    _FELL_BACK[digest] = True
    return resolved


async def _compile_tag(tag_frame: TagFrame, snapshots: SnapshotCache) -> ResolvedGrammar:
    """Compile each part of a structural tag, and then the frame that joins them."""
    parts: dict[str, ResolvedGrammar] = {}
    for path, constraint in tag_frame.parts.items():  # One at a time, so as to take no more than one compile worker.
        try:
            parts[path] = await snapshots.get(constraint)
        except RefusedError as error:
            raise RequestError.of_refusal(error, f"{path}: ", path) from None
    source = await asyncio.to_thread(tag_frame.source, {path: part.snapshot.key for path, part in parts.items()})
    joined = await snapshots.get(Constraint(source, CompileOptions(), tuple(part.snapshot for part in parts.values())))
    warnings = tuple(f"{path}: {text}" for path, part in parts.items() for text in part.preface.warnings)
    return joined._replace(preface=joined.preface._replace(warnings=warnings))
