"""The errors with which a request is refused."""

from typing import Self

from decode_service.grammars.link import RefusedError


class RequestError(Exception):
    """A request cannot be served. `param` names the field at fault, and `code` the kind of fault."""

    def __init__(self, message: str, param: str | None = None, *, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code

    @classmethod
    def of_refusal(cls, error: RefusedError, context: str = "", param: str | None = None) -> Self:
        """Pass on the compiler's refusal of a grammar, after some `context` that says which grammar it was."""
        return cls(f"{context}{error}", param, code=error.reason)


def unsupported(param: str, advice: str = "") -> RequestError:
    """Make the error for a field that would change the reply, and so must not be ignored."""
    return RequestError(f"{param} is not supported{advice and ': '}{advice}", param, code="unsupported_parameter")
