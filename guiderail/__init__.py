"""A typed client for a Guiderail server, the engine in process, and a language for programs under SGLang's names.

The names exported here are public. The modules behind them are not.
"""

from guiderail.client import AsyncClient, Client
from guiderail.dsl.choices import greedy_token_selection, token_length_normalized, unconditional_likelihood_normalized
from guiderail.dsl.endpoint import RuntimeEndpoint, set_default_backend
from guiderail.dsl.expressions import assistant, gen, select, system, user
from guiderail.dsl.program import function
from guiderail.dsl.state import State
from guiderail.exchanges import Field, Reply, Version
from guiderail.http import ApiError
from guiderail.llm import LLM

__all__ = [
    "LLM",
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
    "greedy_token_selection",
    "select",
    "set_default_backend",
    "system",
    "token_length_normalized",
    "unconditional_likelihood_normalized",
    "user",
]
