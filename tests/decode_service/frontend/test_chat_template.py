"""What of a request reaches the chat template."""

import pytest

from decode_service.api.dialects.responses_body import ResponsesBody
from decode_service.frontend.constraints.output_constraints import OutputConstraints
from decode_service.frontend.errors import RequestError
from decode_service.frontend.prompts.chat_template import ChatTemplate
from decode_service.frontend.request.bodies import ChatBody
from shared import Vocabulary
from tests.support.models import byte_tokenizer
from tests.support.templates import TEMPLATES

TURNS = "{% for m in messages %}{{ m.role }}: {{ m.content }}|{% endfor %}"
HELLO = [{"role": "user", "content": "Hello"}]


def rendered(template, **fields):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = template
    body = ResponsesBody.of(fields).as_chat(fields) if "input" in fields else ChatBody.of(fields)
    return ChatTemplate(tokenizer, Vocabulary.from_tokenizer(tokenizer)).render(body, OutputConstraints())


def test_documents_effort_and_values_of_any_type_are_variables():
    template = "{{ documents[0].text if documents }} {{ reasoning_effort }} {{ enable_thinking }} {{ tones | join }}"
    fields = {
        "documents": [{"text": "Fact."}],
        "reasoning_effort": "high",
        "chat_template_kwargs": {"tones": ["a", "b"]},
    }
    assert rendered(template, messages=HELLO, **fields) == "Fact. high True ab"
    assert rendered(template, input="a", reasoning={"effort": "none"}) == " none False "
    with pytest.raises(RequestError, match="cannot set 'tools'"):
        rendered(template, messages=HELLO, chat_template_kwargs={"tools": []})


def test_a_developers_message_joins_the_instructions_unless_the_template_knows_the_role():
    fields = {"instructions": "A", "input": [*HELLO, {"role": "developer", "content": "B"}]}
    assert rendered(TURNS, **fields) == "system: A\n\nB|user: Hello|"
    knowing = TURNS + "{% if messages[-1].role == 'developer' %}!{% endif %}"
    assert rendered(knowing, **fields) == "system: A|user: Hello|developer: B|!"


def test_a_reasoning_item_belongs_to_the_turn_that_follows_it():
    items = [
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
        {"type": "function_call", "call_id": "1", "namespace": "home", "name": "dim", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": "ok"},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "So."}]},
        {"role": "assistant", "content": "Done."},
    ]
    assert rendered(TEMPLATES["hermes"], input=items).split("<turn>") == [
        'assistant: <think>Hm.</think>\n\n<tool_call>\n{"name": "home__dim", "arguments": {}}\n</tool_call>',
        "tool: ok",
        "assistant: <think>So.</think>\n\nDone.",
        "assistant: ",
    ]
