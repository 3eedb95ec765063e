"""Fills the ranks' buffers with one table's rows, and warms the page cache for the prompts to come."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait

import numpy as np

from flashover.ple.hashing import row_ids
from flashover.ple.mapped import Ids, JoinedRows, MappedRows, disk_reads
from flashover.wire.fence import fence
from flashover.wire.ple import ANSWERED, TOKEN_BITS, Exchange, FileTable

_THREADS = 128  # each has one read from disk in flight, so this is not a count of cores
_PIECE = 1024  # rows that one thread copies at a time
_PREFETCH_PIECE = 64  # tokens, so that one step's worth keeps every thread busy
_PREFETCH_BACKLOG = 16384  # pieces; older ones are dropped, since their prompts have probably run


class TableService:
    def __init__(self, table: FileTable, unnamed: Sequence[int], pulse: Callable[[], None]) -> None:
        self._table, self._pulse = table, pulse
        self._rows = JoinedRows(table) if table.tails else MappedRows(table, unnamed)
        self._readers = ThreadPoolExecutor(_THREADS, "read")
        self._prefetchers = ThreadPoolExecutor(_THREADS, "prefetch")  # so that no step queues behind a prompt
        self._backlog: deque[Future[None]] = deque()
        self._disk_reads = disk_reads()

    def answer(self, exchange: Exchange, ticket: int) -> int:
        """Return how many rows were read."""
        fence()
        ids = exchange.ids[: ticket % (1 << TOKEN_BITS) * exchange.heads]
        (places,) = (ids >= self._table.first_row).nonzero()
        rows = exchange.rows.view(f"V{self._table.row_bytes}")[:, 0]

        def copy(piece: Ids, announce: bool = False) -> None:
            rows[piece] = self._rows.read(ids[piece], announce)

        if len(places) <= _PIECE:
            copy(places, announce=self._went_to_disk())
        else:
            pieces = np.array_split(places, min(len(places) // (_PIECE // 2), 4 * _THREADS))
            self._finish({self._readers.submit(copy, piece) for piece in pieces})
        fence()
        exchange.header[ANSWERED] = ticket
        return len(places)

    def prefetch(self, tokens: Ids) -> None:
        for first in range(0, len(tokens), _PREFETCH_PIECE):
            self._backlog.append(self._prefetchers.submit(self._touch, tokens, first))
        while self._backlog and (self._backlog[0].done() or len(self._backlog) > _PREFETCH_BACKLOG):
            self._backlog.popleft().cancel()

    def _touch(self, tokens: Ids, first: int) -> None:
        """An error here is left for the step that needs the row to meet again."""
        context = min(first, len(self._table.hashing.multipliers) - 1)
        ids = row_ids(self._table.hashing, tokens[first - context : first + _PREFETCH_PIECE])[context:]
        self._rows.read(ids[ids >= self._table.first_row])

    def _finish(self, copies: set[Future[None]]) -> None:
        while copies:
            done, copies = wait(copies, timeout=0.5)
            for copy in done:
                copy.result()
            if done or self._went_to_disk():
                self._pulse()

    def _went_to_disk(self) -> bool:
        """Since the last call."""
        before, self._disk_reads = self._disk_reads, disk_reads()
        return self._disk_reads != before
