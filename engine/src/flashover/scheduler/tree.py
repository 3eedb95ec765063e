"""The cached prefixes, as a tree. It knows what each piece is, and leaves it to `tiers` to say where that is kept.

The branches are runs of whole pages, and the leaves are snapshots. A snapshot's runs are those that were computed along
with it, so two sequences that compute the same tokens make two branches.
"""

import os
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from flashover.scheduler.hashes import HashedPrompt
from flashover.wire.copies import Point


@dataclass(eq=False, repr=False, kw_only=True)
class Piece:
    """What moves between the tiers as a whole. It may have a copy in each."""

    parent: "Run | None" = None
    links: list[bytes]  # for a run, the one after each page; for a snapshot, the last that it reaches
    size: int  # in cells, of which a page takes one
    name: bytes = field(default_factory=lambda: os.urandom(16))
    card: list[int] = field(default_factory=list)  # a run's pages, or a snapshot's one place
    host: list[int] = field(default_factory=list)  # cells
    on_disk: bool = False
    busy: bool = False  # its files are being written or read
    users: int = 0  # sequences that need it
    used: float = 0.0  # when, in seconds
    superseded: bool = False
    gone: bool = False

    def path(self) -> Iterator["Run"]:
        """The runs before it, from the nearest to the first."""
        run = self.parent
        while run is not None:
            yield run
            run = run.parent


@dataclass(eq=False, repr=False, kw_only=True)
class Run(Piece):
    children: dict[Piece, None] = field(default_factory=dict)

    def snapshots(self) -> list["Snapshot"]:
        """All that need it."""
        found, left = [], list(self.children)
        while left:
            if isinstance(piece := left.pop(), Run):
                left += piece.children
            elif isinstance(piece, Snapshot):
                found.append(piece)
        return found


@dataclass(eq=False, repr=False, kw_only=True)
class Snapshot(Piece):
    """A slot's state and its last page, in which a sequence that resumes goes on writing."""

    length: int
    key: bytes
    point: Point
    earlier: list["Snapshot"] = field(default_factory=list)  # a few of those on its way, the shortest first
    turn: list["Snapshot"] = field(default_factory=list)  # all that its request made
    followers: int = 0  # prompts that have gone on from it


class Tree:
    """A look-up's cost depends only on the prompt."""

    def __init__(self) -> None:
        self.pieces: dict[Piece, None] = {}
        self.snapshots: dict[bytes, Snapshot] = {}  # by key
        self._links = Counter[bytes]()
        self._lengths: dict[bytes, Counter[int]] = {}  # of the snapshots that end in the page after a link

    def add(self, piece: Piece) -> None:
        self.pieces[piece] = None
        self._links.update(piece.links)
        if piece.parent:
            piece.parent.children[piece] = None
        if isinstance(piece, Snapshot):
            self.snapshots[piece.key] = piece
            self._lengths.setdefault(piece.links[0], Counter())[piece.length] += 1

    def remove(self, piece: Piece) -> None:
        del self.pieces[piece]
        piece.gone = True
        for link in piece.links:
            _subtract(self._links, link)
        if piece.parent:
            del piece.parent.children[piece]
        if isinstance(piece, Snapshot):
            del self.snapshots[piece.key]
            piece.earlier, piece.turn = [], []  # or each would keep all before it in memory
            _subtract(lengths := self._lengths[piece.links[0]], piece.length)
            if not lengths:
                del self._lengths[piece.links[0]]

    def known_pages(self, prompt: HashedPrompt) -> int:
        """How many whole pages the prompt shares with any cached one."""
        links = prompt.links
        return bisect_left(range(1, len(links)), True, key=lambda page: links[page] not in self._links)

    def find(self, prompt: HashedPrompt, most: int) -> Snapshot | None:
        """The prompt's longest snapshot of at most so many tokens."""
        for lengths in filter(None, map(self._lengths.get, prompt.links[self.known_pages(prompt) :: -1])):
            for length in sorted(lengths, reverse=True):
                if length <= most and (snapshot := self.snapshots.get(prompt.key(length))):
                    return snapshot
        return None


def _subtract(counts: Counter[Any], key: bytes | int) -> None:
    counts[key] -= 1
    if not counts[key]:
        del counts[key]
