"""A typed client for a Guiderail server, and a language for programs of many calls, under SGLang's names.

The names exported here are public. The modules behind them are not.
"""

from guiderail.client import AsyncClient, Client
from guiderail.dsl.endpoint import RuntimeEndpoint, set_default_backend
from guiderail.dsl.expressions import assistant, gen, select, system, user
from guiderail.dsl.program import function
from guiderail.dsl.state import State
from guiderail.exchanges import Field, Reply, Version
from guiderail.http import ApiError

__all__ = [
    "ApiError",
    "AsyncClient",
    "Client",
    "Field",
    "Reply",
    "RuntimeEndpoint",
    "State",
    "Version",
    "assistant",
    "function",
    "gen",
    "select",
    "set_default_backend",
    "system",
    "user",
]
