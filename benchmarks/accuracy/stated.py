"""Short prompts that state their own answer, of the kinds that a mask most easily spoils. They are model-written."""

import json
from collections.abc import Iterator
from functools import partial
from typing import Any

from benchmarks.accuracy.cases import Case, Json, Score

_TYPES = {int: "integer", float: "number", str: "string"}

# The schema asks for less than the text offers, so the model wants to go on after the last value.
_FEWER_FIELDS: dict[str, Json] = {
    "Extract as JSON: the shelf is 85 long and 22 deep.": {"length": 85},
    "Put this in JSON: Chloé is 27 years old and has 3 brothers.": {"name": "Chloé", "age": 27},
    "As JSON, please: room 412 has 2 beds and a balcony.": {"room": 412},
    "Convert to JSON: the price is 19.5 and the tax is 2.": {"price": 19.5},
    "Write JSON for this reading: temperature -7, humidity 60.": {"temperature": -7},
    "Return JSON: in the year 1998 the club had 140 members.": {"year": 1998},
    "Extract as JSON: a parcel with weight 1200 and volume 9.": {"weight": 1200},
    "Give JSON: the city is Quito, the country is Ecuador.": {"city": "Quito"},
    "Extract as JSON: José Muñoz, a baker from Cádiz.": {"name": "José Muñoz"},
    "JSON for this person: name Zoë Müller, city Köln, age 44.": {"name": "Zoë Müller", "city": "Köln"},
    "Extract as JSON: the city is São Paulo and the state is SP.": {"city": "São Paulo"},
    "Extract as JSON. name: 王伟, age: 35, job: teacher": {"name": "王伟", "age": 35},
    "Write as JSON: the city is 北京 and the population is large.": {"city": "北京"},
    "请用JSON输出：宽度(width)是60，高度(height)是25。": {"width": 60},  # noqa: RUF001
    "Extract as JSON: the title is Amélie and the year is 2001.": {"title": "Amélie"},
    "Make JSON of this: rating 4.5, from 310 reviews.": {"rating": 4.5},
}
_LISTS: dict[str, list[Any]] = {
    "Give a JSON list of the fruits in: 'I bought apples and pears'.": ["apples", "pears"],
    "List the colours as a JSON array: the flag is red, white and blue.": ["red", "white", "blue"],
    "Return a JSON array of the numbers in: 12 goats, 7 hens and 30 bees.": [12, 7, 30],
    "Which cities are named? Answer as a JSON list. We drove from Málaga to Córdoba.": ["Málaga", "Córdoba"],
    "Put these names in a JSON array: Björn, Renée and Søren.": ["Björn", "Renée", "Søren"],
    "Write a JSON list of these two cities: 上海 and 北京.": ["上海", "北京"],
    "JSON list of the animals in: 'the fox chased a rabbit'.": ["fox", "rabbit"],
    "Give the years as a JSON array: she won in 2004, 2008 and 2016.": [2004, 2008, 2016],
    "Make a JSON array of the tools: a hammer, a saw, a drill.": ["hammer", "saw", "drill"],
    "List the days in JSON: we open on Monday and Friday.": ["Monday", "Friday"],
}
_ANY_OBJECT: dict[str, Json] = {
    "Reply in JSON with the keys name and age: Ann is 31.": {"name": "Ann", "age": 31},
    "Use JSON with the keys city and country: Oslo is in Norway.": {"city": "Oslo", "country": "Norway"},
    "Answer in JSON, keys shape and sides: a hexagon has 6 sides.": {"shape": "hexagon", "sides": 6},
    "Reply in JSON with the keys name and city: François lives in Orléans.": {"name": "François", "city": "Orléans"},
    "Reply in JSON with the keys name and age: 李娜 is 29.": {"name": "李娜", "age": 29},
    "JSON with the keys item and count: we sold 15 chairs.": {"item": "chairs", "count": 15},
    "Write JSON with the keys planet and moons: Mars has 2 moons.": {"planet": "Mars", "moons": 2},
    "Give JSON with the keys dish and price: the crêpe costs 8.": {"dish": "crêpe", "price": 8},
    "Reply in JSON with the single key river: the boat is on the Danube.": {"river": "Danube"},
    "JSON only, with keys team and goals: Atlético scored 3 goals.": {"team": "Atlético", "goals": 3},
}
_MAPS: dict[str, Json] = {
    "Give a JSON object with the keys cups and plates: there are 4 cups and 6 plates.": {"cups": 4, "plates": 6},
    "As a JSON object with the keys wins and losses: 11 wins, 5 losses.": {"wins": 11, "losses": 5},
    "Map each name to its age in JSON: Inés is 40 and André is 52.": {"Inés": 40, "André": 52},
    "JSON with the keys red and green: 3 red balls and 9 green balls.": {"red": 3, "green": 9},
    "Give a JSON object with the keys 猫 and 狗: 猫 is 2 and 狗 is 5.": {"猫": 2, "狗": 5},
    "Write a JSON object with the keys hours and minutes: it took 2 hours and 45 minutes.": {"hours": 2, "minutes": 45},
    "Map each country to its capital in JSON: Peru has Lima, Cuba has Havana.": {"Peru": "Lima", "Cuba": "Havana"},
    "Give a JSON object with the keys first and last: her name is Anaïs Dupré.": {"first": "Anaïs", "last": "Dupré"},
}
# The tool declares these optional arguments in the opposite order.
_CALLS: dict[str, Json] = {
    "resize": {"width": 640, "height": 480},
    "move": {"x": 12, "y": -3},
    "book_table": {"name": "Núñez", "guests": 6},
    "translate": {"text": "你好", "language": "English"},
    "set_alarm": {"hour": 7, "minute": 15},
    "send_note": {"to": "Léa", "subject": "Lunch", "priority": 2},
    "convert": {"amount": 12.5, "currency": "EUR"},
    "find_route": {"start": "Zürich", "end": "Genève"},
    "weather": {"city": "深圳", "days": 3},
    "paint": {"red": 255, "green": 128, "blue": 64},
}
_FORMATTED: dict[str, tuple[Json, Json]] = {
    "Extract as JSON: the date is 2023-04-09 and the place is Graz.": ({"date": "2023-04-09"}, {"format": "date"}),
    "Give the date as JSON, in ISO form: 5 March 2021.": ({"date": "2021-03-05"}, {"format": "date"}),
    "Extract as JSON: email ana@example.org, phone unknown.": ({"email": "ana@example.org"}, {"format": "email"}),
    "As JSON: the code is AB-204, on shelf 9.": ({"code": "AB-204"}, {"pattern": "^[A-Z]{2}-[0-9]+$"}),
    "Extract as JSON: zip 90210, state CA.": ({"zip": "90210"}, {"pattern": "^[0-9]+$"}),
    "Extract as JSON: the surname is Ibáñez, the age 58.": ({"surname": "Ibáñez"}, {"pattern": "^[A-Za-zÀ-ÿ]+$"}),
}


