"""The scheduler's side of the disk tier. Files are written and read through cells, while steps go on."""

from collections import defaultdict
from dataclasses import dataclass

from flashover.scheduler.tiers import HIGHEST, Tiers, worth
from flashover.scheduler.tree import Piece, Run, Snapshot, Tree
from flashover.wire.copies import Entry, EraseEntry, Filed, ReadEntry, WriteEntry
from flashover.wire.steps import Limits

_WRITES_AT_ONCE = 4  # with more, snapshots would be written that the next turn is about to supersede


@dataclass
class _Job:
    piece: Piece
    awaited: int  # ranks
    cells: list[int]  # that a read fills
    snapshot: Snapshot | None = None  # that a write is for
    ok: bool = True
    refused: bool = False  # by the disk of some rank, which an orphan is not


class Disk:
    def __init__(self, limits: Limits, tree: Tree, tiers: Tiers) -> None:
        self._limits, self._tree, self._tiers = limits, tree, tiers
        self._jobs: dict[bytes, _Job] = {}
        self._unwritten: dict[Snapshot, None] = {}

    @property
    def backlog(self) -> int:
        return len(self._unwritten) + len(self._jobs)

    def load(self, found: list[list[Entry]]) -> list[Snapshot]:
        """Build the tree from the entries that every rank has found, and erase the rest.

        The entries come in the order of their last use, and so do the snapshots that this returns.
        """
        everywhere = set.intersection(*({entry.name for entry in own} for own in found))
        children, pieces = defaultdict[bytes, list[Entry]](list), dict[bytes, Piece]()
        for entry in found[0]:
            if entry.name in everywhere:
                children[entry.parent].append(entry)
        left: list[tuple[Entry, Run | None]] = [(entry, None) for entry in children[b""]]
        while left:
            entry, parent = left.pop()
            if entry.key in self._tree.snapshots:  # two engines have shared the folder
                continue
            pieces[entry.name] = piece = self._piece(entry, parent)
            self._tree.add(piece)
            self._tiers.disk_cells += piece.size
            if isinstance(piece, Run):
                left += ((child, piece) for child in children[entry.name])
        self._tiers.files += map(EraseEntry, {entry.name for own in found for entry in own} - pieces.keys())
        snapshots = []
        for entry in found[0]:
            if isinstance(own := pieces.get(entry.name), Snapshot):
                own.earlier = [each for name in entry.earlier if isinstance(each := pieces.get(name), Snapshot)]
                snapshots.append(own)
            elif isinstance(own, Run):
                self._tiers.prune(own)
        return snapshots

    def want(self, snapshot: Snapshot) -> None:
        if self._limits.disk_cells:
            self._unwritten[snapshot] = None

    def read(self, piece: Piece) -> bool:
        """Return whether the piece is on its way to the host."""
        if not piece.busy and (cells := self._tiers.take_cells(piece, HIGHEST)):
            self._begin(_Job(piece, self._limits.ranks, cells), ReadEntry(piece.name, cells))
        return piece.busy

    def write_some(self) -> None:
        """Each snapshot follows its runs, so that a crash leaves none without them."""
        tiers = self._tiers
        while self._unwritten and len(self._jobs) < _WRITES_AT_ONCE and tiers.allowance > 0:
            snapshot = next(iter(self._unwritten))
            path = [] if snapshot.gone or snapshot.superseded else [snapshot, *snapshot.path()]
            piece = next((each for each in reversed(path) if not each.on_disk and not each.busy), None)
            if piece is None or sum(each.size for each in path) > self._limits.disk_cells:
                del self._unwritten[snapshot]
            elif tiers.store(piece) and tiers.free_disk(piece.size, min(map(worth, path))) and not piece.gone:
                tiers.disk_cells += piece.size
                order = WriteEntry(_entry(piece), piece.host, tiers.disk_cells / self._limits.disk_cells)
                self._begin(_Job(piece, self._limits.ranks, [], snapshot), order)
            elif self._jobs:  # their room will do
                break
            else:
                del self._unwritten[snapshot]

    def record(self, filed: Filed) -> Piece | None:
        """Return the piece if all ranks have now read it."""
        job, tiers = self._jobs[filed.name], self._tiers
        job.awaited, job.ok = job.awaited - 1, job.ok and filed.ok
        job.refused |= not filed.ok and not filed.orphan
        if job.awaited:
            return None
        piece = self._jobs.pop(filed.name).piece
        piece.busy, piece.on_disk = False, True
        if job.ok and job.cells:
            piece.host = job.cells
        else:
            tiers.cells.give_back(job.cells)
        if piece.gone:
            tiers.clear(piece)
        elif job.ok:
            tiers.note(piece)
        else:
            tiers.leave_disk(piece)
        if job.snapshot and job.refused:
            self._give_up(job.snapshot)
        elif job.snapshot and not job.ok:  # someone has deleted files, so what is in memory is written again
            if (parent := piece.parent) and parent.on_disk and not parent.busy:
                tiers.leave_disk(parent)
            self.want(job.snapshot)
        return piece if job.ok and job.cells else None

    def audit(self, pages: list[int]) -> None:
        jobs = self._jobs.values()
        self._tiers.audit(pages, [job.piece for job in jobs], [cell for job in jobs for cell in job.cells])

    def _give_up(self, snapshot: Snapshot) -> None:
        """Its other writes will turn out orphans, and must not have it tried again."""
        self._unwritten.pop(snapshot, None)
        for job in self._jobs.values():
            if job.snapshot is snapshot:
                job.snapshot = None

    def _begin(self, job: _Job, order: ReadEntry | WriteEntry) -> None:
        self._jobs[job.piece.name], job.piece.busy = job, True
        self._tiers.note(job.piece)
        self._tiers.files.append(order)

    def _piece(self, entry: Entry, parent: Run | None) -> Piece:
        if not entry.key:
            return Run(name=entry.name, parent=parent, links=entry.links, size=len(entry.links), on_disk=True)
        return Snapshot(
            name=entry.name, parent=parent, links=entry.links, size=self._limits.snapshot_cells, on_disk=True,
            length=entry.length, key=entry.key, point=entry.point,
        )  # fmt: skip


def _entry(piece: Piece) -> Entry:
    parent = piece.parent.name if piece.parent else b""
    if not isinstance(piece, Snapshot):
        return Entry(piece.name, parent, piece.links)
    earlier = [each.name for each in piece.earlier]
    return Entry(piece.name, parent, piece.links, piece.key, piece.length, piece.point, earlier)
