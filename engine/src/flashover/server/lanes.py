"""Threads that prepare requests, a few at a time."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

_WAITING = 64  # that may be waiting for a file to be fetched or decoded

T = TypeVar("T")


class Lane:
    def __init__(self, working: int, name: str) -> None:
        self._threads, self._turns = ThreadPoolExecutor(working + _WAITING, name), threading.Semaphore(working)

    def submit(self, work: Callable[[], T]) -> Future[T]:
        def in_turn() -> T:
            with self._turns:
                return work()

        return self._threads.submit(in_turn)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Let other work have this thread's turn for a while."""
        self._turns.release()
        try:
            yield
        finally:
            self._turns.acquire()
