import json
import shutil

import pytest

from tests.support.services import serve

pytestmark = pytest.mark.slow

TEMPLATE = "{{ greeting }}{% for message in messages %}{{ message.content }}{% endfor %}"


def test_a_command_line_of_vllms_starts_a_server_that_honours_it(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*"))
    (model / "generation_config.json").write_text(json.dumps({"top_k": 1, "max_new_tokens": 7}))
    (tmp_path / "t.jinja").write_text(TEMPLATE)
    (tmp_path / "c.yaml").write_text("max_model_len: 0.3k\ndefault-chat-template-kwargs: {greeting: Hello}")
    flags = f"""--served-model-name one two --tokenizer {tiny_model} --chat_template={tmp_path}/t.jinja -tp 1
        --config {tmp_path}/c.yaml --enable-auto-tool-choice --tool-call-parser hermes --dtype bfloat16"""
    with serve(model, tmp_path, *flags.split()) as served:

        def chat(**fields):
            messages, fields = [{"role": "user", "content": "abc"}], {"ignore_eos": True, **fields}
            return served.client.chat.completions.create(model="two", messages=messages, extra_body=fields)

        assert [(card.id, card.max_model_len) for card in served.client.models.list()] == [("one", 300), ("two", 300)]
        reply = chat()
        assert (reply.model, reply.usage.prompt_tokens, reply.usage.completion_tokens) == ("one", 8, 7)
        assert reply.choices[0].message.content == chat(temperature=0).choices[0].message.content
        assert chat(chat_template_kwargs={"greeting": "Hi"}).usage.prompt_tokens == 5
    log = served.log.read_text()
    assert log.count("the format of tool calls is hermes") == 1 and "bfloat16" in log
