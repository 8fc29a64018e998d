"""The call formats that are known by name. The names are those of vLLM's `--tool-call-parser`."""

# ruff: noqa: RUF001  # DeepSeek writes its tokens with full-width bars.

from decode_service.frontend.tools.call_format import FALLBACK, CallFormat, Channels
from guiderail_shared.grammar.syntax import ArgumentSyntax

_PYTHON = ArgumentSyntax(style="python")
_NONE = ("",)


def _each(name: str, opening: str, middles: tuple[str, ...], closing: str, between: str = "") -> CallFormat:
    """Make a format in which each call stands alone."""
    return _grouped(name, "", opening, middles, closing, between, "")


def _grouped(
    name: str, first: str, opening: str, middles: tuple[str, ...], closing: str, between: str, last: str
) -> CallFormat:
    """Make a format in which all calls stand between `first` and `last`."""
    return CallFormat(name, (first + opening,), middles, (closing + between + opening,), (closing + last,))


def _json_list(name: str, first: str) -> CallFormat:
    opening, middle = '{«gap»"name"«gap»:«space»"', '"«gap»,«space»"arguments"«gap»:«space»'
    return _grouped(name, f"{first}[«gap»", opening, (middle,), "«gap»}", "«gap»,«space»", "«gap»]")


def _tags(before_key: str, after_key: str, after_value: str, **texts: str) -> ArgumentSyntax:
    fields = {"before_key": before_key, "after_key": after_key, "after_value": after_value, **texts}
    return ArgumentSyntax.model_validate({"style": "tags", **fields})


def _xml(name: str, tag: str, padding: str) -> CallFormat:
    calls = _grouped(name, "", f"<{tag}>\n<function=", (">",), f"</function>\n</{tag}>", "«line»", "«gap»")
    return calls._replace(syntax=_tags("<parameter=", ">", "</parameter>", padding=padding, line_break="\n"))


def _glm(name: str, line_break: str) -> CallFormat:
    value = dict.fromkeys(("before_string", "before_other"), "<arg_value>")
    syntax = _tags("<arg_key>", "</arg_key>", "</arg_value>", **value, line_break=line_break)
    calls = _each(name, "<tool_call>", _NONE, "</tool_call>", "«line»" if line_break else "«gap»")
    return calls._replace(syntax=syntax, prefix=line_break)


def _invokes(name: str, tag: str, namespace: str, prefix: str, **texts: str) -> CallFormat:
    opening, closing = f'<{namespace}invoke name="', f"</{namespace}invoke>"
    calls = _grouped(name, f"<{tag}>\n", opening, ('">',), closing, "\n", f"\n</{tag}>")
    before_key, after_value = f'<{namespace}parameter name="', f"</{namespace}parameter>"
    after_key = texts.pop("after_key", '"')
    return calls._replace(syntax=_tags(before_key, after_key, after_value, **texts, line_break="\n"), prefix=prefix)


def _dsml(name: str, tag: str) -> CallFormat:
    types = {"before_string": ' string="true">', "before_other": ' string="false">'}
    return _invokes(name, f"｜DSML｜{tag}", "｜DSML｜", "\n\n", **types)


def _deepseek(name: str, opening: str, middle: str, closing: str, between: str) -> CallFormat:
    opening, closing = f"<｜tool▁call▁begin｜>{opening}", f"{closing}<｜tool▁call▁end｜>"
    return _grouped(name, "<｜tool▁calls▁begin｜>", opening, (middle,), closing, between, "<｜tool▁calls▁end｜>")


