"""vLLM's `/tokenize` and `/detokenize`."""

from collections.abc import Iterable

from aiohttp import web
from pydantic import StrictInt

from decode_service.api.dialects.chat import request_of
from decode_service.api.intake import BodyReader
from decode_service.frontend.errors import RequestError
from decode_service.frontend.preparation import truncated
from decode_service.frontend.request.bodies import ChatBody, CompletionBody, Message
from decode_service.frontend.request.parsing import Fields, Items, Json
from decode_service.frontend.request.unread import Unread, ignored_fields, unread
from decode_service.frontend.served_model import ServedModel


class TokenizeBody(Fields):
    """With `messages`, it takes every field of a chat request, and gives the prompt which that would get."""

    model: str | None = None
    prompt: str | None = None
    messages: Items[Message] | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeBody(Fields):
    model: str | None = None
    tokens: Items[StrictInt]


async def tokenize(backend: ServedModel, intake: BodyReader, request: web.Request) -> web.Response:
    prompts = backend.prompts
    async with intake.receive(request) as (fields, lane):
        body = await lane.run(TokenizeBody.of, fields)
        if (body.prompt is None) == (body.messages is None):
            raise RequestError("a request takes either prompt or messages", "prompt")
        chat = None if body.messages is None else await lane.run(ChatBody.of, fields)
        own = await lane.run(_report, unread(chat or body, prompts.template.names))
        text = await lane.run(prompts.template.render, chat, await backend.guide(chat)) if chat else body.prompt or ""
        adds = body.messages is None if body.add_special_tokens is None else body.add_special_tokens
        tokens = await lane.run(prompts.encode, text, "prompt", add_special_tokens=adds, must_fit=False)
        tokens = truncated(tokens, request_of(chat), prompts.context) if chat else tokens
        pieces = await lane.run(list, map(prompts.piece, tokens)) if body.return_token_strs else None
    counts = {"count": len(tokens), "max_model_len": prompts.context}
    return web.json_response({**counts, "tokens": tokens, "token_strs": pieces, "prompt": text, **own})


async def detokenize(backend: ServedModel, intake: BodyReader, request: web.Request) -> web.Response:
    async with intake.receive(request) as (fields, lane):
        body = await lane.run(DetokenizeBody.of, fields)
        own = await lane.run(_report, unread(body))
        return web.json_response({"prompt": await lane.run(backend.prompts.decode, body.tokens, "tokens"), **own})


def _report(fields: Iterable[Unread]) -> Json:
    """Name the ignored fields. Nothing is generated here, so one that /v1/completions takes is never refused."""
    names = ignored_fields(
        Unread(one.path, None) if len(one.path) == 1 and one.path[0] in CompletionBody.model_fields else one
        for one in fields
        if len(one.path) > 1 or one.path[0] not in TokenizeBody.model_fields
    )
    return {"guiderail": {"ignored_fields": names}} if names else {}
