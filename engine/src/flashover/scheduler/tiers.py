"""Where the pieces of the prefix tree are kept, and which of them make room for others.

Runners execute copies in order, so a piece counts as moved, and its old room as free, as soon as the order is given.
A piece keeps its copy in a slower tier when it returns to a faster one, and can then leave again at no cost.
"""

from heapq import heapify, heappop, heappush
from itertools import count
from math import inf

from flashover.scheduler.pool import Pool
from flashover.scheduler.tree import Piece, Run, Snapshot, Tree
from flashover.wire.copies import Copy, EraseEntry, Fetch, FileOrder, Spill, Store
from flashover.wire.steps import Limits

Worth = tuple[int, float]  # a class, and the time of the last use. The least leaves first

_SUPERSEDED, _DUPLICATE, _USUAL = range(3)
HIGHEST: Worth = _USUAL, inf
_KEPT_FREE = 8  # snapshots' worth of a small host memory, that pages do not take for the sake of experts


def worth(piece: Piece) -> Worth:
    return _SUPERSEDED if piece.superseded else _USUAL, piece.used


class _Queue:
    """The pieces that may leave a tier. The heap's outdated items are passed over."""

    def __init__(self) -> None:
        self.size = 0  # in cells
        self._worths: dict[Piece, Worth] = {}
        self._heap: list[tuple[Worth, int, Piece]] = []
        self._ties = count()

    def put(self, piece: Piece, value: Worth | None) -> None:
        """None takes the piece out."""
        if (old := self._worths.get(piece)) == value:
            return
        self.size += piece.size * ((old is None) - (value is None))
        if value is None:
            del self._worths[piece]
        else:
            self._worths[piece] = value
            heappush(self._heap, (value, next(self._ties), piece))
        if len(self._heap) > 4 * len(self._worths):
            self._heap = [(own, next(self._ties), each) for each, own in self._worths.items()]
            heapify(self._heap)

    def least(self, below: Worth = HIGHEST) -> Piece | None:
        while self._heap:
            value, _, piece = self._heap[0]
            if self._worths.get(piece) == value:
                return piece if value < below else None
            heappop(self._heap)
        return None


