"""vLLM's `/tokenize` and `/detokenize`."""

import asyncio

from aiohttp import web
from pydantic import ConfigDict, StrictInt

from decode_service.api.bodies import ChatBody, Message
from decode_service.api.errors import ApiError
from decode_service.api.parsing import Fields, Items, read_object
from decode_service.api.preparation import Backend


class TokenizeBody(Fields):
    """With `messages`, it takes every field of a chat request, and gives the prompt which that would get."""

    model_config = ConfigDict(extra="allow")

    prompt: str | None = None
    messages: Items[Message] | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeBody(Fields):
    tokens: Items[StrictInt]


async def tokenize(backend: Backend, request: web.Request) -> web.Response:
    fields, prompts = await asyncio.to_thread(read_object, await request.read()), backend.prompts
    body = await asyncio.to_thread(TokenizeBody.of, fields)
    if (body.prompt is None) == (body.messages is None):
        raise ApiError("a request takes either prompt or messages", "prompt")
    if (text := body.prompt) is None:
        chat = await asyncio.to_thread(ChatBody.of, fields)
        text = await asyncio.to_thread(prompts.template.render, chat, await backend.guide(chat))
    adds = body.messages is None if body.add_special_tokens is None else body.add_special_tokens
    tokens = await asyncio.to_thread(prompts.encode, text, "prompt", add_special_tokens=adds)
    pieces = list(map(prompts.piece, tokens)) if body.return_token_strs else None
    counts = {"count": len(tokens), "max_model_len": prompts.context}
    return web.json_response({**counts, "tokens": tokens, "token_strs": pieces, "prompt": text})


async def detokenize(backend: Backend, request: web.Request) -> web.Response:
    def decode(data: bytes) -> str:
        return backend.prompts.decode(DetokenizeBody.of(read_object(data)).tokens, "tokens")

    return web.json_response({"prompt": await asyncio.to_thread(decode, await request.read())})
