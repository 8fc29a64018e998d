"""Compiles all that constrains a reply: the request's constraint and each of its tools apart, joined by a frame."""

import json
from collections import Counter
from typing import NamedTuple

from decode_service.engine.messages import Mode
from decode_service.frontend.constraints.compiling import compile_stated
from decode_service.frontend.constraints.schemas import object_source, schema_source
from decode_service.frontend.constraints.stated import StatedConstraint, constraint_of, style_of
from decode_service.frontend.errors import RequestError
from decode_service.frontend.lanes import Lane
from decode_service.frontend.request.bodies import Body, ChatBody
from decode_service.frontend.request.parsing import Json
from decode_service.frontend.request.tools import Custom, Function, Tool, ToolChoice, ToolPolicy
from decode_service.frontend.tools import frames
from decode_service.frontend.tools.arguments.types import AS_JSON, ArgumentTypes
from decode_service.frontend.tools.call_format import CallFormat
from decode_service.grammars.link import RefusedError
from decode_service.grammars.store import Constraint, ResolvedGrammar, SnapshotCache
from guiderail_shared.grammar.frame import Reads
from guiderail_shared.grammar.source import CompileOptions, Source, escape_surrogates
from guiderail_shared.grammar.syntax import ArgumentSyntax
from guiderail_shared.tokens.vocabulary import Vocabulary


class CompiledTools(NamedTuple):
    """What the prompt and the output parser need to know of a request's tools."""

    call_format: CallFormat
    policy: ToolPolicy
    functions: list[Json]  # As the model is shown them.
    custom_names: frozenset[str]  # Of the tools whose type is `custom`.
    warnings: tuple[str, ...]
    outlines: dict[str, str]  # Of each tool's arguments, by its name.
    types: dict[str, ArgumentTypes | None]  # Likewise, where the format hides them.


class OutputConstraints(NamedTuple):
    """The compiled constraints of one request. With the defaults, the reply is free text."""

    mode: Mode = "plain"
    grammar: ResolvedGrammar | None = None  # What the engine follows: the answer or, with tools, their frame.
    answer: ResolvedGrammar | None = None  # The request's own constraint, such as its `response_format`.
    tools: CompiledTools | None = None
    shown_size: int = 0  # Of the grammars' sources that a prompt may show. The body need not have held them.

    @property
    def allows_special_tokens(self) -> bool:
        """Whether the answer may ask for a special token, which is then written as its name."""
        return bool(self.answer and not self.answer.is_json)

    def requires_token(self, token: int) -> bool:
        """Tell whether the answer's own grammar has this token even in its shortest reply."""
        return bool(self.allows_special_tokens and self.grammar and token in (self.grammar.preface.shortest or ()))

    @property
    def has_json(self) -> bool:
        """Whether the reply may hold JSON: an answer under a schema, or a tool's arguments."""
        return bool(self.tools or (self.answer and self.answer.is_json))


async def compile_constraints(
    body: Body, snapshots: SnapshotCache, call_format: CallFormat, vocabulary: Vocabulary, lane: Lane
) -> OutputConstraints:
    """Get the snapshots of a body's constraint and tools, and of the frame that joins them."""
    policy = _tool_policy(body) if isinstance(body, ChatBody) else None
    stated = await lane.run(constraint_of, body, snapshots.defaults, has_tools=bool(policy))
    answer = await compile_stated(stated, snapshots, vocabulary) if stated else None
    mode: Mode = "relaxed" if stated and (body.tail or stated.options.tail) else "strict"
    shown_size = len(answer.preface.shown) if answer else 0
    if not (policy and isinstance(body, ChatBody)):
        return OutputConstraints(mode, answer, answer, shown_size=shown_size) if answer else OutputConstraints()
    call_format = call_format.with_marker(vocabulary) if answer and not policy.is_required else call_format
    # One at a time, so that a request with many new tools takes no more than one compile worker.
    compiled = {
        tool.content.name: await _compile_tool(tool, index, body, call_format.syntax, snapshots, vocabulary, lane)
        for index, tool in enumerate(body.tools)
    }
    arguments = {name: (tool.reads, tool.grammar.snapshot.key) for name, tool in compiled.items()}
    frame = frames.build_frame(call_format, policy, arguments, answer.snapshot.key if answer else None)
    parts = [compiled[name].grammar.snapshot for name in policy.names] + ([answer.snapshot] if answer else [])
    joined = await snapshots.get(
        Constraint(Source(kind="frame", text=frame.model_dump_json()), CompileOptions(), tuple(parts))
    )
    custom_names = frozenset(tool.content.name for tool in body.tools if tool.type == "custom")
    warnings = (f"tool '{name}': {text}" for name in policy.names for text in compiled[name].grammar.preface.warnings)
    outlines = {name: compiled[name].grammar.preface.outline for name in policy.names}
    tools = CompiledTools(
        call_format=call_format,
        policy=policy,
        functions=[tool.function for tool in compiled.values()],
        custom_names=custom_names,
        warnings=tuple(warnings),
        outlines=outlines,
        types={name: compiled[name].types for name in policy.names},
    )
    shown_size += sum(len(tool.grammar.preface.shown) for tool in compiled.values())
    return OutputConstraints(mode, grammar=joined, answer=answer, tools=tools, shown_size=shown_size)


