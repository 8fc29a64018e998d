"""The reference workload: extract six fields from a support ticket, after three worked examples.

Tickets are built from known values, so that replies can be scored. Names and products are made up.
"""

import json
import random
from typing import Any, NamedTuple

from benchmarks.workload import Case, Workload

_FIRST = ("Maria", "James", "Aiko", "Omar", "Lena", "Pedro", "Nadia", "Tom", "Grace", "Ivan", "Chloe", "Ravi")
_LAST = ("Lopez", "Carter", "Tanaka", "Hassan", "Fischer", "Silva", "Petrov", "Walsh", "Okafor", "Moreau")
_PRODUCTS = ("desk lamp", "coffee grinder", "wireless mouse", "office chair", "water bottle", "laptop stand")
_PROBLEMS = (
    "the box arrived crushed",
    "the wrong colour was sent",
    "a part is missing",
    "it stopped working after a day",
    "I was charged twice",
    "the delivery is a week late",
)
_PRIORITIES = ("low", "medium", "high")
_TEMPLATES = (
    "Hello, this is {customer}. I bought {quantity} of the {product} in order {order_id}, and {problem}. "
    "Please treat this as {priority} priority.",
    "My name is {customer} and my order is {order_id}. It was for {quantity} of the {product}, but {problem}. "
    "The priority is {priority}.",
    "This has {priority} priority. Order {order_id} had {quantity} of the {product}, and sadly {problem}. "
    "Kind regards, {customer}.",
)


class Ticket(NamedTuple):
    text: str
    fields: dict[str, Any]


def schema(variation: int = 0) -> dict[str, Any]:
    properties = {
        "customer": {"type": "string", "maxLength": 40},
        "order_id": {"type": "string", "pattern": "^ORD-[0-9]{5}$"},
        "product": {"type": "string", "maxLength": 40},
        "quantity": {"type": "integer", "minimum": 1, "maximum": 99 + variation},
        "problem": {"type": "string", "maxLength": 80},
        "priority": {"enum": list(_PRIORITIES)},
    }
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def ticket(number: int) -> Ticket:
    choose = random.Random(f"ticket {number}")
    fields = {
        "customer": f"{choose.choice(_FIRST)} {choose.choice(_LAST)}",
        "order_id": f"ORD-{choose.randrange(10_000, 100_000)}",
        "product": choose.choice(_PRODUCTS),
        "quantity": choose.randrange(2, 30),
        "problem": choose.choice(_PROBLEMS),
        "priority": choose.choice(_PRIORITIES),
    }
    return Ticket(_TEMPLATES[number % len(_TEMPLATES)].format(**fields), fields)


def case(number: int, examples: int = 3) -> Case:
    chat = [{"role": "system", "content": "Extract the support ticket as JSON."}]
    for example in map(ticket, range(-examples, 0)):
        chat.append({"role": "user", "content": example.text})
        chat.append({"role": "assistant", "content": json.dumps(example.fields)})
    asked = ticket(number)
    return Case([*chat, {"role": "user", "content": asked.text}], asked.fields)


WORKLOAD = Workload(case, schema, {})
