"""Prefix reuse. DeltaNet's state cannot be rewound, so a prefix is reusable only where a snapshot was taken.

This decides where snapshots are taken and what each piece is worth. A use counts later for a run than for those after
it, so the tree shrinks from its leaves.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import takewhile
from math import inf

from flashover.scheduler.disk import Disk
from flashover.scheduler.hashes import HashedPrompt
from flashover.scheduler.tiers import Tiers
from flashover.scheduler.tree import Piece, Run, Snapshot, Tree
from flashover.wire.copies import Entry, Filed, Point, Restore, Save
from flashover.wire.steps import Limits

_LONG_HISTORY = 16  # pages before a prompt's last message that earn a snapshot, in case only that message changes
_LONGEST_RUN = 32  # pages
_EARLIER = 3  # of the snapshots on a sequence's way, how many of the nearest its use keeps fresh, beside the first
# An answer's snapshot saves only the answer's tokens, and many clients never use it. So beyond a share of the room,
# which the latest have, it counts as so many seconds older than it is.
_ANSWERS_SHARE, _ANSWERS_AGE = 1 / 8, 600.0
_IDLE = 2.0  # seconds after which a run gives its pages to experts, if other sequences are running
_HOLES = 1 / 8  # of the pages, that may be free and yet out of the experts' reach


@dataclass(eq=False)
class Claim:
    """A sequence's part in the cache. Its first pages are those of its runs, and the rest are its own."""

    source: Snapshot | None = None  # that it first resumed from, until its prompt has gone past that
    made: list[Snapshot] = field(default_factory=list)
    touched: list[Snapshot] = field(default_factory=list)  # all that it resumed from or made

    hit: Snapshot | None = None  # until that is restored. This and the rest mean something only while the claim is open
    runs: list[Run] = field(default_factory=list)
    earlier: list[Snapshot] = field(default_factory=list)
    shared: int = 0  # pages in its runs
    promised: int = 0  # all its pages, even while some are not on the card yet
    pages: list[int] = field(default_factory=list)


