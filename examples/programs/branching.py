"""A branch on a classification, in plain Python."""

import json
import os
from typing import Any

import guiderail as sgl


@sgl.function
def triage(s: Any, message: str) -> None:
    s += f"A customer wrote: {message}\n"
    s += "This is a question about" + sgl.select("topic", [" money", " software"]) + ".\n"
    if s["topic"] == " money":
        s += "The amount that the customer names: $" + sgl.gen("detail", regex=r"[0-9]{1,4}\n")
    else:
        s += "The program that the customer names:" + sgl.gen("detail", regex=r" [A-Z][a-z]{2,9}\n")


sgl.set_default_backend(sgl.RuntimeEndpoint(os.environ.get("GUIDERAIL_URL", "http://127.0.0.1:8000")))
messages = ["I paid $25 twice. Please refund my payment.", "Firefox crashes when I install the update."]
states = [triage.run(message=message, temperature=0) for message in messages]
print(json.dumps([[state["topic"].strip(), state["detail"].strip()] for state in states]))
