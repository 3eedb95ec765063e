"""What every request passes first. It refuses before a body is read, and keeps what is sent out of the log."""

import hashlib
import hmac
import logging
import os
import traceback
from collections.abc import Sequence

from fastapi import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from flashover.frontend import request_limits
from flashover.server.errors import ApiError
from flashover.server.page import page
from flashover.server.status import Status

log = logging.getLogger("flashover")

OPEN_PATHS = ("/health", "/live", "/metrics")
_CHALLENGE = {"WWW-Authenticate": "Bearer"}


def tenant_of(key: str) -> str:
    """A name for a key's holder, under which what is cached or stored is kept apart."""
    return hashlib.sha256(b"tenant " + os.fsencode(key.strip())).hexdigest()[:32]


class Gate:
    def __init__(self, app: ASGIApp, keys: Sequence[str], status: Status) -> None:
        self._app, self._status = app, status
        self._tenants = {os.fsencode(key.strip()): tenant_of(key) for key in keys}
        self._bytes = 0  # of the open requests' bodies

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in OPEN_PATHS:
            return await self._app(scope, receive, send)
        if refusal := self._refusal(scope):
            return await refusal(scope, receive, send)
        size, started, work = 0, False, scope["method"] == "POST"

        async def receive_counted() -> Message:
            nonlocal size
            message = await receive()
            if body := message.get("body"):
                size += len(body)
                self._bytes += len(body)
                if error := self._too_much(size):
                    raise error
            return message

        async def send_noted(message: Message) -> None:
            nonlocal started
            started = True
            await send(message)

        self._status.open_requests += work
        try:
            await self._app(scope, receive_counted, send_noted)
        except Exception as error:  # its message may quote a prompt, so only the frames are logged
            frames = "".join(traceback.format_tb(error.__traceback__)).rstrip()
            log.error("A request failed with %s. Please report this:\n%s", type(error).__name__, frames)
            if not started:
                failure = ApiError(500, "The server failed on this request. Its log has the details.")
                await failure.response(scope)(scope, receive, send)
        finally:
            self._status.open_requests -= work
            self._bytes -= size

    def _refusal(self, scope: Scope) -> Response | None:
        headers = dict(scope["headers"])
        scope["tenant"] = self._tenant(headers)
        if scope["tenant"] is None:
            if scope["path"] == "/":  # a browser cannot send the key yet. The page holds no data, and asks for it
                return page(401, _CHALLENGE)
            message = (
                "The API key is missing or wrong. Send the header 'Authorization: Bearer KEY' or 'x-api-key: KEY'."
            )
            return ApiError(401, message, "invalid_api_key").response(scope, _CHALLENGE)
        if scope["method"] != "POST":
            return None
        if self._status.draining:
            return ApiError(503, "This server is shutting down. Try again.").response(scope, {"Connection": "close"})
        error = self._too_much(int(headers.get(b"content-length", 0)))
        return error.response(scope) if error else None

    def _tenant(self, headers: dict[bytes, bytes]) -> str | None:
        """It is empty where no key is needed, and None for a key that is missing or wrong."""
        if not self._tenants:
            return ""
        scheme, _, bearer = headers.get(b"authorization", b"").partition(b" ")
        offered = bearer if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b"")
        found = [
            own for each in offered for key, own in self._tenants.items() if hmac.compare_digest(each.strip(), key)
        ]
        return found[0] if found else None

    def _too_much(self, size: int) -> ApiError | None:
        if size > request_limits.BODY_BYTES:
            return ApiError(413, f"The body is larger than {request_limits.BODY_BYTES >> 20} MiB. Send less.")
        if self._bytes > request_limits.OPEN_BODY_BYTES or self._status.open_requests > request_limits.OPEN_REQUESTS:
            return ApiError(429, "The server holds all the requests that it can. Try again shortly.")
        return None
