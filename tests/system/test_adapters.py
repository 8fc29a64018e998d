"""LoRA adapters as a user serves, names, loads and unloads them, with two API processes and two ranks."""

import json
import shutil
import subprocess
import urllib.error
import urllib.request

import openai
import peft
import pytest
import torch

from tests.support.adapters import save_adapter
from tests.support.logits import reference_model
from tests.support.models import TOKENS
from tests.support.services import COMMAND, free_port, serve

pytestmark = pytest.mark.slow
PROMPT = [*range(30, 60)]


@pytest.fixture(scope="module")
def allowed(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("my adapters")
    for seed, name in enumerate(("one", "two", "three")):
        save_adapter(folder / name, tiny_model, seed)
    return folder


@pytest.fixture(scope="module")
def served(tiny_model, allowed, tmp_path_factory):
    flags = [
        "--served-model-name",
        "base",
        "--api-key",
        "reader",
        "--register-key",
        "writer",
        "--api-server-count",
        "2",
    ]
    flags += ["--enable-lora", "--max-loras", "1", "--allowed-lora-dir", allowed, "--tp", "2", "--dtype", "float32"]
    flags += ["--lora-modules", f"one={allowed / 'one'}", json.dumps({"name": "two", "path": str(allowed / "two")})]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        with serve(tiny_model, tmp_path_factory.mktemp("data"), *flags, key="reader") as running:
            yield running


def post(served, route, key="writer", **body):
    """Each call has a new connection, so the API processes take turns."""
    headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
    try:
        response = urllib.request.urlopen(
            urllib.request.Request(f"{served.url}/v1/{route}", json.dumps(body).encode(), headers)
        )
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return response.status, json.load(response)


def complete(served, model):
    """Return the first token's log-probability, and how much of the prompt was cached."""
    _, reply = post(served, "completions", model=model, prompt=PROMPT, max_tokens=1, temperature=0, logprobs=0)
    assert reply["model"] == model
    return reply["choices"][0]["logprobs"]["token_logprobs"][0], reply["usage"]["prompt_tokens_details"][
        "cached_tokens"
    ]


def pefts(base, adapter=None):
    model = peft.PeftModel.from_pretrained(reference_model(base), adapter) if adapter else reference_model(base)
    return pytest.approx(model(torch.tensor([PROMPT])).logits[0, -1, :TOKENS].log_softmax(0).max().item(), abs=1e-3)


def test_a_requests_model_names_its_adapter_and_each_has_its_own_cache(served, tiny_model, allowed):
    assert {one.id: getattr(one, "parent", None) for one in served.client.models.list()} == {
        "base": None,
        "one": "base",
        "two": "base",
    }
    assert served.client.models.retrieve("two").parent == "base"
    expected = {"base": pefts(tiny_model), **{name: pefts(tiny_model, allowed / name) for name in ("one", "two")}}
    for cached in (0, len(PROMPT) - 1):
        assert {name: complete(served, name) for name in expected} == {
            name: (one, cached) for name, one in expected.items()
        }
    assert served.client.responses.create(model="one", input="a", max_output_tokens=16).model == "one"
    with pytest.raises(openai.NotFoundError, match="lists its adapters"):
        served.client.chat.completions.create(model="three", messages=[{"role": "user", "content": "a"}])


def test_an_adapter_is_loaded_replaced_and_unloaded_while_it_serves(served, tiny_model, allowed):
    load = {"lora_name": "new", "lora_path": str(shutil.copytree(allowed / "three", allowed / "copy"))}
    assert post(served, "load_lora_adapter", "reader", **load)[0] == 403
    assert post(served, "load_lora_adapter", **load)[0] == 200
    shutil.rmtree(allowed / "copy")
    assert complete(served, "new") == (pefts(tiny_model, allowed / "three"), 0)
    assert post(served, "load_lora_adapter", lora_name="new", lora_path="one")[0] == 400
    assert post(served, "load_lora_adapter", lora_name="new", lora_path="one", load_inplace=True)[0] == 200
    assert [complete(served, "new")[0] for _ in range(2)] == [pefts(tiny_model, allowed / "one")] * 2

    fields = {"prompt": PROMPT, "max_tokens": 300, "temperature": 0, "extra_body": {"ignore_eos": True}}
    whole = served.client.completions.create(model="one", **fields).choices[0].text
    client = openai.OpenAI(base_url=f"{served.url}/v1", api_key="reader")  # A strict one takes no completion's chunk.
    chunks = client.completions.create(model="new", stream=True, **fields)
    first = next(chunks)
    assert post(served, "unload_lora_adapter", "reader", lora_name="new")[0] == 403
    assert [post(served, "unload_lora_adapter", lora_name="new")[0] for _ in range(2)] == [200, 404]
    complete(served, "two")  # It takes the only slot for a while.
    assert "".join(chunk.choices[0].text for chunk in (first, *chunks)) == whole
    assert [post(served, "completions", model="new", prompt="a")[0] for _ in range(2)] == [404, 404]


def test_only_the_allowed_folder_is_read(served, allowed, tmp_path):
    outside = shutil.copytree(allowed / "one", tmp_path / "outside")
    (allowed / "link").symlink_to(outside)
    shutil.copytree(outside, allowed / "files", copy_function=lambda old, new: (allowed / new).symlink_to(old))
    for path in (str(outside), f"../{tmp_path.name}/outside", "link", "files", "none", "a\0b", "a" * 9999):
        status, reply = post(served, "load_lora_adapter", lora_name="x", lora_path=path)
        assert status == 400 and "inside --allowed-lora-dir" in reply["error"]["message"]
    for name, cause in (("base", "base model"), ("", "printable"), ("a\nb", "printable")):
        assert cause in post(served, "load_lora_adapter", lora_name=name, lora_path="one")[1]["error"]["message"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--lora-modules", "a=b"], "--lora-modules needs --enable-lora"),
        (["--enable-lora", "--lora-modules", "a"], "takes NAME=PATH"),
        (["--enable-lora", "--allowed-lora-dir", "."], "needs a --register-key"),
        (["--enable-lora", "--lora-modules", "a=one", "--max-lora-rank", "8"], "adapter 'a': its rank for"),
    ],
)
def test_flags_that_cannot_be_met_end_the_start(flags, cause, tiny_model, allowed, tmp_path):
    command = [*COMMAND, "decode", tiny_model, "--port", str(free_port()), "--data-dir", tmp_path, *flags]
    result = subprocess.run([*command, "--link", f"ipc://{tmp_path}/link"], cwd=allowed, capture_output=True, text=True)
    assert result.returncode == 1 and cause in result.stderr