def _tool_policy(body: ChatBody) -> ToolPolicy | None:
    """Work out which tools may or must be called. Return None if the reply is to call none."""
    choice, names = body.tool_choice, Counter(tool.content.name for tool in body.tools)
    if repeated := [name for name, count in names.items() if count > 1]:
        raise RequestError(f"two tools are named '{repeated[0]}'", "tools")
    if choice == "none" or (choice == "auto" and not names):
        return None
    if not isinstance(choice, ToolChoice):
        policy = ToolPolicy(tuple(names), is_required=choice != "auto", is_parallel=body.parallel_tool_calls)
    elif choice.type == "allowed_tools" and (allowed := choice.allowed_tools):
        chosen = dict.fromkeys(tool.content.name for tool in allowed.tools)
        policy = ToolPolicy(tuple(chosen), is_required=allowed.mode == "required", is_parallel=body.parallel_tool_calls)
    else:
        policy = ToolPolicy((choice.content.name,), is_required=True, is_parallel=False, is_named=True)
    if unknown := [name for name in policy.names if name not in names]:
        raise RequestError(f"tool_choice names '{unknown[0]}', which is not among the tools", "tool_choice")
    if not policy.names:
        raise RequestError("tool_choice leaves no tool to call", "tool_choice")
    return policy


class _CompiledTool(NamedTuple):
    grammar: ResolvedGrammar
    reads: Reads
    function: Json
    types: ArgumentTypes | None


async def _compile_tool(
    tool: Tool,
    index: int,
    body: ChatBody,
    syntax: ArgumentSyntax | None,
    snapshots: SnapshotCache,
    vocabulary: Vocabulary,
    lane: Lane,
) -> _CompiledTool:
    content, param = tool.content, f"tools.{index}"
    if (style := style_of(body, snapshots.defaults)).key_order == "auto":  # No argument is reasoning for a later one.
        style = style.model_copy(update={"key_order": "any"})
    parameters, stated = await lane.run(_parameters, content, param, style, syntax)
    try:
        resolved = await compile_stated(stated, snapshots, vocabulary)
        types = await _types(stated, snapshots, vocabulary) if resolved.is_json else None
    except RefusedError as error:
        raise RequestError.of_refusal(error, f"the tool '{content.name}': ", param) from None
    if isinstance(content, Function) and not resolved.is_json:
        raise RequestError(f"the tool '{content.name}': its parameters are not a JSON Schema", param)
    shown = json.loads(resolved.preface.shown) if resolved.preface.shown else parameters
    function = {"name": content.name, "description": content.description, "parameters": shown}
    return _CompiledTool(resolved, Reads.PART if resolved.is_json else Reads.QUOTED, function, types)


async def _types(stated: StatedConstraint, snapshots: SnapshotCache, vocabulary: Vocabulary) -> ArgumentTypes | None:
    """Compile a tool's schema once more, as JSON, if only that can tell the types of its arguments."""
    if not (stated.options.syntax and stated.options.syntax.hides_types):
        return None
    options = stated.options.model_copy(update=AS_JSON)
    resolved = await compile_stated(stated._replace(options=options), snapshots, vocabulary)
    return ArgumentTypes(resolved.snapshot.data, resolved.preface.outline)


def _parameters(
    content: Function | Custom, param: str, style: CompileOptions, syntax: ArgumentSyntax | None
) -> tuple[Json, StatedConstraint]:
    """Return the schema that the model is shown for a tool, and the constraint on its arguments or input.

    To a model, a custom tool is a function of one string.
    """
    in_syntax = style.model_copy(update={"syntax": syntax})
    if isinstance(content, Function):
        schema = content.parameters
        grammar: Source | str | None = schema_source(param, schema)
        if not isinstance(grammar, str) and (grammar := object_source(param, schema)) is None:
            raise RequestError(f"the tool '{content.name}': its parameters must be of type 'object'", param)
        is_registered = isinstance(grammar, str) or bool(grammar.references())
        return schema, StatedConstraint(grammar, in_syntax.model_copy(update={"is_shown": is_registered}), param)
    text, given = {"type": "string"}, content.format.grammar
    schema = {"type": "object", "properties": {"input": text}, "required": ["input"], "additionalProperties": False}
    if not given:
        return schema, StatedConstraint(Source.of_schema(schema), in_syntax, param)
    text["description"] = f"It must match this {given.syntax} grammar:\n{given.definition}"
    definition = escape_surrogates(given.definition)
    if given.syntax == "regex":
        return schema, StatedConstraint(Source(kind="regex", text=definition), CompileOptions(), param)
    return schema, StatedConstraint(Source(kind="guidance", text=definition), style, param, fallback="lark")
