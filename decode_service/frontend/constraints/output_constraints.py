"""All that holds a reply to a shape: its constraint and its tools, compiled apart and then joined."""

import asyncio
import json
from collections import Counter
from typing import NamedTuple

from decode_service.engine.messages import Mode
from decode_service.frontend.constraints.compiling import compile_stated
from decode_service.frontend.constraints.schemas import object_source, schema_source
from decode_service.frontend.constraints.stated import StatedConstraint, constraint_of, style_of
from decode_service.frontend.errors import RequestError
from decode_service.frontend.request.bodies import Body, ChatBody
from decode_service.frontend.request.parsing import Json
from decode_service.frontend.request.tools import Custom, Function, Tool, ToolChoice, ToolPolicy
from decode_service.frontend.tools import frames
from decode_service.frontend.tools.call_format import CallFormat
from decode_service.grammars.link import RefusedError
from decode_service.grammars.store import Constraint, ResolvedGrammar, SnapshotStore
from guiderail_shared.grammar.frame import Reads
from guiderail_shared.grammar.source import CompileOptions, Source, escape_surrogates
from guiderail_shared.tokens.vocabulary import Vocabulary


class CompiledTools(NamedTuple):
    form: CallFormat
    demand: ToolPolicy
    functions: list[Json]  # As the model is shown them.
    custom: frozenset[str]
    warnings: tuple[str, ...]
    outlines: dict[str, str]  # Of each tool's arguments, by its name.


class OutputConstraints(NamedTuple):
    mode: Mode = "plain"
    whole: ResolvedGrammar | None = None  # What the engine follows.
    answer: ResolvedGrammar | None = None  # The request's own constraint.
    toolbox: CompiledTools | None = None

    @property
    def spells_tokens(self) -> bool:
        """Whether the answer may ask for a special token, which is then written as its name."""
        return bool(self.answer and not self.answer.is_json)

    def requires(self, token: int) -> bool:
        """Whether the answer's own grammar has this token even in its shortest reply."""
        return bool(self.spells_tokens and self.whole and token in (self.whole.preface.shortest or ()))

    @property
    def holds_json(self) -> bool:
        return bool(self.toolbox or (self.answer and self.answer.is_json))


async def compile_constraints(
    body: Body, snapshots: SnapshotStore, form: CallFormat, vocabulary: Vocabulary
) -> OutputConstraints:
    demand = _demand(body) if isinstance(body, ChatBody) else None
    constraint = await asyncio.to_thread(constraint_of, body, snapshots.defaults, has_tools=bool(demand))
    answer = await compile_stated(constraint, snapshots, vocabulary) if constraint else None
    mode: Mode = "relaxed" if constraint and (body.tail or constraint.options.tail) else "strict"
    if not (demand and isinstance(body, ChatBody)):
        return OutputConstraints(mode, answer, answer) if answer else OutputConstraints()
    # One at a time, so that a request with many new tools takes no more than one compile worker.
    tools = {
        tool.content.name: await _compile(tool, index, body, snapshots, vocabulary)
        for index, tool in enumerate(body.tools)
    }
    form = form.marked() if answer and not demand.is_required else form
    arguments = {name: (tool.reads, tool.enforced.snapshot.key) for name, tool in tools.items()}
    frame = frames.frame(form, demand, arguments, answer.snapshot.key if answer else None, vocabulary)
    parts = [tools[name].enforced.snapshot for name in demand.names] + ([answer.snapshot] if answer else [])
    whole = await snapshots.get(
        Constraint(Source(kind="frame", text=frame.model_dump_json()), CompileOptions(), tuple(parts))
    )
    custom = frozenset(tool.content.name for tool in body.tools if tool.type == "custom")
    warnings = (f"tool '{name}': {text}" for name in demand.names for text in tools[name].enforced.preface.warnings)
    outlines = {name: tools[name].enforced.preface.outline for name in demand.names}
    toolbox = CompiledTools(form, demand, [tool.function for tool in tools.values()], custom, tuple(warnings), outlines)
    return OutputConstraints(mode, whole, answer, toolbox)


def _demand(body: ChatBody) -> ToolPolicy | None:
    choice, names = body.tool_choice, Counter(tool.content.name for tool in body.tools)
    if repeated := [name for name, count in names.items() if count > 1]:
        raise RequestError(f"two tools are named '{repeated[0]}'", "tools")
    if choice == "none" or (choice == "auto" and not names):
        return None
    if not isinstance(choice, ToolChoice):
        demand = ToolPolicy(tuple(names), choice != "auto", body.parallel_tool_calls)
    elif choice.type == "allowed_tools" and (allowed := choice.allowed_tools):
        chosen = dict.fromkeys(tool.content.name for tool in allowed.tools)
        demand = ToolPolicy(tuple(chosen), allowed.mode == "required", body.parallel_tool_calls)
    else:
        demand = ToolPolicy((choice.content.name,), is_required=True, is_parallel=False, is_named=True)
    if unknown := [name for name in demand.names if name not in names]:
        raise RequestError(f"tool_choice names '{unknown[0]}', which is not among the tools", "tool_choice")
    if not demand.names:
        raise RequestError("tool_choice leaves no tool to call", "tool_choice")
    return demand


class _Compiled(NamedTuple):
    enforced: ResolvedGrammar
    reads: Reads
    function: Json


async def _compile(
    tool: Tool, index: int, body: ChatBody, snapshots: SnapshotStore, vocabulary: Vocabulary
) -> _Compiled:
    content, param = tool.content, f"tools.{index}"
    if (style := style_of(body, snapshots.defaults)).key_order == "auto":  # No argument is reasoning for a later one.
        style = style.model_copy(update={"key_order": "any"})
    parameters, constraint = await asyncio.to_thread(_parameters, content, param, style)
    try:
        enforced = await compile_stated(constraint, snapshots, vocabulary)
    except RefusedError as error:
        raise RequestError.of_refusal(error, f"the tool '{content.name}': ", param) from None
    if isinstance(content, Function) and not enforced.is_json:
        raise RequestError(f"the tool '{content.name}': its parameters are not a JSON Schema", param)
    shown = json.loads(enforced.preface.shown) if enforced.preface.shown else parameters
    function = {"name": content.name, "description": content.description, "parameters": shown}
    return _Compiled(enforced, Reads.PART if enforced.is_json else Reads.QUOTED, function)


def _parameters(content: Function | Custom, param: str, style: CompileOptions) -> tuple[Json, StatedConstraint]:
    """To a model, a custom tool is a function of one string."""
    if isinstance(content, Function):
        schema = content.parameters
        grammar: Source | str | None = schema_source(param, schema)
        if not isinstance(grammar, str) and (grammar := object_source(param, schema)) is None:
            raise RequestError(f"the tool '{content.name}': its parameters must be of type 'object'", param)
        is_registered = isinstance(grammar, str) or bool(grammar.references())
        return schema, StatedConstraint(grammar, style.model_copy(update={"is_shown": is_registered}), param)
    text, syntax = {"type": "string"}, content.format.grammar
    schema = {"type": "object", "properties": {"input": text}, "required": ["input"], "additionalProperties": False}
    if not syntax:
        return schema, StatedConstraint(Source.of_schema(schema), style, param)
    text["description"] = f"It must match this {syntax.syntax} grammar:\n{syntax.definition}"
    definition = escape_surrogates(syntax.definition)
    if syntax.syntax == "regex":
        return schema, StatedConstraint(Source(kind="regex", text=definition), CompileOptions(), param)
    return schema, StatedConstraint(Source(kind="guidance", text=definition), style, param, fallback="lark")
