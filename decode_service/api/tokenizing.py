"""vLLM's `/tokenize` and `/detokenize`."""

from collections.abc import Iterable

from aiohttp import web
from pydantic import StrictInt

from decode_service.api.body_reader import BodyReader
from decode_service.api.dialects.chat import request_of
from decode_service.frontend.errors import RequestError
from decode_service.frontend.preparation import truncated
from decode_service.frontend.request.bodies import ChatBody, CompletionBody, Message
from decode_service.frontend.request.parsing import Fields, Items, Json
from decode_service.frontend.request.unread import Unread, ignored_fields, unread
from decode_service.frontend.served_model import ServedModel


class TokenizeBody(Fields):
    """The body of `/tokenize`: a `prompt`, or `messages`.

    With `messages`, it takes every field of a chat request, and the reply has the prompt which that request would get.
    """

    model: str | None = None
    prompt: str | None = None
    messages: Items[Message] | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeBody(Fields):
    """The body of `/detokenize`."""

    model: str | None = None
    tokens: Items[StrictInt]


async def tokenize(model: ServedModel, body_reader: BodyReader, http_request: web.Request) -> web.Response:
    tokenizer = model.tokenizer
    async with body_reader.receive(http_request) as (fields, lane):
        body = await lane.run(TokenizeBody.of, fields)
        if (body.prompt is None) == (body.messages is None):
            raise RequestError("a request takes either prompt or messages", "prompt")
        chat = None if body.messages is None else await lane.run(ChatBody.of, fields)
        extension = await lane.run(_ignored_report, unread(chat or body, tokenizer.template.names))
        if chat:
            constraints = await model.compile_constraints(chat, lane)
            lane = lane.with_more(constraints.shown_size)
            text = await lane.run(tokenizer.template.render, chat, constraints)
            lane = lane.with_more(max(len(text) - lane.size, 0))  # A template may add much text of its own.
        else:
            text = body.prompt or ""
        add_special_tokens = body.messages is None if body.add_special_tokens is None else body.add_special_tokens
        tokens = await lane.run(tokenizer.encode, text, "prompt", add_special_tokens=add_special_tokens, must_fit=False)
        tokens = truncated(tokens, request_of(chat), tokenizer.max_model_len) if chat else tokens
        pieces = await lane.run(list, map(tokenizer.piece, tokens)) if body.return_token_strs else None
    counts = {"count": len(tokens), "max_model_len": tokenizer.max_model_len}
    return web.json_response({**counts, "tokens": tokens, "token_strs": pieces, "prompt": text, **extension})


async def detokenize(model: ServedModel, body_reader: BodyReader, http_request: web.Request) -> web.Response:
    async with body_reader.receive(http_request) as (fields, lane):
        body = await lane.run(DetokenizeBody.of, fields)
        extension = await lane.run(_ignored_report, unread(body))
        return web.json_response({"prompt": await lane.run(model.tokenizer.decode, body.tokens, "tokens"), **extension})


def _ignored_report(fields: Iterable[Unread]) -> Json:
    """Build the `guiderail` object that names the ignored fields.

    Nothing is generated here, so a field that /v1/completions takes is never refused.
    """
    names = ignored_fields(
        Unread(one.path, None) if len(one.path) == 1 and one.path[0] in CompletionBody.model_fields else one
        for one in fields
        if len(one.path) > 1 or one.path[0] not in TokenizeBody.model_fields
    )
    return {"guiderail": {"ignored_fields": names}} if names else {}