class Prefixes:
    def __init__(self, limits: Limits, clock: Callable[[], float]) -> None:
        self._limits, self._clock = limits, clock
        self.enabled = limits.snapshots + limits.host_snapshots > 0
        self.tree = Tree()
        self.tiers = Tiers(limits, self.tree)
        self.disk = Disk(limits, self.tree, self.tiers)
        self.promised = 0  # pages, to all claims
        self.fetched_tokens = self.loaded_tokens = 0
        self._last_use = -inf
        self._answers: list[Snapshot] = []  # the latest, which count as young as they are
        self._unstored: dict[Run, None] = {}  # that should get a copy on the host
        self._idle_since: dict[Run, float] = {}  # on a card that has experts to keep instead

    def load(self, found: list[list[Entry]]) -> None:
        """Take in what each rank has on disk."""
        for snapshot in self.disk.load(found):
            self._use(list(snapshot.path())[::-1], [*snapshot.earlier, snapshot])
        self.tiers.free_disk(0)

    def record(self, filed: Filed) -> None:
        if isinstance(piece := self.disk.record(filed), Run):
            self.loaded_tokens += piece.size * self._limits.page_size

    def save_points(self, prompt: HashedPrompt, boundaries: list[int], start: int) -> list[int]:
        """Where a prefill from `start` should take snapshots, in rising order. Each costs a step, so they are few.

        The last is where the next turn parts from this one if the client drops the thinking: before the answer's
        opening. The others are the end of the system prompt, the start of the last message, and the point where this
        prompt parts from a cached one.
        """
        size, last = self._limits.page_size, prompt.length - 1
        inner = [boundary for boundary in boundaries if size <= boundary <= last]
        end, save_points = inner[-1] if inner else last, []
        branch = self.tree.known_pages(prompt) * size
        wishes = [(at, size) for at in (*inner[:1], branch)] + [(at, _LONG_HISTORY * size) for at in inner[-2:-1]]
        for at, least_gain in sorted(wishes):
            if start + least_gain <= at < end:
                save_points.append(start := at)
        return [*save_points, end] if end > start and end >= size else save_points

    def cost(self, hit: Snapshot | None, pages: int) -> int:
        """How many more pages are promised once a claim for so many is open. Whoever uses a run uses all before it."""
        if hit is None:
            return pages
        unused = sum(run.size for run in takewhile(lambda run: not run.users, hit.path()))
        return pages - (hit.length - 1) // self._limits.page_size + unused

    def open(self, claim: Claim, hit: Snapshot | None, pages: int) -> None:
        self.promised += self.cost(hit, pages)
        claim.hit, claim.promised, claim.pages = hit, pages, []
        claim.runs, claim.earlier = (list(hit.path())[::-1], [*hit.earlier, hit]) if hit else ([], [])
        claim.shared = sum(run.size for run in claim.runs)
        for run in claim.runs:
            run.users += 1
            self._idle_since.pop(run, None)
        if hit:
            hit.users, hit.superseded = hit.users + 1, False
            claim.source = claim.source if claim.touched else hit
            claim.touched.append(hit)
        self._use(claim.runs, claim.earlier)

    def bring(self, claim: Claim) -> bool:
        """Move what an open claim needs towards the card. Return whether all is there."""
        tiers = self.tiers
        for run in claim.runs:
            if not run.card and run.host:
                tiers.fetch(run)
                self.fetched_tokens += len(run.card) * self._limits.page_size
        # The snapshot's file is the largest, so it is begun first. The host has room for a run beside it.
        unread = [piece for piece in (claim.hit, *claim.runs) if piece and not piece.card and not piece.host]
        for piece in unread:
            if not self.disk.read(piece):
                break
        on_card = not unread and all(run.card for run in claim.runs)
        return on_card and tiers.free_pages(claim.promised - claim.shared)

    def start(self, claim: Claim, slot: int) -> None:
        """Give a claim that has been brought its pages, and its slot the snapshot's state."""
        claim.pages = [page for run in claim.runs for page in run.card]
        claim.pages += self.tiers.pages.take(claim.promised - claim.shared)
        if hit := claim.hit:
            self.tiers.copies.append(Restore(slot, claim.pages[claim.shared], _place(hit)))
            hit.superseded = hit.point == "parked"
            self._let_go_of_hit(claim)

    def grow(self, claim: Claim, pages: int) -> list[int]:
        self.tiers.free_pages(pages)
        self.promised, claim.promised = self.promised + pages, claim.promised + pages
        claim.pages += (taken := self.tiers.pages.take(pages))
        return taken

    def save(
        self, claim: Claim, prompt: HashedPrompt, length: int, point: Point, slot: int, kept: int = 0
    ) -> Snapshot | None:
        """Take a snapshot of a slot that has reached `length`, unless it is worth less than all that it would evict."""
        size, key = self._limits.page_size, prompt.key(length)
        if point not in ("answer", "parked"):
            self._supersede(claim, point)
        earlier = [each for each in claim.earlier if not each.gone and not each.superseded]
        claim.earlier = earlier = earlier[:1] + earlier[1:][-_EARLIER:]
        if not (snapshot := self.tree.snapshots.get(key)):
            links, cells = [prompt.links[length // size]], self._limits.snapshot_cells
            snapshot = Snapshot(links=links, size=cells, length=length, key=key, point=point, earlier=earlier)
            if point == "answer":
                self._count_answer(snapshot)
            self._use(claim.runs, earlier)
            self._stamp(snapshot)
            if not self.tiers.place(snapshot):
                snapshot.gone = True
                return None
            self._share_pages(claim, prompt, (length - 1) // size)
            snapshot.parent, snapshot.turn = claim.runs[-1] if claim.runs else None, claim.made
            self.tree.add(snapshot)
            self.tiers.copies.append(Save(slot, claim.pages[claim.shared], _place(snapshot), kept))
            claim.made.append(snapshot)
        elif point != "parked":
            snapshot.superseded, snapshot.point = False, point if snapshot.point == "parked" else snapshot.point
        if point != "parked":
            self.disk.want(snapshot)
        claim.touched.append(snapshot)
        claim.earlier = [*earlier, snapshot]
        self._use(claim.runs, claim.earlier)
        return snapshot

    def close(self, claim: Claim) -> None:
        self._let_go_of_hit(claim)
        self.tiers.pages.give_back(claim.pages[claim.shared :])
        self.promised -= claim.promised - claim.shared
        for run in reversed(claim.runs):
            run.users -= 1
            self.promised -= 0 if run.users else run.size
            if run.card and not run.users:
                if self._limits.lends_pages:
                    self._idle_since[run] = self._clock()
                if self.tiers.roomy and not run.host:
                    self._unstored[run] = None
        self._use(claim.runs, claim.earlier)
        self.tiers.prune(claim.runs[-1] if claim.runs else None)
        claim.runs, claim.earlier, claim.pages = [], [], []

    def make_way_for_experts(self) -> None:
        """Call this only while sequences run. A lone conversation would gain nothing, and wait for its pages."""
        while self._idle_since:
            run, since = next(iter(self._idle_since.items()))
            if since + _IDLE > self._clock() or (run.card and not run.host and self.tiers.allowance <= 0):
                break
            del self._idle_since[run]
            if run.card and self.tiers.store_if_spare(run):
                self.tiers.leave_card(run)

    def sink(self, claim: Claim) -> None:
        """Experts get only the pages above the highest that is held. If many below are free, the runs move there."""
        pages = self.tiers.pages
        taken = pages.size - pages.free
        if self._limits.lends_pages and pages.reach - taken > _HOLES * pages.size:
            for run in claim.runs:
                if run.users == 1 and run.host and run.card and max(run.card) >= taken:
                    self.tiers.leave_card(run)

    def store_ahead(self) -> None:
        """Copy idle runs to the host, so that whoever needs their pages does not wait for that."""
        self.tiers.clear_place()
        while self._unstored and self.tiers.allowance > 0:
            if (run := self._unstored.popitem()[0]).card:
                self.tiers.store(run)

    def audit(self, claims: list[Claim]) -> None:
        self.disk.audit([page for claim in claims for page in claim.pages[claim.shared :]])
        runs = {run for claim in claims for run in claim.runs}
        if self.promised != sum(run.size for run in runs) + sum(claim.promised - claim.shared for claim in claims):
            raise AssertionError("The pages that are promised are not those that sequences claim.")

    def _share_pages(self, claim: Claim, prompt: HashedPrompt, pages: int) -> None:
        """Make runs of the claim's own pages, up to so many. None is larger than a snapshot."""
        while (first := claim.shared) < pages:
            claim.shared = stop = min(pages, first + min(_LONGEST_RUN, self._limits.snapshot_cells))
            parent, links = claim.runs[-1] if claim.runs else None, prompt.links[first + 1 : stop + 1]
            claim.runs.append(Run(parent=parent, links=links, size=len(links), card=claim.pages[first:stop], users=1))
            self.tree.add(claim.runs[-1])

    def _supersede(self, claim: Claim, point: Point) -> None:
        """A prompt has gone past the snapshot that it resumed from, so that turn is over.

        What stays is the system prompt, any point that several prompts have gone on from, and a history that is being
        given another question.
        """
        source, claim.source = claim.source, None
        if source is None or source.gone:
            return
        source.followers += 1
        if source.point == "system" or source.followers > 1:
            return
        for each in source.turn or [source]:
            asked_again = each.point == "inner" and each.followers and point != "inner"
            if each.point != "system" and each.followers < 2 and not asked_again and not each.gone:
                each.superseded = True
                self.tiers.note(each)

    def _let_go_of_hit(self, claim: Claim) -> None:
        if hit := claim.hit:
            hit.users, claim.hit = hit.users - 1, None
            self.tiers.note(hit)

    def _use(self, runs: list[Run], snapshots: list[Snapshot]) -> None:
        for piece in *reversed(runs), *reversed(snapshots):
            if not piece.gone and not piece.superseded:
                self._stamp(piece)
                self.tiers.note(piece)

    def _stamp(self, piece: Piece) -> None:
        self._last_use = max(self._clock(), self._last_use + 1e-6)
        aged = isinstance(piece, Snapshot) and piece.point == "answer" and piece not in self._answers
        piece.used = self._last_use - aged * _ANSWERS_AGE

    def _count_answer(self, snapshot: Snapshot) -> None:
        self._answers = [each for each in self._answers if not each.gone and not each.superseded] + [snapshot]
        if len(self._answers) > _ANSWERS_SHARE * (self._limits.snapshots + self._limits.host_snapshots):
            oldest = self._answers.pop(0)
            oldest.used -= _ANSWERS_AGE
            self.tiers.note(oldest)


def _place(snapshot: Snapshot) -> int | list[int]:
    return snapshot.card[0] if snapshot.card else snapshot.host
