"""Orders that move cached prefixes between a card, host memory and the disk.

Host memory is divided into numbered cells. A page takes one, and a snapshot takes `Limits.snapshot_cells`. Every rank
uses the same numbers for its own part.
"""

from typing import Literal

from msgspec import Struct

# Where a snapshot was taken: after the system prompt, inside a prompt, at its end, after the answer, or at an eviction.
Point = Literal["system", "inner", "prompt", "answer", "parked"]


class Save(Struct, frozen=True, tag=True):
    """Take a snapshot of a slot and of its last page."""

    slot: int
    page: int
    place: int | list[int]  # on the card, or cells
    kept: int = 0  # as in a `Row`


class Restore(Struct, frozen=True, tag=True):
    slot: int
    page: int
    place: int | list[int]


class Spill(Struct, frozen=True, tag=True):
    """Copy a snapshot from the card to the host."""

    place: int
    cells: list[int]


class Store(Struct, frozen=True, tag=True):
    """Copy pages from the card to the host."""

    pages: list[int]
    cells: list[int]


class Fetch(Struct, frozen=True, tag=True):
    """Copy pages from the host to the card."""

    pages: list[int]
    cells: list[int]


Copy = Save | Restore | Spill | Store | Fetch


class Entry(Struct, frozen=True, omit_defaults=True):
    """A piece of the prefix tree on disk: a run of pages, or a snapshot if it has a key. This is a stored format."""

    name: bytes
    parent: bytes  # the name of the run before it; empty for the first
    links: list[bytes]
    key: bytes = b""
    length: int = 0
    point: Point = "prompt"
    earlier: list[bytes] = []  # names of snapshots on its way


class WriteEntry(Struct, frozen=True, tag=True):
    entry: Entry
    cells: list[int]
    fill: float  # the share of the disk's limit that is taken with it


class ReadEntry(Struct, frozen=True, tag=True):
    name: bytes
    cells: list[int]


class EraseEntry(Struct, frozen=True, tag=True):
    name: bytes


FileOrder = WriteEntry | ReadEntry | EraseEntry


class Filed(Struct, frozen=True, tag=True):
    """Each rank's answer to a write or a read. Until all have come, no other order names its cells."""

    name: bytes
    ok: bool
    orphan: bool = False  # it was not written, because the file of the run before it is gone
