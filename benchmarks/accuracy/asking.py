"""Sends cases to an OpenAI-compatible server, under their constraints or free of them."""

import asyncio
import json
import secrets
import time
from collections.abc import Sequence
from typing import NamedTuple

import aiohttp

from benchmarks.accuracy.cases import Case, Json


class Server(NamedTuple):
    name: str
    url: str  # Ends with `/v1`.
    extra: Json  # More fields for each request.
    is_free: bool = False


class Run(NamedTuple):
    """One server's replies to one task. A call is written as the JSON of its name and arguments."""

    server: str
    task: str
    replies: dict[str, str]  # By the id of the case.
    seconds: float


async def ask(server: Server, cases: Sequence[Case], concurrency: int) -> Run:
    """Send a task's cases to one server. A new salt keeps an earlier run's prompts out of its cache."""
    gate, timeout = asyncio.Semaphore(concurrency), aiohttp.ClientTimeout(total=1800)
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True), timeout=timeout) as session:
        async with session.get(f"{server.url}/models", raise_for_status=True) as response:
            shared = {"model": (await response.json())["data"][0]["id"], "cache_salt": secrets.token_hex()}

        async def post(url: str, body: Json) -> Json:
            async with session.post(url, json={**body, **shared, **server.extra}) as response:
                reply: Json = await response.json()
                return reply

        async def reply_to(case: Case) -> str:
            body = case.body()
            async with gate:
                if not server.is_free:
                    return _text(await post(f"{server.url}/chat/completions", body))
                prompt = await post(f"{server.url.removesuffix('/v1')}/tokenize", body)
                free = {"prompt": prompt.get("tokens"), **{name: body[name] for name in ("temperature", "max_tokens")}}
                return _text(await post(f"{server.url}/completions", free) if "tokens" in prompt else prompt)

        start = time.perf_counter()
        texts = await asyncio.gather(*map(reply_to, cases))
        replies = {case.id: text for case, text in zip(cases, texts, strict=True)}
        return Run(server.name, cases[0].task, replies, time.perf_counter() - start)


def _text(reply: Json) -> str:
    """Fetch the text of one reply. A refusal is a wrong answer."""
    match reply.get("choices"):
        case [{"text": str(text)}]:
            return text
        case [{"message": {"tool_calls": [{"function": called}, *_]}}]:
            return f'{{"name": {json.dumps(called["name"])}, "arguments": {called["arguments"]}}}'
        case [{"message": message}]:
            return message["content"] or ""
    print(f"refused: {reply!s:.300}")
    return ""
