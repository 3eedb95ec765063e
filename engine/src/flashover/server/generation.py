"""A batch of choices, submitted together and read as one stream, from a thread or from an event loop.

Nothing is submitted until the stream is first read, and closing the stream aborts whatever has not finished.
"""

import asyncio
from collections.abc import AsyncGenerator, Generator
from contextlib import suppress
from queue import SimpleQueue

from flashover.server import limits
from flashover.server.choice import Choice
from flashover.server.client import Client, Event
from flashover.server.output import Output
from flashover.spec.errors import EngineError


class Generation:
    def __init__(self, client: Client, choices: list[Choice]) -> None:
        self.choices = choices
        self._client = client
        self._open = {choice.request.id: index for index, choice in enumerate(choices)}

    def stream(self) -> Generator[Output]:
        events: SimpleQueue[Event] = SimpleQueue()
        try:
            self._client.submit([choice.request for choice in self.choices], events.put)
            while self._open:
                if output := self._read(events.get()):
                    yield output
        finally:
            self._client.abort(list(self._open))

    async def stream_async(self) -> AsyncGenerator[Output]:
        events: asyncio.Queue[Event] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def deliver(event: Event) -> None:
            if events.qsize() < limits.UNREAD_UPDATES:
                events.put_nowait(event)
            elif events.qsize() == limits.UNREAD_UPDATES:  # the reader has not run since, so it is stuck sending
                events.put_nowait(EngineError("The client stopped reading its stream, so the request was ended."))
                self._client.abort(list(self._open))

        def listen(event: Event) -> None:
            with suppress(RuntimeError):  # the loop has closed, and nobody is left to tell
                loop.call_soon_threadsafe(deliver, event)

        try:
            self._client.submit([choice.request for choice in self.choices], listen)
            while self._open:
                if output := self._read(await events.get()):
                    yield output
        finally:
            self._client.abort(list(self._open))

    def _read(self, event: Event) -> Output | None:
        if isinstance(event, EngineError):
            raise event
        if event.id not in self._open:
            return None  # sent before the scheduler heard of the stop string
        output = Output(index=self._open[event.id])
        self.choices[output.index].advance(event, output)
        if output.finish_reason:
            del self._open[event.id]
            self._client.abort([event.id])
        return output
