"""Both clients, with their replies and errors."""

import asyncio
import os
from typing import Literal

from pydantic import BaseModel

import guiderail

URL, REGISTRY_URL = os.environ["GUIDERAIL_URL"], os.environ["GUIDERAIL_REGISTRY_URL"]


class Order(BaseModel):
    product: Literal["lamp"]
    count: Literal[2]


with guiderail.Client(URL, registry_url=REGISTRY_URL, api_key="unused", timeout=200) as client:
    version = client.register("order", Order)
    subject, number, _ = version
    print(subject, number, version.reference)
    reply = client.generate("Two lamps", Order, registry=version.reference, max_tokens=100, temperature=0)
    print(repr(reply.value), reply.finish_reason, reply.usage["prompt_tokens"], reply.details["closed_fields"])
    print(client.generate([{"role": "user", "content": "Hello"}], {"const": 7}).text)
    print(list(client.stream_fields("Two lamps", Order, max_tokens=100)))
    for call in (lambda: client.generate("Hello", registry="nobody/1"), lambda: client.register("bad", {"type": 3})):
        try:
            call()
        except guiderail.ApiError as error:
            print(error.status, error.code)


async def main():
    async with guiderail.AsyncClient(f"{URL}/v1", registry_url=REGISTRY_URL) as client:
        print((await client.register("order", Order)).reference)
        print((await client.generate("Hello", {"const": [1, None]})).value)
        print([(field.pointer, field.value, field.is_closed) async for field in client.stream_fields("Hello", Order)])


asyncio.run(main())