_LLAMA_OPENINGS = tuple(
    f'{{«gap»{kind}"name"«gap»:«space»"' for kind in ("", '"type"«gap»:«space»"function"«gap»,«space»')
)
LLAMA = CallFormat(
    name="llama3_json",
    openings=_LLAMA_OPENINGS,
    middles=('"«gap»,«space»"parameters"«gap»:«space»',),
    separators=tuple(f"«gap»}}{between}{one}" for between in (";«space»", "«gap»") for one in _LLAMA_OPENINGS),
    closings=("«gap»}",),
    prefix="<|python_tag|>",
)
# The recipient may stand before the channel or after it. The template writes the first, and the model the second.
_HARMONY = CallFormat(
    name="openai",
    openings=tuple(f"{channel} to=functions." for channel in ("", "<|channel|>commentary", "<|channel|>analysis")),
    middles=tuple(
        f"{channel}{kind}<|message|>"
        for channel in ("<|channel|>commentary", "")
        for kind in (" json", " <|constrain|>json", "<|constrain|>json", "")
    ),
    separators=(),
    closings=_NONE,
    channels=Channels("<|channel|>final<|message|>", "<|channel|>commentary<|message|>", "<|end|><|start|>assistant"),
)
_KIMI = _grouped(
    "kimi_k2",
    first="<|tool_calls_section_begin|>",
    opening="<|tool_call_begin|>functions.",
    middles=(":«count»<|tool_call_argument_begin|>",),
    closing="<|tool_call_end|>",
    between="",
    last="<|tool_calls_section_end|>",
)._replace(call_id="functions.{name}:{number}")


def _python(name: str, first: str, between: str, last: str) -> CallFormat:
    return _grouped(name, first, "", _NONE, "", between, last)._replace(syntax=_PYTHON)


# A template is searched for these in this order. Any other that writes a name and then JSON is learned from it.
SEARCHED = (
    _xml("qwen3_coder", "tool_call", padding="\n"),
    _xml("seed_oss", "seed:tool_call", padding=""),
    _glm("glm45", "\n"),
    _glm("glm47", ""),
    _each("gemma4", "<|tool_call>call:", _NONE, "<tool_call|>")._replace(
        syntax=ArgumentSyntax(style="gemma", after_value='<|"|>')
    ),
    _HARMONY,
    _deepseek("deepseek_v3", "function<｜tool▁sep｜>", "\n```json\n", "\n```", "\n"),
    _deepseek("deepseek_v31", "", "<｜tool▁sep｜>", "", ""),
    _dsml("deepseek_v32", "function_calls"),
    _dsml("deepseek_v4", "tool_calls"),
    _KIMI,
    _invokes("minimax_m2", "minimax:tool_call", "", "\n", after_key='">'),
    _json_list("granite", "<|tool_call|>"),
    _python("lfm2", "<|tool_call_start|>[", ",«space»", "]<|tool_call_end|>"),
    _python("olmo3", "<function_calls>", "\n", "</function_calls>"),
    _python("pythonic", "[", ",«space»", "]"),
)
# Of several with one name, the first is taken whose tokens the model has.
KNOWN = (
    *SEARCHED,
    FALLBACK._replace(name="hermes"),
    LLAMA,
    _each("mistral", "[TOOL_CALLS]", ("[ARGS]", "[CALL_ID]«id»[ARGS]"), ""),
    _each("mistral", "[TOOL_CALLS]", ("[ARGS]",), ""),
    _json_list("mistral", "[TOOL_CALLS]"),
    _json_list("phi4_mini_json", "functools"),
)
ALIASES = {
    "granite4": "hermes",
    "llama4_json": "llama3_json",
    "llama4_pythonic": "pythonic",
    "qwen3_xml": "qwen3_coder",
    "step3p5": "qwen3_coder",
}
# What the source of a template holds if it has a format, but renders no call that it is given in the usual way.
SIGNS = {
    "deepseek_v3": ("<｜tool▁calls▁begin｜>", "```json"),
    "deepseek_v31": ("<｜tool▁calls▁begin｜>",),
    "kimi_k2": ("<|tool_calls_section_begin|>",),
    "granite": ("<|tool_call|>", "available_tools"),
    "lfm2": ("List of tools: ", "<|im_start|>"),
}
