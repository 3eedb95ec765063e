"""Errors, in the shape of the protocol that the client speaks."""

import json
from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.types import Scope

from flashover.frontend.attachments import AttachmentRefused
from flashover.frontend.frontend import ContextExceeded
from flashover.spec.errors import EngineError, InvalidRequest

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_ANTHROPIC_NOUNS = {"image": "image", "document": "PDF"}


def speaks_anthropic(scope: Scope) -> bool:
    path = scope["path"]
    if path.startswith("/v1/models"):  # the one route that the protocols share
        return b"anthropic-version" in dict(scope["headers"])
    return bool(path.startswith("/v1/messages"))


class ApiError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        self.status, self.message, self._code, self._param = status, message, code, param

    def body(self, anthropic: bool = False) -> dict[str, Any]:
        if anthropic:
            kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
            return {"type": "error", "error": {"type": kind, "message": self.message}}
        kind = "rate_limit_error" if self.status == 429 else "invalid_request_error"
        kind = kind if self.status < 500 else "server_error"
        return {"error": {"message": self.message, "type": kind, "param": self._param, "code": self._code}}

    def response(self, scope: Scope, headers: Mapping[str, str] | None = None) -> Response:
        headers = {**({"Retry-After": "1"} if self.status in (429, 503) else {}), **(headers or {})}
        # The message may quote the request, and escaping to ASCII is safe for whatever that holds.
        return Response(json.dumps(self.body(speaks_anthropic(scope))), self.status, headers, "application/json")


def handle_errors(app: FastAPI) -> None:
    async def answer(request: Request, error: Exception) -> Response:
        headers = None
        match error:
            case ApiError():
                failure = error
            case HTTPException():
                failure = ApiError(error.status_code, f"{error.detail}: {request.method} {request.scope['path']}")
                headers = error.headers
            case ContextExceeded():
                # Agents compact their history when they see this code, or the words that their protocol's maker uses.
                message = str(error)
                if speaks_anthropic(request.scope):
                    message = f"prompt is too long: {error.tokens} tokens > {error.context} maximum. {message}"
                elif request.scope["path"] == "/v1/responses":
                    message = f"Your input exceeds the context window of this model. {message}"
                failure = ApiError(400, message, "context_length_exceeded")
            case AttachmentRefused() if speaks_anthropic(request.scope) and error.kind in _ANTHROPIC_NOUNS:
                # At these words Claude Code drops the file. Otherwise it joins each later message to the refused one.
                failure = ApiError(400, f"Could not process {_ANTHROPIC_NOUNS[error.kind]}. {error}")
            case _:
                failure = ApiError(400 if isinstance(error, InvalidRequest) else 500, str(error))
        return failure.response(request.scope, headers)

    for kind in ApiError, HTTPException, InvalidRequest, EngineError:
        app.add_exception_handler(kind, answer)
