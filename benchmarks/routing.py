"""A workload that copies little from its prompt: pick a team for a message, and give a reason in one's own words.

Messages are built from known topics, so that the choice can be scored. They are made up.
"""

import json
import random
from typing import Any

from benchmarks.workload import Case, Workload

_TOPICS = {
    "billing": (
        "My card was charged {count} times for one payment.",
        "The invoice for {month} shows the wrong price.",
        "I am still waiting for my refund of {count}0 dollars.",
    ),
    "shipping": (
        "My parcel has not moved for {count} days.",
        "The courier left my package at the wrong address in {month}.",
        "Only {count} of my boxes were delivered.",
    ),
    "technical": (
        "The app has crashed {count} times since the update.",
        "Your website shows error {count}03 when I upload a file.",
        "Since {month} the software freezes on start.",
    ),
}
_OPENINGS = ("Hello.", "Good morning.", "Dear support,", "Hi there!", "Sorry to bother you.")
_CLOSINGS = ("What can be done?", "Please help.", "Thanks in advance.", "I hope to hear from you soon.")
_MONTHS = ("January", "March", "May", "July", "September", "November")
_EXAMPLES = (
    (
        "Why did my subscription fee go up?",
        "billing",
        "A question about money owed needs someone who can see the account.",
    ),
    ("When will my order arrive?", "shipping", "Only the people who deal with carriers can trace goods in transit."),
    ("The save button does nothing.", "technical", "This sounds like a defect that an engineer should reproduce."),
)


def schema(variation: int = 0) -> dict[str, Any]:
    properties = {"team": {"enum": list(_TOPICS)}, "reason": {"type": "string", "maxLength": 1000 + variation}}
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def case(number: int, examples: int = 3) -> Case:
    choose = random.Random(f"message {number}")
    team = choose.choice(list(_TOPICS))
    topic = choose.choice(_TOPICS[team]).format(count=choose.randrange(2, 10), month=choose.choice(_MONTHS))
    chat = [{"role": "system", "content": "Route the message to billing, shipping or technical. Say why, as JSON."}]
    for index in range(examples):
        text, answer, reason = _EXAMPLES[index % len(_EXAMPLES)]
        chat.append({"role": "user", "content": text})
        chat.append({"role": "assistant", "content": json.dumps({"team": answer, "reason": reason})})
    asked = f"Case {number}. {choose.choice(_OPENINGS)} {topic} {choose.choice(_CLOSINGS)}"
    return Case([*chat, {"role": "user", "content": asked}], {"team": team})


WORKLOAD = Workload(case, schema, {"task_kind": "mixed"})  # Other servers ignore the field.
