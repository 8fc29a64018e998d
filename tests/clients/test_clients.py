"""Other people's clients, against the small model. `make test-clients` installs them and runs these."""

import json
import os
import subprocess

import pytest

from tests.support import programs
from tests.support.models import SMALL_MODEL
from tests.support.paths import ROOT
from tests.support.services import serve

BIN = ROOT / ".venv-clients" / "bin"
PREAMBLE = """
import os
from typing import Literal
from pydantic import BaseModel, Field

class Person(BaseModel):
    name: str = Field(max_length=20)
    age: int = Field(ge=0, le=120)
    city: Literal["Paris", "Tokyo", "Lima"]

MODEL, ASK = os.environ["MODEL"], "Extract the person: Maria is 34 years old and lives in Lima."
"""
INSTRUCTOR = """
import instructor, openai
client = instructor.from_openai(openai.OpenAI(), mode=instructor.Mode.%s)
messages = [{"role": "user", "content": ASK}]
person = client.chat.completions.create(model=MODEL, response_model=Person, messages=messages, temperature=0)
"""
LANGCHAIN = """
from langchain_openai import ChatOpenAI
person = ChatOpenAI(model=MODEL, temperature=0).with_structured_output(Person, method="%s").invoke(ASK)
"""
PYDANTIC_AI = """
from pydantic_ai import Agent, NativeOutput
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
agent = Agent(%s(MODEL), output_type=%s, model_settings={"temperature": 0})
person = agent.run_sync(ASK).output
"""
SCRIPTS = {
    "instructor, tools": INSTRUCTOR % "TOOLS",
    "instructor, schema": INSTRUCTOR % "JSON_SCHEMA",
    "langchain, schema": LANGCHAIN % "json_schema",
    "langchain, tools": LANGCHAIN % "function_calling",
    "pydantic-ai, chat and tools": PYDANTIC_AI % ("OpenAIChatModel", "Person"),
    "pydantic-ai, responses and schema": PYDANTIC_AI % ("OpenAIResponsesModel", "NativeOutput(Person)"),
}
SGLANG = """
import sglang as sgl
backend = sgl.RuntimeEndpoint(os.environ["URL"])

@sgl.function
def program(s):
    s += ASK + "\\nName:" + sgl.gen("name", stop="\\n", max_tokens=5) + "\\nAge: " + sgl.gen("age", dtype=int)
    forks = s.fork(2)
    forks += ["\\nCity:", "\\nHome:"]
    forks += sgl.select("city", [" Paris", " Lima"])
    s["city"] = forks[0]["city"]
    assert forks[1]["city"]
    forks.join("concate_and_append")

state = program.run(backend=backend, stream=True, temperature=0)
assert "".join(state.text_iter()) == state.text() and state.error() is None
backend.flush_cache()
assert backend.get_server_info()["model_path"] == MODEL
person = Person(name=state["name"].strip(), age=state["age"], city=state["city"].strip())
"""


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with serve(SMALL_MODEL, tmp_path_factory.mktemp("clients")) as server:
        yield server


@pytest.mark.parametrize("script", [*SCRIPTS.values(), SGLANG], ids=[*SCRIPTS, "sglang"])
def test_a_client_extracts_a_person(served, script):
    settings = {
        "OPENAI_BASE_URL": f"{served.url}/v1",
        "OPENAI_API_KEY": "none",
        "MODEL": SMALL_MODEL,
        "URL": served.url,
    }
    source = f"{PREAMBLE}{script}print(person.model_dump_json())"
    output = subprocess.check_output([BIN / "python", "-c", source], env=os.environ | settings)
    person = json.loads(output.splitlines()[-1])
    assert (person["name"][:5], person["age"], person["city"]) == ("Maria", 34, "Lima")


@pytest.mark.parametrize("name", programs.NAMES)
def test_the_example_programs_run_under_sglang(served, name):
    programs.check(name, BIN / "python", served.url, "sglang")


@pytest.mark.timeout(900)
def test_no_generated_request_gets_a_5xx(tiny_model, tmp_path):
    with serve(tiny_model, tmp_path) as served:
        for url in (served.url, served.registry_url):
            options = ["--checks=not_a_server_error", "--max-examples=50", "--seed=1", "--phases=coverage,fuzzing"]
            subprocess.run([BIN / "schemathesis", "run", f"{url}/openapi.json", *options], cwd=tmp_path, check=True)
    assert "Traceback" not in served.log.read_text()
