"""A ReAct loop: the model picks a tool and its input, Python runs it, and the model reads the result."""

import json
import os
from typing import Any

import guiderail as sgl

CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Peru": "Lima"}
EXAMPLES = """Question: What is 2+3?
Action: add
Input: 2+3
Observation: 5
Action: finish
Input: 5

Question: What is the capital of Japan?
Action: capital
Input: Japan
Observation: Tokyo
Action: finish
Input: Tokyo

"""


@sgl.function
def agent(s: Any, question: str) -> str | None:
    s += f"{EXAMPLES}Question: {question}\n"
    for _ in range(4):
        s += "Action:" + sgl.select("action", [" add", " capital", " finish"]) + "\nInput:"
        if s["action"] == " finish":
            s += sgl.gen("answer", max_tokens=10, stop="\n")
            return str(s["answer"]).strip()
        if s["action"] == " add":
            s += sgl.gen("input", regex=r" [0-9]{1,4}\+[0-9]{1,4}\n")
            observation = str(sum(map(int, s["input"].split("+"))))
        else:
            s += sgl.select("input", [f" {country}\n" for country in CAPITALS])
            observation = CAPITALS[s["input"].strip()]
        s += f"Observation: {observation}\n"
    return None


sgl.set_default_backend(sgl.RuntimeEndpoint(os.environ.get("GUIDERAIL_URL", "http://127.0.0.1:8000")))
questions = ["What is 731+486?", "What is the capital of Peru?"]
print(json.dumps([agent.run(question=question, temperature=0).ret_value for question in questions]))
