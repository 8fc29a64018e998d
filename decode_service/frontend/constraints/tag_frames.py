"""Lowers a structural tag to a frame, in which each schema, regex and grammar is a part that is compiled alone."""

import json
from collections.abc import Mapping, Sequence
from itertools import count

from decode_service.frontend.constraints import structural_tags as formats
from decode_service.frontend.constraints.schemas import parsed, schema_source
from decode_service.frontend.constraints.structural_tags import Format, OneToken, StructuralTag, Tag
from decode_service.frontend.errors import RequestError
from decode_service.frontend.request.bodies import MAX_TOOLS
from decode_service.frontend.tools.frames import spelling
from decode_service.grammars.store import Constraint
from guiderail_shared.grammar.frame import Frame, Reads, Step
from guiderail_shared.grammar.source import CompileOptions, Source, escape_surrogates
from guiderail_shared.tokens.vocabulary import Vocabulary

_MAX_STEPS, _MAX_CHARACTERS = 20_000, 1 << 20

Ends = tuple[str, ...]  # The texts that end the innermost tag. Free text inside it cannot hold one.


class TagFrame:
    """The frame of one structural tag, and its parts. Building it blocks.

    Each method adds steps from a node, never back to it, and returns the node that they reach.
    """

    def __init__(self, tag: StructuralTag, style: CompileOptions, vocabulary: Vocabulary) -> None:
        self.parts: dict[str, Constraint] = {}  # By their places in the request.
        self._tag, self._style, self._vocabulary = tag, style, vocabulary
        self._steps, self._nodes, self._characters = list[Step](), count(1), 0
        try:
            self._final = self._format(0, tag.root, tag.place, ())
        except RecursionError:
            raise RequestError(f"{tag.place} is past the limit on nesting", tag.place, code="invalid_grammar") from None

    def source(self, keys: Mapping[str, str]) -> Source:
        """The frame, given the snapshot key of each part."""
        steps = (step._replace(value=keys[step.value]) if step.reads is Reads.PART else step for step in self._steps)
        return Source(kind="frame", text=Frame(steps=tuple(steps), finals=(self._final,)).model_dump_json())

    def _format(self, node: int, form: Format, place: str, ends: Ends) -> int:
        match form:
            case formats.ConstString():
                return self._text(node, form.value, place)
            case formats.OneToken():
                return self._text(node, form, place)
            case formats.AnyText():
                return self._step(node, Reads.WITHOUT_ANY, json.dumps([*form.excludes, *ends]))
            case formats.Group(type="or"):
                elements = enumerate(form.elements)
                return self._join([self._format(node, one, f"{place}.elements.{at}", ends) for at, one in elements])
            case formats.Group():
                for index, element in enumerate(form.elements):
                    node = self._format(node, element, f"{place}.elements.{index}", ends)
                return node
            case formats.Loop() | formats.Repeat():
                return self._repeat(node, form, place, ends)
            case formats.Tag():
                return self._after_begin(self._text(node, form.begin, place), form, place)
            case formats.TagsWithSeparator():
                return self._separated(node, form, place)
            case formats.TriggeredTags():
                return self._triggered(node, form, place, ends)
            case formats.Dispatch():
                return self._dispatch(node, form, place, ends)
        return self._part(node, form, place)

    def _part(self, node: int, form: formats.Part, place: str) -> int:
        if place in self.parts:
            return self._step(node, Reads.PART, place)
        if len(self.parts) == MAX_TOOLS:
            raise self._too_large(f"{MAX_TOOLS} schemas, regexes and grammars")
        match form:
            case formats.JsonSchema():
                style = self._style.model_copy(update={"key_order": "any"} if form.any_order else {})
                self.parts[place] = Constraint(schema_source(place, parsed(place, form.json_schema)), style)
            case formats.Regex():
                self.parts[place] = Constraint(
                    Source(kind="regex", text=escape_surrogates(form.pattern)), CompileOptions()
                )
            case formats.Grammar():
                self.parts[place] = Constraint(
                    Source(kind="gbnf", text=escape_surrogates(form.grammar)), CompileOptions()
                )
        return self._step(node, Reads.PART, place)

    def _repeat(self, node: int, form: formats.Loop | formats.Repeat, place: str, ends: Ends) -> int:
        if isinstance(form, formats.Repeat):
            least, most = form.min, form.max
        else:
            least, most = int(form.type == "plus"), 1 if form.type == "optional" else -1
        if 0 <= most < least:
            raise RequestError(f"{place}: its min is greater than its max", place)
        exits, start = [node] if not least else [], node
        for number in range(1, 1 + (max(least, 1) if most < 0 else most)):
            node = self._format(start := self._join([node]), form.content, f"{place}.content", ends)
            exits += [node] if number >= least else []
        if most < 0:
            self._join([node], start)
        return self._join(exits)

    def _after_begin(self, node: int, tag: Tag, place: str) -> int:
        ends: Sequence[str | OneToken] = tag.end if isinstance(tag.end, list) else [tag.end]
        texts = (end if isinstance(end, str) else self._name(end, place) for end in ends)
        node = self._format(node, tag.content, f"{place}.content", tuple(filter(None, texts)))
        return self._join([self._text(node, end, place) for end in ends])

    def _separated(self, node: int, form: formats.TagsWithSeparator, place: str) -> int:
        start = self._join([node])
        end = self._join([self._format(start, tag, f"{place}.tags.{at}", ()) for at, tag in enumerate(form.tags)])
        if not form.stop_after_first:
            self._join([self._text(end, form.separator, place)], start)
        return self._join([end] if form.at_least_one else [node, end])

    def _triggered(self, node: int, form: formats.TriggeredTags, place: str, ends: Ends) -> int:
        """With `at_least_one`, the first tag comes at once."""
        marks, free = [*form.triggers, *form.excludes, *ends], self._join([] if form.at_least_one else [node])
        triggered, closed = {trigger: self._until(free, trigger, marks, place) for trigger in form.triggers}, []
        for index, tag in enumerate(form.tags):
            here, begin = f"{place}.{self._tag.list_name}.{index}", tag.begin
            triggers = [one for one in triggered if isinstance(begin, str) and begin.startswith(one)]
            if not isinstance(begin, str) or len(triggers) != 1:
                raise RequestError(f"{here}.begin must be a text that starts with exactly one of the triggers", here)
            at, unread = triggered[triggers[0]]
            begun = [self._text(at, unread + begin.removeprefix(triggers[0]), here)]
            begun += [self._text(node, begin, here)] if form.at_least_one else []
            closed.append(self._after_begin(self._join(begun), tag, here))
        return self._resume(free, closed, marks, loops=not form.stop_after_first)

    def _dispatch(self, node: int, form: formats.Dispatch, place: str, ends: Ends) -> int:
        marks, free, closed = [*(mark for mark, _ in form.rules), *form.excludes, *ends], self._join([node]), []
        for index, (mark, content) in enumerate(form.rules):
            begun = self._text(*self._until(free, mark, marks, place), place)
            closed.append(self._format(begun, content, f"{place}.rules.{index}.1", ends))
        return self._resume(free, closed, marks, loops=form.loop)

    def _until(self, node: int, mark: str, marks: Sequence[str], place: str) -> tuple[int, str]:
        """Free text up to a mark, and what is left to read of the mark. Free text never holds a special token."""
        if any(reads is Reads.TOKEN for reads, _ in self._spelling(mark, place)):
            return self._step(node, Reads.WITHOUT_ANY, json.dumps(marks)), mark
        return self._step(node, Reads.UNTIL_FIRST, json.dumps([mark, *marks])), ""

    def _resume(self, free: int, closed: list[int], marks: Sequence[str], *, loops: bool) -> int:
        """End free text, which either goes on after what it triggered or ends with that."""
        spoken = self._step(free, Reads.WITHOUT_ANY, json.dumps(marks))
        if loops:
            self._join(closed, free)
        return spoken if loops else self._join([spoken, *closed])

    def _text(self, node: int, text: str | OneToken, place: str) -> int:
        steps = self._spelling(text, place) if isinstance(text, str) else [(Reads.TOKEN, self._name(text, place))]
        for reads, value in steps or [(Reads.TEXT, "")]:
            node = self._step(node, reads, value)
        return node

    def _spelling(self, text: str, place: str) -> list[tuple[Reads, str]]:
        if escape_surrogates(text) != text:
            raise RequestError(f"{place} holds a lone surrogate, which is not text", place)
        steps = spelling(text, self._vocabulary)
        return [
            (reads, self._name(OneToken(token=one), place) if reads is Reads.TOKEN else one) for reads, one in steps
        ]

    def _name(self, form: OneToken, place: str) -> str:
        vocabulary = self._vocabulary
        name = vocabulary.names.get(form.token, "") if isinstance(form.token, int) else form.token
        if name not in vocabulary.named:
            raise RequestError(f"{place}: the model's tokenizer has no added token {form.token!r}", place)
        if vocabulary.named[name] in vocabulary.stop_tokens:
            raise RequestError(f"{place}: {name} ends a reply, so it cannot be part of a structural tag", place)
        return name

    def _join(self, nodes: Sequence[int], target: int | None = None) -> int:
        """Lead from each node to the target, or to a new node, reading nothing."""
        target = next(self._nodes) if target is None else target
        for node in nodes:
            self._step(node, Reads.TEXT, "", target)
        return target

    def _step(self, node: int, reads: Reads, value: str, target: int | None = None) -> int:
        self._steps.append(Step(node, reads, value, next(self._nodes) if target is None else target))
        self._characters += len(value)
        if len(self._steps) > _MAX_STEPS or self._characters > _MAX_CHARACTERS:
            raise self._too_large(f"{_MAX_STEPS:,} steps or {_MAX_CHARACTERS:,} characters, with repeats written out")
        return self._steps[-1].target

    def _too_large(self, limit: str) -> RequestError:
        return RequestError(f"the structural tag is past the limit of {limit}", self._tag.place, code="invalid_grammar")
