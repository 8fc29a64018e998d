"""A workload of long documents that share no prefix: find one delivery in a depot's log, and extract its ten fields.

A prompt has about 2,000 tokens and a reply about 100. Logs are built from known values, so that replies can be scored,
and are made up. Each case has one short worked example of its own, which no cache can have seen.
"""

import json
import random
from typing import Any

from benchmarks.workload import Case, Workload

_NOTES = 113  # In a log, around its delivery.
_FIRST = ("Maria", "James", "Aiko", "Omar", "Lena", "Pedro", "Nadia", "Tom", "Grace", "Ivan", "Chloe", "Ravi")
_LAST = ("Lopez", "Carter", "Tanaka", "Hassan", "Fischer", "Silva", "Petrov", "Walsh", "Okafor", "Moreau")
_FIRMS = ("Northwind Freight", "Blue Heron Cargo", "Oakfield Haulage", "Red Kite Transport", "Stonebridge Lines")
_CITIES = ("Lisbon", "Hamburg", "Glasgow", "Turin", "Antwerp", "Krakow", "Bergen", "Valencia", "Lyon", "Vienna")
_GOODS = ("ceramic floor tiles", "frozen green peas", "copper water pipes", "cotton bath towels", "glass jam jars")
_DAMAGES = (
    "two corners of the top layer were crushed",
    "the wrapping was torn along one side",
    "rain had soaked through the lowest boxes",
    "several labels could no longer be read",
)
_DELIVERY = (
    "Delivery {delivery_id} came on {date} from {origin}. The carrier was {carrier} and the driver was {driver}. "
    "It held {pallets} pallets of {goods}, with a weight of {weight_kg} kg. The damage was that {damage}. "
    "It was signed by {signed_by}."
)
_WORKERS = ("The night shift", "A contractor", "The safety officer", "The morning crew", "An apprentice", "The foreman")
_CHORES = ("cleaned", "inspected", "repainted", "repaired", "measured", "photographed", "tested", "locked")
_THINGS = ("the north gate", "the cold room", "the sprinklers", "the battery charger", "the ramp", "the fire doors")
_OUTCOMES = (
    "and found nothing out of order",
    "and will look again next week",
    "before the lunch break began",
    "as the monthly plan requires",
    "and left a note for the office",
    "while the yard was still quiet",
)


def schema(variation: int = 0) -> dict[str, Any]:
    name = {"type": "string", "maxLength": 40}
    properties = {
        "delivery_id": {"type": "string", "pattern": "^DEL-[0-9]{5}$"},
        "date": {"type": "string", "pattern": "^[0-9]{4}-[0-9]{2}-[0-9]{2}$"},
        **dict.fromkeys(("origin", "carrier", "driver"), name),
        "pallets": {"type": "integer", "minimum": 1, "maximum": 99 + variation},
        "goods": name,
        "weight_kg": {"type": "integer", "minimum": 1, "maximum": 9999},
        "damage": {"type": "string", "maxLength": 80},
        "signed_by": name,
    }
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def _log(choose: random.Random, notes: int) -> tuple[str, dict[str, Any]]:
    """Write a log with one delivery somewhere among its notes. Return it and the delivery's fields."""
    fields = {
        "delivery_id": f"DEL-{choose.randrange(10_000, 100_000)}",
        "date": f"{choose.randrange(2015, 2026)}-{choose.randrange(1, 13):02}-{choose.randrange(1, 29):02}",
        "origin": choose.choice(_CITIES),
        "carrier": choose.choice(_FIRMS),
        "driver": f"{choose.choice(_FIRST)} {choose.choice(_LAST)}",
        "pallets": choose.randrange(2, 30),
        "goods": choose.choice(_GOODS),
        "weight_kg": choose.randrange(200, 9000),
        "damage": choose.choice(_DAMAGES),
        "signed_by": f"{choose.choice(_FIRST)} {choose.choice(_LAST)}",
    }
    lines = [" ".join(map(choose.choice, (_WORKERS, _CHORES, _THINGS, _OUTCOMES))) + "." for _ in range(notes)]
    lines.insert(choose.randrange(notes + 1), _DELIVERY.format(**fields))
    return "\n".join([*lines, "Extract the delivery as JSON."]), fields


def case(number: int, _examples: int = 0) -> Case:
    choose = random.Random(f"log {number}")
    (example, answer), (log, fields) = _log(choose, 2), _log(choose, _NOTES)
    chat = [
        {"role": "system", "content": f"{choose.getrandbits(32):08x} is the depot whose logs you read."},
        {"role": "user", "content": example},
        {"role": "assistant", "content": json.dumps(answer)},
        {"role": "user", "content": log},
    ]
    return Case(chat, fields)


WORKLOAD = Workload(case, schema, {})
