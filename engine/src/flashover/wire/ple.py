"""What a rank and its node's PLE worker say to each other, and the buffer that they share.

Control messages go over ZeroMQ. A rank also holds a Unix socket to the worker, on which it first sends its name and
its open files. That socket closes when either ends, and a worker that fails sends its `Failure` there.
"""

import mmap
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from msgspec import Struct

TOKEN_BITS = 24  # a ticket is a request's sequence number, above its count of tokens
ASKED, ANSWERED, PULSE, STOPPED = 0, 16, 17, 32  # words of the header; each writer has its own cache line
_HEADER = 4096  # bytes


@dataclass(frozen=True)
class Endpoint:
    control: str
    files: Path

    @classmethod
    def within(cls, folder: Path) -> "Endpoint":
        return cls(f"ipc://{folder / 'ple'}", folder / "ple-files")


class Extent(Struct, frozen=True):
    """Consecutive rows in one file."""

    path: str  # empty for a file without a name, whose descriptor follows that of the table's buffer
    start: int  # bytes
    rows: int


class Hashing(Struct, frozen=True):
    multipliers: list[int]
    sizes: list[int]
    offsets: list[int]
    boundary: int


class FileTable(Struct, frozen=True):
    layer: int
    row_bytes: int
    first_row: int  # the rows before it are on the device or pinned
    tokens: int  # the most in one request
    hashing: Hashing
    extents: list[Extent]  # only the stage's first rank gives them
    tails: tuple[Extent, ...] = ()  # if the files keep the last `tail_bytes` of each row apart
    tail_bytes: int = 0


class Register(Struct, tag=True):
    ranks: tuple[int, ...]  # of the sender's stage
    tables: list[FileTable]


class Registered(Struct, tag=True):
    count: int


class Prefetch(Struct, tag=True):
    tokens: list[int]


class Exchange:
    """One rank's buffer for one table.

    The rank writes `ids`, then a new ticket at ASKED. The worker writes `rows` wherever an id is one of its own, then
    the same ticket at ANSWERED. PULSE changes while the worker makes progress, and STOPPED ends every wait for good.
    """

    def __init__(self, descriptor: int, table: FileTable) -> None:
        self.heads = len(table.hashing.sizes)
        count = table.tokens * self.heads
        rows_start = _HEADER + -(-8 * count // _HEADER) * _HEADER
        size = rows_start + count * table.row_bytes
        if os.fstat(descriptor).st_size == 0:
            os.ftruncate(descriptor, size)
        self.memory = np.frombuffer(mmap.mmap(descriptor, size), np.uint8)
        self.header = self.memory[:_HEADER].view(np.int64)
        self.ids = self.memory[_HEADER : _HEADER + 8 * count].view(np.int64)
        self.rows = self.memory[rows_start:].reshape(count, table.row_bytes)
