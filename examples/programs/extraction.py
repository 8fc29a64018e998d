"""Extraction by regex and by schema, in English and Chinese, with an enum and a choice."""

import json
import os
from typing import Any, Literal

from pydantic import BaseModel, Field

import guiderail as sgl


class City(BaseModel):
    name: str = Field(pattern="^[一-龥]{2,4}$")
    kind: Literal["首都", "港口", "古城"]


@sgl.function
def order(s: Any, text: str) -> None:
    s += f"Message: {text}\n"
    s += "Order number: " + sgl.gen("number", regex="ORD-[0-9]{5}") + "\n"
    s += "The customer's mood:" + sgl.gen("mood", choices=[" happy", " angry"])


@sgl.function
def city(s: Any, text: str) -> None:
    s += sgl.user(f"{text}\n请用 JSON 写出城市的名字和类型。")
    s += sgl.assistant(sgl.gen("city", max_tokens=60, json_schema=json.dumps(City.model_json_schema())))


sgl.set_default_backend(sgl.RuntimeEndpoint(os.environ.get("GUIDERAIL_URL", "http://127.0.0.1:8000")))
messages = ["Order ORD-48213 came broken, and I am furious.", "Thank you! ORD-90517 is wonderful."]
orders = order.run_batch([{"text": text} for text in messages], temperature=0, progress_bar=True)
described = City.model_validate_json(city.run(text="北京是中国的首都。", temperature=0)["city"])
found = {"orders": [[state["number"], state["mood"].strip()] for state in orders], "city": described.model_dump()}
print(json.dumps(found, ensure_ascii=False))
