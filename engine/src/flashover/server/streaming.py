"""Sends a generation as one JSON body or as server-sent events, and abandons it as soon as the client leaves."""

import asyncio
import time
from collections.abc import AsyncGenerator, Coroutine, Iterable
from contextlib import aclosing
from typing import Any

import msgspec
from fastapi import Response
from starlette.types import Receive, Scope, Send

from flashover.frontend.output import Output, join
from flashover.server.errors import ApiError, speaks_anthropic
from flashover.server.protocols.base import Encoder, Json
from flashover.spec.errors import EngineError, FlashoverError

KEEP_ALIVE = 10.0  # seconds of silence; proxies give up on a stream after 30 or 60

_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
]


async def unless_the_client_leaves(work: Coroutine[Any, Any, None], receive: Receive) -> bool:
    """Return whether the work was finished. It is cancelled if the client leaves first."""

    async def leave() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    tasks = asyncio.create_task(work), asyncio.create_task(leave())
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
    for task in done:
        task.result()
    return tasks[0] in done


class GenerationResponse(Response):
    def __init__(self, encoder: Encoder, outputs: AsyncGenerator[Output], stream: bool) -> None:
        super().__init__()
        self._encoder, self._outputs, self._stream = encoder, outputs, stream
        self._spoke = time.monotonic()
        for choice in encoder.choices:
            choice.previews = stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def answer() -> None:
            async with aclosing(self._outputs):
                await (self._send_events(scope, send) if self._stream else self._send_whole(scope, receive, send))

        try:
            await unless_the_client_leaves(answer(), receive)
        finally:
            if self._stream:
                self._encoder.close()

    async def _send_whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        def render(pieces: list[Output]) -> bytes:
            return msgspec.json.encode(self._encoder.whole(join(pieces, len(self._encoder.choices))))

        try:
            content = await asyncio.to_thread(render, [output async for output in self._outputs])
            response = Response(content, headers=self._encoder.headers, media_type="application/json")
        except EngineError as error:
            response = ApiError(500, str(error)).response(scope)
        await response(scope, receive, send)

    async def _send_events(self, scope: Scope, send: Send) -> None:
        async def emit(data: bytes) -> None:
            if data:
                self._spoke = time.monotonic()
                await send({"type": "http.response.body", "body": data, "more_body": True})

        async def keep_alive() -> None:
            while True:
                await asyncio.sleep(self._spoke + KEEP_ALIVE - time.monotonic())
                if time.monotonic() >= self._spoke + KEEP_ALIVE:
                    await emit(_frame(encoder.waiting()) or b": keep-alive\n\n")

        encoder = self._encoder
        headers = _EVENT_HEADERS + [(name.encode(), value.encode()) for name, value in encoder.headers.items()]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        keeper = asyncio.create_task(keep_alive())
        try:
            async for output in self._outputs:
                events = encoder.events(output)
                await emit(await asyncio.to_thread(_frame, events) if encoder.slow else _frame(events))
            last = encoder.ending()
        except FlashoverError as error:
            last = encoder.failure(ApiError(500, str(error)).body(speaks_anthropic(scope)))
        finally:
            keeper.cancel()
        await send({"type": "http.response.body", "body": _frame(last) + encoder.last_words})


def _frame(events: Iterable[Json]) -> bytes:
    """Each event is encoded before the next is made, so an encoder may go on to change what it has yielded."""
    return b"".join(
        (b"event: %b\n" % event["type"].encode() if "type" in event else b"") + b"data: %b\n\n" % _encode(event)
        for event in events
    )


def _encode(event: Json) -> bytes:
    """Some clients split lines wherever Python's `splitlines` would, which is also at three characters past ASCII."""
    data = msgspec.json.encode(event)
    if not data.isascii():
        for character in "\x85\u2028\u2029":
            data = data.replace(character.encode(), b"\\u%04x" % ord(character))
    return data
