"""Lowers a structural tag to a frame, in which each schema, regex and grammar is a part that is compiled alone."""

import json
from collections.abc import Mapping, Sequence
from itertools import count

from decode_service.frontend.constraints import structural_tags as formats
from decode_service.frontend.constraints.schemas import parsed, schema_source
from decode_service.frontend.constraints.structural_tags import Format, OneToken, StructuralTag, Tag
from decode_service.frontend.errors import RequestError
from decode_service.frontend.request.bodies import MAX_TOOLS
from decode_service.frontend.tools.frames import literal_steps
from decode_service.grammars.store import Constraint
from guiderail_shared.grammar.frame import Frame, Reads, Step
from guiderail_shared.grammar.source import CompileOptions, Source, escape_surrogates
from guiderail_shared.tokens.vocabulary import Vocabulary

_MAX_STEPS, _MAX_CHARACTERS = 20_000, 1 << 20

Ends = tuple[str, ...]  # The texts that end the innermost tag. Free text inside it cannot hold one.


class TagFrame:
    """The frame of one structural tag, and its parts. Building it blocks.

    Each `_add` method adds steps that lead from `node`, never back to it, and returns the node that they reach. `path`
    locates the format in the request.
    """

    def __init__(self, tag: StructuralTag, style: CompileOptions, vocabulary: Vocabulary) -> None:
        self.parts: dict[str, Constraint] = {}  # By their paths in the request.
        self._tag, self._style, self._vocabulary = tag, style, vocabulary
        self._steps, self._nodes, self._characters = list[Step](), count(1), 0
        try:
            self._final = self._add_format(0, tag.root, tag.path, ())
        except RecursionError:
            raise RequestError(f"{tag.path} is past the limit on nesting", tag.path, code="invalid_grammar") from None

    def source(self, keys: Mapping[str, str]) -> Source:
        """Return the frame as a source for the compiler, given the snapshot key of each part by its path."""
        steps = (step._replace(value=keys[step.value]) if step.reads is Reads.PART else step for step in self._steps)
        return Source(kind="frame", text=Frame(steps=tuple(steps), finals=(self._final,)).model_dump_json())

    def _add_format(self, node: int, format_: Format, path: str, ends: Ends) -> int:
        match format_:
            case formats.ConstString():
                return self._add_literal(node, format_.value, path)
            case formats.OneToken():
                return self._add_literal(node, format_, path)
            case formats.AnyText():
                return self._add_step(node, Reads.WITHOUT_ANY, json.dumps([*format_.excludes, *ends]))
            case formats.Group(type="or"):
                elements = enumerate(format_.elements)
                return self._join([self._add_format(node, one, f"{path}.elements.{at}", ends) for at, one in elements])
            case formats.Group():
                for index, element in enumerate(format_.elements):
                    node = self._add_format(node, element, f"{path}.elements.{index}", ends)
                return node
            case formats.Loop() | formats.Repeat():
                return self._add_repeat(node, format_, path, ends)
            case formats.Tag():
                return self._add_content_and_end(self._add_literal(node, format_.begin, path), format_, path)
            case formats.TagsWithSeparator():
                return self._add_separated(node, format_, path)
            case formats.TriggeredTags():
                return self._add_triggered(node, format_, path, ends)
            case formats.Dispatch():
                return self._add_dispatch(node, format_, path, ends)
        return self._add_part(node, format_, path)

    def _add_part(self, node: int, format_: formats.Part, path: str) -> int:
        if path in self.parts:
            return self._add_step(node, Reads.PART, path)
        if len(self.parts) == MAX_TOOLS:
            raise self._too_large(f"{MAX_TOOLS} schemas, regexes and grammars")
        match format_:
            case formats.JsonSchema():
                style = self._style.model_copy(update={"key_order": "any"} if format_.any_order else {})
                self.parts[path] = Constraint(schema_source(path, parsed(path, format_.json_schema)), style)
            case formats.Regex():
                self.parts[path] = Constraint(
                    Source(kind="regex", text=escape_surrogates(format_.pattern)), CompileOptions()
                )
            case formats.Grammar():
                self.parts[path] = Constraint(
                    Source(kind="gbnf", text=escape_surrogates(format_.grammar)), CompileOptions()
                )
        return self._add_step(node, Reads.PART, path)

    def _add_repeat(self, node: int, format_: formats.Loop | formats.Repeat, path: str, ends: Ends) -> int:
        if isinstance(format_, formats.Repeat):
            min_count, max_count = format_.min, format_.max
        else:
            min_count, max_count = int(format_.type == "plus"), 1 if format_.type == "optional" else -1
        if 0 <= max_count < min_count:
            raise RequestError(f"{path}: its min is greater than its max", path)
        exits, start = [node] if not min_count else [], node
        for number in range(1, 1 + (max(min_count, 1) if max_count < 0 else max_count)):
            node = self._add_format(start := self._join([node]), format_.content, f"{path}.content", ends)
            exits += [node] if number >= min_count else []
        if max_count < 0:
            self._join([node], start)
        return self._join(exits)

    def _add_content_and_end(self, node: int, tag: Tag, path: str) -> int:
        ends: Sequence[str | OneToken] = tag.end if isinstance(tag.end, list) else [tag.end]
        texts = (end if isinstance(end, str) else self._token_name(end, path) for end in ends)
        node = self._add_format(node, tag.content, f"{path}.content", tuple(filter(None, texts)))
        return self._join([self._add_literal(node, end, path) for end in ends])

    def _add_separated(self, node: int, format_: formats.TagsWithSeparator, path: str) -> int:
        start = self._join([node])
        end = self._join([self._add_format(start, tag, f"{path}.tags.{at}", ()) for at, tag in enumerate(format_.tags)])
        if not format_.stop_after_first:
            self._join([self._add_literal(end, format_.separator, path)], start)
        return self._join([end] if format_.at_least_one else [node, end])

    def _add_triggered(self, node: int, format_: formats.TriggeredTags, path: str, ends: Ends) -> int:
        """Add free text in which each trigger begins a tag. With `at_least_one`, the first tag comes at once."""
        marks, free = [*format_.triggers, *format_.excludes, *ends], self._join([] if format_.at_least_one else [node])
        triggered, closed = (
            {trigger: self._add_text_until(free, trigger, marks, path) for trigger in format_.triggers},
            [],
        )
        for index, tag in enumerate(format_.tags):
            tag_path, begin = f"{path}.{self._tag.list_name}.{index}", tag.begin
            triggers = [one for one in triggered if isinstance(begin, str) and begin.startswith(one)]
            if not isinstance(begin, str) or len(triggers) != 1:
                raise RequestError(
                    f"{tag_path}.begin must be a text that starts with exactly one of the triggers", tag_path
                )
            at, unread = triggered[triggers[0]]
            begun = [self._add_literal(at, unread + begin.removeprefix(triggers[0]), tag_path)]
            begun += [self._add_literal(node, begin, tag_path)] if format_.at_least_one else []
            closed.append(self._add_content_and_end(self._join(begun), tag, tag_path))
        return self._end_free_text(free, closed, marks, loops=not format_.stop_after_first)

    def _add_dispatch(self, node: int, format_: formats.Dispatch, path: str, ends: Ends) -> int:
        marks, free, closed = [*(mark for mark, _ in format_.rules), *format_.excludes, *ends], self._join([node]), []
        for index, (mark, content) in enumerate(format_.rules):
            begun = self._add_literal(*self._add_text_until(free, mark, marks, path), path)
            closed.append(self._add_format(begun, content, f"{path}.rules.{index}.1", ends))
        return self._end_free_text(free, closed, marks, loops=format_.loop)

    def _add_text_until(self, node: int, mark: str, marks: Sequence[str], path: str) -> tuple[int, str]:
        """Add free text up to a mark. Return the node reached, and what is left to read of the mark.

        Free text never holds a special token, so a mark with one is left whole.
        """
        if any(reads is Reads.TOKEN for reads, _ in self._literal_steps(mark, path)):
            return self._add_step(node, Reads.WITHOUT_ANY, json.dumps(marks)), mark
        return self._add_step(node, Reads.UNTIL_FIRST, json.dumps([mark, *marks])), ""

    def _end_free_text(self, free: int, closed: list[int], marks: Sequence[str], *, loops: bool) -> int:
        """Add the end of free text, which either resumes after what it triggered or ends with that."""
        after_text = self._add_step(free, Reads.WITHOUT_ANY, json.dumps(marks))
        if loops:
            self._join(closed, free)
        return after_text if loops else self._join([after_text, *closed])

    def _add_literal(self, node: int, text: str | OneToken, path: str) -> int:
        steps = (
            self._literal_steps(text, path) if isinstance(text, str) else [(Reads.TOKEN, self._token_name(text, path))]
        )
        for reads, value in steps or [(Reads.TEXT, "")]:
            node = self._add_step(node, reads, value)
        return node

    def _literal_steps(self, text: str, path: str) -> list[tuple[Reads, str]]:
        if escape_surrogates(text) != text:
            raise RequestError(f"{path} holds a lone surrogate, which is not text", path)
        steps = literal_steps(text, self._vocabulary)
        return [
            (reads, self._token_name(OneToken(token=one), path) if reads is Reads.TOKEN else one)
            for reads, one in steps
        ]

    def _token_name(self, format_: OneToken, path: str) -> str:
        """Return the name of an added token, given by its name or id. Refuse an unknown token or a stop token."""
        vocabulary = self._vocabulary
        name = vocabulary.names.get(format_.token, "") if isinstance(format_.token, int) else format_.token
        if name not in vocabulary.named:
            raise RequestError(f"{path}: the model's tokenizer has no added token {format_.token!r}", path)
        if vocabulary.named[name] in vocabulary.stop_tokens:
            raise RequestError(f"{path}: {name} ends a reply, so it cannot be part of a structural tag", path)
        return name

    def _join(self, nodes: Sequence[int], target: int | None = None) -> int:
        """Add an empty step from each node to the target, or to a new node, and return that."""
        target = next(self._nodes) if target is None else target
        for node in nodes:
            self._add_step(node, Reads.TEXT, "", target)
        return target

    def _add_step(self, node: int, reads: Reads, value: str, target: int | None = None) -> int:
        self._steps.append(Step(node, reads, value, next(self._nodes) if target is None else target))
        self._characters += len(value)
        if len(self._steps) > _MAX_STEPS or self._characters > _MAX_CHARACTERS:
            raise self._too_large(f"{_MAX_STEPS:,} steps or {_MAX_CHARACTERS:,} characters, with repeats written out")
        return self._steps[-1].target

    def _too_large(self, limit: str) -> RequestError:
        return RequestError(f"the structural tag is past the limit of {limit}", self._tag.path, code="invalid_grammar")
