"""Small chat templates that write tool calls as the Hermes and Qwen, Llama 3 and Mistral families do."""

from tests.support.models import byte_tokenizer

_TOOLS = "{% if tools %}tools: {{ tools | tojson }}<turn>{% endif %}"
_PROMPT = "{% if add_generation_prompt %}assistant: {% if thinks %}<think>\n{% endif %}{% endif %}"
_CALL = '{"name": "{{ call.function.name }}", "KEY": {{ call.function.arguments | tojson }}'


def _template(calls):
    said = "{{ m.role }}: {% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>\n\n{% endif %}"
    said += "{{ m.content }}{% if m.tool_calls %}" + calls + "{% endif %}<turn>"
    return _TOOLS + "{% for m in messages %}" + said + "{% endfor %}" + _PROMPT


def _each(text, between=""):
    return "{% for call in m.tool_calls %}{{ '' if loop.first else '" + between + "' }}" + text + "{% endfor %}"


_ARGUMENTS, _PARAMETERS = (_CALL.replace("KEY", key) for key in ("arguments", "parameters"))
_ONE_ONLY = "{% if m.tool_calls | length > 1 %}{{ raise_exception('one call at a time') }}{% endif %}"
_SHORT_ID = "{% if call.id | length != 9 %}{{ raise_exception('nine characters') }}{% endif %}"
TEMPLATES = {
    "hermes": _template(_each("<tool_call>\n" + _ARGUMENTS + "}\n</tool_call>", "\\n")),
    "llama": _template(_ONE_ONLY + _each(_PARAMETERS + "}")),
    "mistral": _template("[TOOL_CALLS][" + _each(_SHORT_ID + _ARGUMENTS + ', "id": "{{ call.id }}"}', ", ") + "]"),
    "tekken": _template(_each("[TOOL_CALLS]{{ call.function.name }}[ARGS]{{ call.function.arguments | tojson }}")),
    "none": _template("").removeprefix(_TOOLS),
}


def tokenizer_with(name):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = TEMPLATES[name]
    tokenizer.add_tokens(["<tool_call>", "</tool_call>", "<think>", "</think>"])
    tokenizer.add_tokens(["<|python_tag|>", "[TOOL_CALLS]", "[ARGS]"], special_tokens=True)
    return tokenizer
