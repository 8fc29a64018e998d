"""vLLM's `/tokenize` and `/detokenize`."""

from aiohttp import web
from pydantic import ConfigDict, StrictInt

from decode_service.api.bodies import ChatBody, Message
from decode_service.api.errors import ApiError
from decode_service.api.intake import Intake
from decode_service.api.parsing import Fields, Items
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


async def tokenize(backend: Backend, intake: Intake, request: web.Request) -> web.Response:
    prompts = backend.prompts
    async with intake.receive(request) as (fields, lane):
        body = await lane.run(TokenizeBody.of, fields)
        if (body.prompt is None) == (body.messages is None):
            raise ApiError("a request takes either prompt or messages", "prompt")
        if (text := body.prompt) is None:
            chat = await lane.run(ChatBody.of, fields)
            text = await lane.run(prompts.template.render, chat, await backend.guide(chat))
        adds = body.messages is None if body.add_special_tokens is None else body.add_special_tokens
        tokens = await lane.run(prompts.encode, text, "prompt", add_special_tokens=adds, must_fit=False)
        pieces = await lane.run(list, map(prompts.piece, tokens)) if body.return_token_strs else None
    counts = {"count": len(tokens), "max_model_len": prompts.context}
    return web.json_response({**counts, "tokens": tokens, "token_strs": pieces, "prompt": text})


async def detokenize(backend: Backend, intake: Intake, request: web.Request) -> web.Response:
    async with intake.receive(request) as (fields, lane):
        body = await lane.run(DetokenizeBody.of, fields)
        return web.json_response({"prompt": await lane.run(backend.prompts.decode, body.tokens, "tokens")})
