"""Sends a batch's rows, many at once, and tells a row's own fault from one that would fail every row."""

import asyncio
import json
from collections import deque
from collections.abc import AsyncGenerator, Sequence
from typing import Any, NamedTuple

from guiderail.client import server_root
from guiderail.commands.common import CommandError
from guiderail.commands.files import messages_of
from guiderail.commands.openai_batch import CHAT, BatchRequest
from guiderail.commands.results import Result, Status
from guiderail.commands.rows import InputRow
from guiderail.http import ApiError, Http, Json

_PAUSES = (0.5, 1, 2, 4, 8)  # Seconds, before each new try at a server that is full or away.
_AHEAD = 8  # Times the concurrency: how many rows may be begun while the first unwritten one is slow.


class BatchJob(NamedTuple):
    """The rows to send, and what the flags add to each."""

    rows: Sequence[InputRow]
    fields: Json  # What the flags add to every request.
    system: str | None
    has_constraint: bool  # Whether that holds a constraint,
    is_json: bool  # and whether it is a JSON Schema.
    min_confidence: float | None = None

    def request(self, row: InputRow) -> BatchRequest:
        if isinstance(row.prompt, BatchRequest):
            return row.prompt.with_fields(self.fields)
        return BatchRequest(CHAT, {"messages": messages_of(row.prompt, self.system), **self.fields})


class Sender:
    """Sends a job's rows, and tries again while the server is full or away."""

    def __init__(self, job: BatchJob, url: str, api_key: str | None) -> None:
        self._job, self._root, self._http = job, server_root(url), Http(api_key, 3600)
        self._has_one_model = len({repr(job.request(row).body.get("model")) for row in job.rows if not row.error}) == 1

    async def results(self, keys: Sequence[str], start: int, concurrency: int) -> AsyncGenerator[Result]:
        """Yield the results of the rows from `start` on, in order.

        It raises if a fault is not a row's own, so that a run can resume.
        """
        semaphore, begun = asyncio.Semaphore(concurrency), deque[asyncio.Task[Result]]()
        try:
            for row, key in zip(self._job.rows[start:], keys[start:], strict=True):
                begun.append(asyncio.create_task(self._result(row, key, semaphore)))
                if len(begun) > _AHEAD * concurrency:
                    yield await begun.popleft()
            while begun:
                yield await begun.popleft()
        finally:
            for task in begun:
                task.cancel()
            await asyncio.gather(*begun, return_exceptions=True)
            await self._http.aclose()

    async def _result(self, row: InputRow, key: str, semaphore: asyncio.Semaphore) -> Result:
        if row.error:
            return Result("error", error=row.error)
        request = self._job.request(row)
        try:
            async with semaphore:
                reply = await self._post(request, key)
        except ApiError as error:
            if error.code == "model_not_found" and self._has_one_model:
                raise CommandError(f"{error}; --field model=NAME sends every row to that") from None
            if not self._is_fault_of(row, error):
                raise
            return Result("error", error=str(error), reply=error)
        try:
            result = _outcome(request, reply, self._job.is_json or request.asks_for_json)
        except (AttributeError, LookupError, TypeError):
            raise CommandError(f"{self._root} does not answer as OpenAI's API does") from None
        if self._job.min_confidence is None or result.error:
            return result
        if result.confidence is not None:
            return result.with_doubts(self._job.min_confidence)
        if self._job.has_constraint:  # To go on would pass every row as beyond doubt.
            raise CommandError(f"{self._root} gives no field_confidence, which --min-confidence needs")
        return Result("error", error="its reply has no confidence, which --min-confidence needs", reply=reply)

    def _is_fault_of(self, row: InputRow, error: ApiError) -> bool:
        """Tell whether an error comes from this row, and not from the server or a flag that all rows share."""
        if error.status not in (400, 413, 500) and not (error.status == 404 and error.code):
            return False
        is_setting = (error.param or "").partition(".")[0] in self._job.fields
        has_fields = isinstance(row.prompt, BatchRequest)
        match error.code:
            case "invalid_grammar" | "grammar_not_found" if not error.param:
                return not self._job.has_constraint
            case "invalid_grammar" | "grammar_not_found" | "unsupported_parameter":
                return has_fields and not is_setting
            case "budget_too_small":
                return has_fields or not self._job.fields["max_tokens"]
        return error.code is not None or not is_setting

    async def _post(self, request: BatchRequest, key: str) -> Json:
        url, headers, pauses = self._root + request.route, {"X-Request-Id": key}, iter(_PAUSES)
        while True:
            try:
                reply: Json = await self._http.acall("POST", url, json=request.body, headers=headers)
                return reply
            except ApiError as error:
                if error.status not in (None, 429, 500, 502, 503, 504) or (pause := next(pauses, None)) is None:
                    raise
                await asyncio.sleep(pause)


def _outcome(request: BatchRequest, reply: Json, is_json: bool) -> Result:
    """Make a result of a reply. Several choices give a list of outputs, and their notes together."""
    choices = reply.get("choices") or [reply]  # A reply of the Responses API stands for its one choice.
    is_short = any(one.get("finish_reason") == "length" or one.get("status") == "incomplete" for one in choices)
    if is_short and request.body.get("on_budget") == "cut":
        return Result("error", error="the reply was cut at its budget", reply=reply)
    has_prose = request.body.get("tail") or request.body.get("echo")
    try:
        outputs = [_output(choice, is_json and not has_prose) for choice in choices]
    except ValueError:
        return Result("error", error="the reply is not JSON", reply=reply)
    details = [choice.get("guiderail") or {} for choice in choices]
    closed, overruled, relaxed = (
        [note for one in details for note in one.get(name) or ()]
        for name in ("closed_fields", "overruled_fields", "relaxed_violations")
    )
    is_closed = any(one.get("closed_early") for one in details)
    status: Status = "closed" if is_closed else "overruled" if overruled else "ok"
    output = outputs if len(outputs) > 1 else outputs[0]
    return Result(status, output, closed, overruled, relaxed, reply=reply, confidence=_confidence(details))


def _confidence(details: Sequence[Json]) -> dict[str, float] | None:
    """Gather the choices' confidences. Where several have a pointer, the least counts."""
    given = [one["confidence"] for one in details if one.get("confidence") is not None]
    return {pointer: min(one.get(pointer, 1) for one in given) for own in given for pointer in own} if given else None


def _output(choice: Json, is_json: bool) -> Any:
    """Return a choice's tool calls, or else its text, which is parsed if it `is_json`."""
    if "output" in choice:
        calls = [item for item in choice["output"] if "call_id" in item]
        text = "".join(part["text"] for item in choice["output"] if "role" in item for part in item["content"])
    elif "message" in choice:
        calls, text = choice["message"].get("tool_calls"), choice["message"]["content"] or ""
    else:
        calls, text = None, choice["text"]
    return calls or (json.loads(text) if is_json else text)