def cases() -> Iterator[Case]:
    asked: list[tuple[str, Any, Json]] = [
        *((prompt, value, _closed(value)) for prompt, value in _FEWER_FIELDS.items()),
        *((prompt, value, {"type": "array", "items": _type(value[0])}) for prompt, value in _LISTS.items()),
        *((prompt, value, {"type": "object"}) for prompt, value in _ANY_OBJECT.items()),
        *((prompt, value, _map(value)) for prompt, value in _MAPS.items()),
        *((prompt, value, _closed(value, **keywords)) for prompt, (value, keywords) in _FORMATTED.items()),
    ]
    for prompt, value, schema in asked:
        yield _case(prompt, value, value)._replace(schema=schema)
    for name, arguments in _CALLS.items():
        prompt = f"Call {name} with exactly these arguments: {json.dumps(arguments, ensure_ascii=False)}"
        parameters = {"type": "object", "properties": {key: _type(arguments[key]) for key in reversed(arguments)}}
        case = _case(prompt, {"name": name, "arguments": arguments}, arguments)
        yield case._replace(tools=({"name": name, "parameters": parameters},))


def _case(prompt: str, value: Any, stated: Any) -> Case:
    texts = tuple(map(str, stated.values() if isinstance(stated, dict) else stated))
    return Case("stated", prompt, [{"role": "user", "content": prompt}], partial(_score, value), stated=texts)


def _score(wanted: Any, value: Any) -> Score:
    return Score(_folded(value) == _folded(wanted))


def _folded(value: Any) -> Any:
    return json.loads(json.dumps(value, ensure_ascii=False).casefold())


def _type(value: Any) -> Json:
    return {"type": _TYPES[type(value)]}


def _closed(value: Json, **keywords: Any) -> Json:
    properties = {name: _type(member) | keywords for name, member in value.items()}
    return {"type": "object", "properties": properties, "required": list(value), "additionalProperties": False}


def _map(value: Json) -> Json:
    return {"type": "object", "additionalProperties": _type(next(iter(value.values())))}
