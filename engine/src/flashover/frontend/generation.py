"""A batch of choices, submitted together and read as one stream, from a thread or from an event loop.

Nothing is submitted until the stream is first read, and closing the stream aborts whatever has not finished.
"""

import asyncio
import itertools
from collections.abc import AsyncGenerator, Generator, Iterable
from concurrent.futures import Future
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from msgspec.structs import replace

from flashover.frontend import request_limits
from flashover.frontend.choice import Choice
from flashover.frontend.client import Client, Event, Listener
from flashover.frontend.grammar import Constraints
from flashover.frontend.output import Output
from flashover.frontend.pictures import Gallery
from flashover.spec.errors import EngineError
from flashover.wire.health import Clock

_TURN = 64  # updates of a backlog that are read before the other streams get their turn


class Generation:
    def __init__(
        self, client: Client, choices: list[Choice], constraints: Constraints, gallery: Gallery | None = None
    ) -> None:
        self.choices = choices
        self._client, self._constraints, self._gallery = client, constraints, gallery or Gallery()
        self._open = {choice.request.id: index for index, choice in enumerate(choices)}

    @property
    def constrained(self) -> bool:
        return any(self._constraints.wanted)

    def compile(self) -> None:
        """Raise `InvalidRequest` now, rather than from the stream, if a grammar cannot be enforced."""
        try:
            _wait(self._constraints.compile())
        finally:
            self._constraints.release()

    async def compile_async(self) -> None:
        try:
            await _wait_async(self._constraints.compile())
        finally:
            self._constraints.release()

    def stream(self) -> Generator[Output]:
        events: SimpleQueue[Event] = SimpleQueue()
        try:
            _wait(self._constraints.compile())
            self._submit(events.put)
            while self._open:
                if output := self._read(events.get()):
                    _wait(self._constraints.check(output))
                    yield output
        finally:
            self._end()

    async def stream_async(self) -> AsyncGenerator[Output]:
        events: asyncio.Queue[Event] = asyncio.Queue()
        loop, clock = asyncio.get_running_loop(), Clock()
        last_read, dropped = clock.now, False

        def deliver(event: Event) -> None:
            """A backlog alone is not the client's fault, since all that came during a pause of ours arrives at once."""
            nonlocal last_read, dropped
            if dropped:
                return
            now = clock.tick()
            if events.empty():
                last_read = now
            elif events.qsize() >= request_limits.UNREAD_UPDATES and now - last_read >= request_limits.UNREAD_SECONDS:
                while not events.empty():
                    events.get_nowait()
                event, dropped = EngineError("The client stopped reading its stream, so the request was ended."), True
                self._client.abort(list(self._open))
            events.put_nowait(event)

        def listen(event: Event) -> None:
            with suppress(RuntimeError):  # the loop has closed, and nobody is left to tell
                loop.call_soon_threadsafe(deliver, event)

        try:
            await _wait_async(self._constraints.compile())
            self._submit(listen)
            reads = itertools.count(1)
            while self._open:
                event, last_read = await events.get(), clock.now
                if output := self._read(event):
                    await _wait_async(self._constraints.check(output))
                    yield output
                if next(reads) % _TURN == 0:
                    await asyncio.sleep(0)
        finally:
            self._end()

    def _submit(self, listener: Listener) -> None:
        def supply_or_listen(event: Event) -> None:
            """Pixels do not wait for the stream's reader."""
            if isinstance(event, EngineError) or not event.wants:
                return listener(event)
            for digest in event.wants:
                self._gallery.supply(digest, self._client.send, listener)

        address = self._constraints.address
        self._client.submit(
            [replace(each.request, grammar=address(at)) for at, each in enumerate(self.choices)], supply_or_listen
        )

    def _end(self) -> None:
        try:
            self._client.abort(list(self._open))
        finally:
            self._constraints.release()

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


def _wait(futures: Iterable[Future[Any]]) -> None:
    for future in futures:
        future.result()


async def _wait_async(futures: Iterable[Future[Any]]) -> None:
    for future in futures:
        await asyncio.wrap_future(future)
