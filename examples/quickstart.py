"""Register a JSON Schema, then get a reply that fits it. Start the server first, with `make serve`."""

import json
import os
from urllib.request import Request, urlopen

from openai import OpenAI

registry = os.environ.get("REGISTRY_URL", "http://127.0.0.1:8081")
client = OpenAI(base_url=os.environ.get("OPENAI_BASE_URL", "http://127.0.0.1:8000/v1"), api_key="none")

schema = {
    "type": "object",
    "properties": {"product": {"type": "string", "maxLength": 40}, "priority": {"enum": ["low", "high"]}},
    "required": ["product", "priority"],
}
body = json.dumps({"schema": schema}).encode()
with urlopen(Request(f"{registry}/subjects/ticket/versions", body, {"Content-Type": "application/json"})) as response:
    version = json.load(response)["version"]

reply = client.chat.completions.create(
    model=client.models.list().data[0].id,
    messages=[{"role": "user", "content": "Write a JSON ticket: my desk lamp caught fire, please hurry!"}],
    response_format={
        "type": "json_schema",
        "json_schema": {"name": "ticket", "schema": {"$ref": f"registry:ticket/{version}"}},
    },
    temperature=0,
)
print(reply.choices[0].message.content)
print(json.dumps(reply.choices[0].model_dump()["guiderail"]["grammar"]))