class Tiers:
    def __init__(self, limits: Limits, tree: Tree) -> None:
        self._tree, self._limits = tree, limits
        self.pages, self._places = Pool("pages", limits.pages), Pool("places for snapshots", limits.snapshots)
        self.cells = Pool("cells", limits.host_snapshots * limits.snapshot_cells)
        self.disk_cells = 0  # in use
        # Only then is the host's room worth spending on copies of what the card still has.
        self.roomy = self.cells.size >= 2 * limits.pages
        self._paged, self._placed, self._on_host, self._on_disk = _Queue(), _Queue(), _Queue(), _Queue()
        self.allowance = inf  # cells that may still move in this part of the step
        self.copies: list[Copy] = []  # these and the next are yet to be sent
        self.files: list[FileOrder] = []

    @property
    def idle_pages(self) -> int:
        return self._paged.size

    def note(self, piece: Piece) -> None:
        """Call this after any change to a piece."""
        value, idle, settled = worth(piece), not piece.users, not piece.busy
        (self._paged if isinstance(piece, Run) else self._placed).put(piece, value if piece.card and idle else None)
        self._on_disk.put(piece, value if piece.on_disk and settled and (idle or piece.card or piece.host) else None)
        if not self.roomy and (piece.card or piece.on_disk):
            value = min(value, (_DUPLICATE, piece.used))
        self._on_host.put(piece, value if piece.host and settled and (idle or piece.card) else None)

    def place(self, snapshot: Snapshot) -> bool:
        """Find room for a new snapshot, on the card if it can be had."""
        if not self._places.free and (oldest := self._placed.least(worth(snapshot))):
            self.leave_card(oldest)
        if self._places.free:
            snapshot.card = self._places.take(1)
        else:
            snapshot.host = self.take_cells(snapshot, worth(snapshot))
        return bool(snapshot.card or snapshot.host)

    def clear_place(self) -> None:
        """Copy the snapshot that would leave the card next, so that the step which needs its place does not wait."""
        if self.allowance > 0 and not self._places.free and (oldest := self._placed.least()):
            self.store(oldest, None if self.roomy else (_DUPLICATE, -inf))

    def free_pages(self, pages: int) -> bool:
        """Move idle runs off the card until so many pages are free. Return False if the allowance ran out first."""
        while self.pages.free < pages:
            run = self._paged.least()
            assert run is not None  # whoever asks has been promised the pages
            if not run.host and self.allowance <= 0:
                return False
            self.leave_card(run)
        return True

    def fetch(self, run: Run) -> None:
        """Bring a run from the host to the card, as far as the allowance lasts."""
        if self.allowance > 0 and self.free_pages(run.size):
            run.card = self.pages.take(run.size)
            self._move(Fetch(list(run.card), list(run.host)))
            self.note(run)

    def store(self, piece: Piece, below: Worth | None = None) -> bool:
        """Give a piece on the card a copy on the host, at the cost of pieces that are worth less."""
        if not piece.host and (cells := self.take_cells(piece, below or worth(piece))):
            piece.host = cells
            self._move(Store(list(piece.card), list(cells)) if isinstance(piece, Run) else Spill(piece.card[0], cells))
            self.note(piece)
        return bool(piece.host)

    def store_if_spare(self, run: Run) -> bool:
        """The same for a run that may as well stay. A small host memory then gives up nothing that is still wanted."""
        if self.roomy or run.host:
            return self.store(run)
        wanted = run.size + _KEPT_FREE * self._limits.snapshot_cells
        return self._free_cells(run, wanted, (_DUPLICATE, -inf)) and self.store(run)

    def take_cells(self, piece: Piece, below: Worth) -> list[int]:
        return self.cells.take(piece.size) if self._free_cells(piece, piece.size, below) else []

    def free_disk(self, cells: int, below: Worth = HIGHEST) -> bool:
        while self.disk_cells + cells > self._limits.disk_cells:
            if not (oldest := self._on_disk.least(below)):
                return False
            self.leave_disk(oldest)
        return True

    def leave_card(self, piece: Piece) -> None:
        self.store(piece)
        if not piece.gone:
            self._give_back_card(piece)
            self._after_leaving(piece)

    def leave_disk(self, piece: Piece) -> None:
        self._erase(piece)
        self._after_leaving(piece)

    def drop(self, piece: Piece) -> None:
        """Forget a snapshot, or all those that need a run, and then the runs that nothing needs."""
        for snapshot in piece.snapshots() if isinstance(piece, Run) else [piece] * (not piece.gone):
            self._forget(snapshot)
            self.prune(snapshot.parent)

    def prune(self, run: Run | None) -> None:
        while run is not None and not (run.children or run.users or run.gone):
            self._forget(run)
            run = run.parent

    def clear(self, piece: Piece) -> None:
        """Free the room of a piece that is gone. That of a busy one must wait for its files."""
        self._give_back_card(piece)
        if not piece.busy:
            self._give_back_cells(piece)
            self._erase(piece)
        self.note(piece)

    def audit(self, pages: list[int], busy: list[Piece], cells: list[int]) -> None:
        """`pages` are the sequences' own, and `cells` those that are being read into."""
        pieces = list(self._tree.pieces | dict.fromkeys(busy))
        self.pages.audit(pages + [page for piece in pieces if isinstance(piece, Run) for page in piece.card])
        self._places.audit(place for snapshot in self._tree.snapshots.values() for place in snapshot.card)
        self.cells.audit(cells + [cell for piece in pieces for cell in piece.host])
        if self.disk_cells != sum(piece.size for piece in pieces if piece.on_disk or piece.busy):
            raise AssertionError("The room on disk is not that of the prefixes that are there.")

    def _free_cells(self, piece: Piece, cells: int, below: Worth) -> bool:
        """The piece itself may go meanwhile, with the last snapshot that needs it."""
        if cells > self.cells.free + self._on_host.size:
            return False
        while self.cells.free < cells and not piece.gone:
            if not (oldest := self._on_host.least(below)):
                return False
            self._give_back_cells(oldest)
            self._after_leaving(oldest)
        return not piece.gone

    def _after_leaving(self, piece: Piece) -> None:
        self.note(piece)
        if not (piece.card or piece.host or piece.on_disk):
            self.drop(piece)

    def _forget(self, piece: Piece) -> None:
        self._tree.remove(piece)
        self.clear(piece)

    def _give_back_card(self, piece: Piece) -> None:
        (self.pages if isinstance(piece, Run) else self._places).give_back(piece.card)
        piece.card = []

    def _give_back_cells(self, piece: Piece) -> None:
        self.cells.give_back(piece.host)
        piece.host = []

    def _erase(self, piece: Piece) -> None:
        if piece.on_disk:
            piece.on_disk = False
            self.disk_cells -= piece.size
            self.files.append(EraseEntry(piece.name))

    def _move(self, copy: Store | Fetch | Spill) -> None:
        """Neighbours of one kind are joined, since a runner moves many pages with each launch."""
        self.allowance -= len(copy.cells)
        last = self.copies[-1] if self.copies else None
        if isinstance(last, Store | Fetch) and type(last) is type(copy):
            last.pages.extend(copy.pages)
            last.cells.extend(copy.cells)
        else:
            self.copies.append(copy)
