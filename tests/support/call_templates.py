"""Small chat templates that call tools and think as each family does, and front ends for them."""

# ruff: noqa: RUF001  # DeepSeek writes its tokens with full-width bars.

from functools import cache
from typing import NamedTuple

from benchmarks.local_frontend import LocalFrontend, tokenizer_for
from decode_service.frontend.prompts.chat_template import TemplateOptions

_TOOLS = "{% if tools %}tools: {{ tools | tojson }}<turn>{% endif %}"
_NAME, _JSON = "{{ call.function.name }}", "{{ call.function.arguments | tojson }}"
_RAW = "{{ v if v is string else v | tojson }}"
_RESULT = "{% if m.tool_call_id %}({{ m.tool_call_id }}) {% endif %}"
_GEMMA_VALUE = """{% macro value(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ '{' }}
{%- for k, one in v | dictsort %}{{ k }}:{{ value(one) }}{{ '' if loop.last else ',' }}{% endfor %}}
{%- elif v is sequence %}[{% for one in v %}{{ value(one) }}{{ '' if loop.last else ',' }}{% endfor %}]
{%- else %}{{ v | tojson }}{% endif %}{% endmacro %}"""
_HARMONY = """{% if tools %}<|start|>developer<|message|>{{ tools | tojson }}<|end|>{% endif %}
{%- if reasoning_effort %}Reasoning: {{ reasoning_effort }}{% endif %}{% set last = namespace(name="") %}
{%- for m in messages %}{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>
{%- endif %}{% if m.tool_calls %}{% set call = m.tool_calls[0] %}{% set last.name = call.function.name -%}
<|start|>assistant to=functions.{{ last.name }}<|channel|>commentary json<|message|>
{{- call.function.arguments | tojson }}<|call|>
{%- elif m.role == "tool" %}<|start|>functions.{{ last.name }} to=assistant<|message|>{{ m.content }}<|end|>
{%- else %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}
{%- if add_generation_prompt %}<|start|>assistant{% endif %}"""


class Family(NamedTuple):
    template: str
    control: str = ""  # Its special tokens, with spaces between them.
    text: str = ""  # Its other added tokens.


def _template(calls, *, thought="", tools=_TOOLS, prompt=""):
    said = "{{ m.role }}: " + _RESULT + "{% if m.reasoning_content %}" + thought.replace("T", "{{ m.reasoning }}")
    said += "{% endif %}{{ m.content }}{% if m.tool_calls %}" + calls + "{% endif %}<turn>"
    text = tools + "{% for m in messages %}" + said + "{% endfor %}{% if add_generation_prompt %}assistant: "
    return (text + prompt + "{% endif %}").replace("⏎", "{{ '\\n' }}")


def _calls(text, between=""):
    return "{% for call in m.tool_calls %}{% if not loop.first %}" + between + "{% endif %}" + text + "{% endfor %}"


def _arguments(text, between=""):
    start = "{% for k, v in call.function.arguments.items() %}{% if not loop.first %}"
    return start + between + "{% endif %}" + text + "{% endfor %}"


def _xml(tag, pad):
    value = "{{ v | tojson if v is mapping or (v is sequence and v is not string) else v }}"
    each = _arguments("<parameter={{ k }}>" + pad + value + pad + "</parameter>⏎")
    return _calls(f"<{tag}>⏎<function={_NAME}>⏎{each}</function>⏎</{tag}>", "⏎")


def _glm(line):
    each = _arguments("<arg_key>{{ k }}</arg_key>" + f"{line}<arg_value>{_RAW}</arg_value>{line}")
    return _calls(f"{line}<tool_call>{_NAME}{line}{each}</tool_call>")


def _deepseek(call, between):
    calls = _calls(f"<｜tool▁call▁begin｜>{call}<｜tool▁call▁end｜>", between)
    return f"<｜tool▁calls▁begin｜>{calls}<｜tool▁calls▁end｜>"


