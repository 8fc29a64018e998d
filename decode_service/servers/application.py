"""Builds the application that each API process serves."""

import logging
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from aiohttp import web

from decode_service.api.body_reader import TakeBytes
from decode_service.api.ledger import Ledger
from decode_service.api.offline import SERVED_MODEL
from decode_service.api.routes import Commons, InferenceApi
from decode_service.frontend.adapters import Adapters
from decode_service.frontend.prompts.chat_template import ChatTemplate
from decode_service.frontend.prompts.tokenizer import PromptTokenizer
from decode_service.frontend.served_model import ServedModel
from decode_service.grammars.store import SnapshotCache
from decode_service.metrics.tally import Tally
from decode_service.processes.engine_client import EngineClient
from decode_service.servers.settings import ServerSetup
from guiderail_shared.http.access import protect
from guiderail_shared.http.serving import FAILURE
from guiderail_shared.tokens.vocabulary import Vocabulary

_log = logging.getLogger(__name__)


class Parts(NamedTuple):
    """What a process has loaded or connected. In a secondary, the last three are calls to the first process."""

    tokenizer: Any
    vocabulary: Vocabulary
    max_model_len: int
    engine: EngineClient
    snapshots: SnapshotCache
    tally: Tally
    take_bytes: TakeBytes
    render_metrics: Callable[[], Awaitable[bytes]]
    adapters: Adapters


def application(setup: ServerSetup, parts: Parts) -> web.Application:
    config, (name, *aliases) = setup.config, setup.config.names
    model = ServedModel(
        name=name,
        vocabulary=parts.vocabulary,
        tokenizer=PromptTokenizer(parts.tokenizer, parts.vocabulary, parts.max_model_len, config.template),
        snapshots=parts.snapshots,
        engine=parts.engine,
        tally=parts.tally,
        adapters=parts.adapters,
        sampling_defaults=setup.sampling_defaults,
        aliases=aliases,
    )
    if setup.number == 0:
        _log_formats(model.tokenizer.template)
    ledger = Ledger(config.access.callers.values(), setup.ledger, setup.number, config.api_server_count)
    commons = Commons(ledger, parts.take_bytes, parts.render_metrics, setup.created)
    api = InferenceApi(model, config.max_num_queued, commons)
    app = api.application()
    protect(app, config.access, open_paths={"/health"}, writers=[route.handler for route in api.write_routes])
    app[FAILURE], app[SERVED_MODEL] = parts.engine.failure, model
    return app


def _log_formats(template: ChatTemplate) -> None:
    _log.info(
        "the format of tool calls is %(tool_call_parser)s, and of reasoning %(reasoning_parser)s", template.formats
    )
    for warning in template.warnings:
        _log.warning("%s", warning)
