"""A failed request, in the form of the API that it was made to."""

from pathlib import Path
from typing import Annotated, TypeVar

from pydantic import Field, ValidationError

from ..formats.errors import DFlashError
from ..runtime.text.prompts import PromptTooLong

T = TypeVar("T")
# A list in a body. Its check ends at the first fault, since listing all could take seconds.
ListOf = Annotated[list[T], Field(fail_fast=True)]

_CAUSE_LENGTH = 2000
_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


class ApiError(Exception):
    """`param` is the field at fault."""

    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.message, self.param, self.code = status, message, param, code
        self.type = _TYPES.get(status, "invalid_request_error")

    def for_openai(self) -> dict[str, object]:
        """Its body on every route but Anthropic's."""
        details = {"message": self.message, "type": self.type}
        return {"error": details | {"param": self.param, "code": self.code}}

    def for_anthropic(self) -> dict[str, object]:
        """Its body on `/v1/messages`."""
        return {"type": "error", "error": {"type": self.type, "message": self.message}}


def internal_error() -> ApiError:
    """What a client is told of a fault in the server."""
    return ApiError(500, "The server failed. Its log has the details.")


def client_left(dropped: bool) -> ApiError:
    """For the log alone. 499 is what nginx logs for a client that has left."""
    if dropped:
        return ApiError(408, "The client stalled, and its connection was closed.")
    return ApiError(499, "The client left.")


def invalid_body(error: ValidationError) -> ApiError:
    """The first fault that pydantic found."""
    first = error.errors(include_input=False, include_url=False)[0]
    field = ".".join(map(str, first["loc"]))[:200]
    return ApiError(400, f"{field or 'body'}: {first['msg']}.", field or None)


def refusal(error: DFlashError, model: Path, status_if_model: int) -> ApiError:
    """The library's error, without the server's folders."""
    if isinstance(error, PromptTooLong):
        # Agents shorten their history when they see this code, or these first words.
        message = f"prompt is too long: {error.cause}. {error.fix}"
        return ApiError(400, message, "prompt", "context_length_exceeded")
    # It may quote megabytes of the request.
    cause = error.cause[:_CAUSE_LENGTH]
    if error.subject == str(model):
        return ApiError(status_if_model, str(DFlashError(model.name, cause, error.fix)))
    return ApiError(400, str(DFlashError(error.subject, cause, error.fix)), error.subject)