_DEEPSEEK = "<｜tool▁calls▁begin｜> <｜tool▁call▁begin｜> <｜tool▁sep｜> <｜tool▁call▁end｜> <｜tool▁calls▁end｜>"
_DSML = _arguments(
    '<｜DSML｜parameter name="{{ k }}" string="{{ (v is string) | tojson }}">' + _RAW + "</｜DSML｜parameter>⏎"
)
_INVOKES = _calls(f'<｜DSML｜invoke name="{_NAME}">⏎{_DSML}</｜DSML｜invoke>⏎')
_KIMI = _calls("<|tool_call_begin|>{{ call.id }}<|tool_call_argument_begin|>" + _JSON + "<|tool_call_end|>")
_PYTHON = "[" + _calls(_NAME + "(" + _arguments("{{ k }}={{ v | pprint }}", ", ") + ")", ", ") + "]"
_THINK = "<think> </think>"
FAMILIES = {
    "qwen3_coder": Family(
        _template(_xml("tool_call", "⏎"), thought="<think>⏎T⏎</think>⏎⏎"), text=f"<tool_call> </tool_call> {_THINK}"
    ),
    "seed_oss": Family(
        _template(_xml("seed:tool_call", ""), thought="<seed:think>T</seed:think>"), text="<seed:think> </seed:think>"
    ),
    "glm45": Family(
        _template(_glm("⏎"), thought="⏎<think>T</think>⏎"),
        "<tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value>",
        _THINK,
    ),
    "glm47": Family(_template(_glm("")), text="<tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value>"),
    "gemma4": Family(
        _GEMMA_VALUE
        + _template(
            _calls("<|tool_call>call:" + _NAME + "{{ value(call.function.arguments) }}<tool_call|>"),
            thought="<|channel>thought⏎T<channel|>",
        ),
        '<|tool_call> <tool_call|> <|"|> <|channel> <channel|>',
    ),
    "openai": Family(_HARMONY, "<|start|> <|channel|> <|message|> <|constrain|> <|end|> <|call|>"),
    "deepseek_v3": Family(  # It takes arguments only as a text, and so renders no call that the server would give it.
        _template(
            _deepseek(f"function<｜tool▁sep｜>{_NAME}⏎```json⏎" + "{{ '' + call.function.arguments }}⏎```", "⏎"),
            tools="",
        ),
        text=_DEEPSEEK,
    ),
    "deepseek_v31": Family(
        _template(_deepseek(f"{_NAME}<｜tool▁sep｜>{_JSON}", ""), tools="", prompt="{{ '<think>' if thinking }}"),
        _DEEPSEEK,
        _THINK,
    ),
    "deepseek_v32": Family(_template(f"⏎⏎<｜DSML｜function_calls>⏎{_INVOKES}</｜DSML｜function_calls>"), "｜DSML｜"),
    "kimi_k2": Family(
        _template(f"<|tool_calls_section_begin|>{_KIMI}<|tool_calls_section_end|>"),
        "<|tool_calls_section_begin|> <|tool_call_begin|> <|tool_call_argument_begin|> <|tool_call_end|>",
    ),
    "lfm2": Family(
        _template(f"<|tool_call_start|>{_PYTHON}<|tool_call_end|>"), "<|tool_call_start|> <|tool_call_end|>"
    ),
    "pythonic": Family(_template(_PYTHON)),
    "llama3_json": Family(
        _template(_calls('{"name": "' + _NAME + '", "parameters": ' + _JSON + "}", "; ")), "<|python_tag|>"
    ),
    "mistral": Family(
        _template(_calls(f"[TOOL_CALLS]{_NAME}" + "[CALL_ID]{{ call.id }}[ARGS]" + _JSON)),
        "[TOOL_CALLS] [CALL_ID] [ARGS]",
    ),
    "granite": Family("{# <|tool_call|> available_tools #}" + _template(""), "<|tool_call|>"),
}
# One family for each way to write arguments, with each closing tag both as text and as a special token.
SYNTAXES = ("qwen3_coder", "glm45", "gemma4", "deepseek_v32", "pythonic")
HELLO = [{"role": "user", "content": "Hello"}]


def tokenizer_of(name):
    template, control, text = FAMILIES[name]
    return tokenizer_for(template, ["<turn>", *control.split()], text.split())


@cache
def frontend_of(name, tool_call_parser="", reasoning_parser=""):
    options = TemplateOptions({}, tool_call_parser, reasoning_parser)
    return LocalFrontend(tokenizer_of(name), ["<turn>", "<|call|>"], options)


def offering(schema, **fields):
    """The fields of a request that has one tool, `f`."""
    return {
        "messages": HELLO,
        "tools": [{"type": "function", "function": {"name": "f", "parameters": schema}}],
    } | fields


def written(name, *arguments):
    """Calls of `f` as a family usually writes them."""
    return frontend_of(name).template.call_format.write([{"name": "f", "arguments": one} for one in arguments])
