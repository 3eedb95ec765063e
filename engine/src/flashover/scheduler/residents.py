"""Which sequences hold memory: admission, growth and eviction.

Because runners execute plans in order, a slot or a page may be lent again as soon as no later plan will name it for its
old owner, even with steps in flight.

The sequence that started last is evicted first. The first therefore always advances, since one sequence always fits.
"""

from bisect import insort
from collections import OrderedDict
from collections.abc import Callable
from itertools import islice

from flashover.scheduler.pool import Pool
from flashover.scheduler.prefixes import Prefixes
from flashover.scheduler.sequence import Sequence
from flashover.scheduler.tree import Snapshot
from flashover.wire.copies import Point
from flashover.wire.steps import Admission, Limits, Resume

_WINDOW = 32  # waiting requests that a step looks at, however long the queue


class Residents:
    """A sequence waits, then has a slot and arrives while its prefix comes to the card, and then runs."""

    def __init__(self, limits: Limits, clock: Callable[[], float]) -> None:
        self._limits = limits
        self._slots, self.prefixes = Pool("slots", limits.slots), Prefixes(limits, clock)
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.arriving: dict[Sequence, None] = {}
        self.running: dict[Sequence, None] = {}  # in the order of their starts
        self.evictions = self.parked = 0

    def enqueue(self, sequence: Sequence, first: bool = False) -> None:
        self.waiting[sequence] = None
        self.waiting.move_to_end(sequence, last=not first)

    def release(self, sequence: Sequence) -> None:
        self.waiting.pop(sequence, None)
        for holders in self.arriving, self.running:
            if sequence in holders:
                del holders[sequence]
                self.prefixes.close(sequence.claim)
                self._slots.give_back([sequence.slot])

    def caches_answer(self, sequence: Sequence, length: int) -> bool:
        return self.prefixes.enabled and length > len(sequence.request.prompt) and length >= self._limits.page_size

    def save_answer(self, sequence: Sequence) -> None:
        """A row in flight runs only the answer's last token, so the slot's length is sure."""
        known = sequence.length <= len(sequence.request.prompt) + len(
            sequence.generated
        )  # unless acceptance is imposed
        if sequence in self.running and known and self.caches_answer(sequence, sequence.length):
            self._save(sequence, "answer")

    def save_prompt(self, sequence: Sequence) -> None:
        """Take a snapshot if the sequence's latest row has reached a save point."""
        if sequence.save_points[:1] == [sequence.length]:
            del sequence.save_points[0]
            first = next((at for at in sequence.request.boundaries if at >= self._limits.page_size), None)
            inner: Point = "system" if sequence.length == first else "inner"
            self._save(sequence, inner if sequence.save_points else "prompt")

    def evict_leavers(self) -> None:
        """Evict those that had to wait for their last tokens, or for their haul."""
        for sequence in [x for x in reversed(self.running) if x.leaving and not x.awaited and not x.hauled]:
            sequence.leaving = False
            if not sequence.late:
                self._evict(sequence)

    def grow(self, sequence: Sequence) -> bool:
        """Find pages for the most that its next step can add. Return False if it is evicted itself, or must sit out."""
        needed = max(0, self._pages_for_next_step(sequence) - len(sequence.claim.pages))
        while needed > self._limits.pages - self.prefixes.promised:
            # One whose mask is late has no token left to run, so it could not resume from where it stands.
            youngest = next(each for each in reversed(self.running | self.arriving) if not self._unparkable(each))
            if youngest.hauled or (youngest.awaited and self.prefixes.enabled):
                youngest.leaving = True  # its slot has no length yet, or only its results can say which
                return False
            self._evict(youngest)
            if youngest is sequence:
                return False
        sequence.new_pages += self.prefixes.grow(sequence.claim, needed)
        return True

    def admit(self, budget: int) -> dict[Sequence, Admission]:
        """Start those that would get some of a step's prompt tokens, which go to the shortest first.

        A request may be passed by as many tokens as it has itself. After that, none starts before it.
        """
        admissions, passed = dict[Sequence, Admission](), list[Sequence]()
        for sequence in list(self.arriving):
            if self._bring(sequence):
                admissions[sequence] = self._start(sequence)
        for sequence in list(islice(self.waiting, _WINDOW)):
            if not self._slots.free or sequence.awaited:
                break  # an evicted sequence returns only once all its tokens are known here
            hit = self._find(sequence)
            start = hit.length if hit else 0
            if self._follows_another(sequence, start):
                continue
            work, due = sequence.known - start, sequence.passed >= sequence.known
            ahead = sum(other.to_go for other in self.running if not other.decoding and other.to_go <= work)
            if (due or ahead < budget) and self._fits(sequence, hit):
                self._seat(sequence, hit)
                if self._bring(sequence):
                    admissions[sequence] = self._start(sequence)
                for other in passed:
                    other.passed += work
                if any(other.passed >= other.known for other in passed):
                    break
            elif due:
                break
            else:
                passed.append(sequence)
        return admissions

    def move_prefixes(self) -> None:
        """Order the copies that the step's rows do not need, the most urgent first."""
        for sequence in list(self.arriving):
            self._bring(sequence)
        if self.running:
            self.prefixes.make_way_for_experts()
        if not self.arriving:
            self.prefixes.disk.write_some()
            self.prefixes.store_ahead()

    def audit(self) -> None:
        """Prove that every page, slot, cell and place for a snapshot is accounted for."""
        holders = self.running | self.arriving
        self._slots.audit(sequence.slot for sequence in holders)
        self.prefixes.audit([sequence.claim for sequence in holders])

    def _unparkable(self, sequence: Sequence) -> bool:
        return self.prefixes.enabled and sequence.late

    def _evict(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self.evictions += 1
            if self.prefixes.enabled and sequence.length:
                sequence.parked = self._save(sequence, "parked")
                self.parked += sequence.parked is not None
        self.release(sequence)
        self.enqueue(sequence, first=True)

    def _save(self, sequence: Sequence, point: Point) -> Snapshot | None:
        sequence.prompt.extend(sequence.generated)
        return self.prefixes.save(sequence.claim, sequence.prompt, sequence.length, point, sequence.slot, sequence.kept)

    def _find(self, sequence: Sequence) -> Snapshot | None:
        """A hit must leave a token to run."""
        if sequence.parked and not sequence.parked.gone:
            return sequence.parked
        return self.prefixes.tree.find(sequence.prompt, sequence.known - 1) if self._may_resume(sequence) else None

    def _may_resume(self, sequence: Sequence) -> bool:
        return self.prefixes.enabled and not sequence.cold and not sequence.needs_scores

    def _follows_another(self, sequence: Sequence, start: int) -> bool:
        """Whether another prefill is about to compute more of its prompt. If so, have that one take a snapshot."""
        if not self._may_resume(sequence):
            return False
        prompt, size = sequence.prompt, self._limits.page_size
        for leader in *self.running, *self.arriving:
            if leader.decoding:
                continue
            end = min(prompt.length, len(leader.request.prompt)) - 1
            shared = min(prompt.shared_with(leader.prompt), end)
            least, most = max(start + size, shared - size), min(shared + size, end)
            planned = (at for at in leader.save_points if least <= at <= most)
            if any(prompt.key(at) == leader.prompt.key(at) for at in planned):
                return True
            if shared >= max(start + size, leader.length + 1):
                insort(leader.save_points, shared)
                return True
        return False

    def _fits(self, sequence: Sequence, hit: Snapshot | None) -> bool:
        """It gets pages for all its known tokens, so that its prefill never stalls."""
        needed = self.prefixes.cost(hit, self._pages_for_next_step(sequence))
        # Without a spare page for each sequence that may grow, the newcomer's prefill could be lost a step later.
        spare, size = 0, self._limits.page_size
        for other in *self.running, *self.arriving:
            pages = other.claim.promised
            spare += max(pages * size < other.longest, self._pages_for_next_step(other) - pages)
        if needed + spare > self._limits.pages - self.prefixes.promised:
            return False
        # Two that read at once could each hold cells that the other waits for.
        return not (any(_needs_disk(other.claim.hit) for other in self.arriving) and _needs_disk(hit))

    def _seat(self, sequence: Sequence, hit: Snapshot | None) -> None:
        self.arriving[sequence] = self.waiting.pop(sequence)
        (sequence.slot,) = self._slots.take(1)
        sequence.length, sequence.drawn, sequence.kept, sequence.drafted = hit.length if hit else 0, [], 0, 0
        self.prefixes.open(sequence.claim, hit, self._pages_for_next_step(sequence))
        self.prefixes.make_way_for_experts()  # first, so that it takes the lowest pages
        self.prefixes.sink(sequence.claim)
        if self.prefixes.enabled:
            boundaries = sequence.request.boundaries
            sequence.save_points = self.prefixes.save_points(sequence.prompt, boundaries, sequence.length)

    def _bring(self, sequence: Sequence) -> bool:
        """One whose snapshot has turned out to be damaged looks for another."""
        if (hit := sequence.claim.hit) and hit.gone:
            self._evict(sequence)
            return False
        return self.prefixes.bring(sequence.claim)

    def _start(self, sequence: Sequence) -> Admission:
        self.running[sequence] = self.arriving.pop(sequence)
        request, claim, length = sequence.request, sequence.claim, sequence.length
        self.prefixes.start(claim, sequence.slot)
        resumed = claim.shared + 1 if length else 0
        sequence.new_pages, sequence.parked, sequence.leaving = claim.pages[resumed:], None, False
        sequence.cached = length if sequence.cached is None else sequence.cached
        return Admission(
            sequence.slot,
            request.prompt + sequence.generated,
            len(request.prompt),
            request.sampling,
            Resume(length, claim.pages[:resumed]) if length else None,
            request.stop_tokens,
            sequence.longest,
            request.pictures,
        )

    def _pages_for_next_step(self, sequence: Sequence) -> int:
        """A step may accept all its drafts, and then the MTP layer makes more.

        With drafts, the answer's last token may be run before anyone knows that it is the last.
        """
        drafts = self._limits.drafts
        ahead = sequence.unsure + max(sequence.drafted, drafts) + drafts
        reach = min(sequence.known + ahead, sequence.longest + bool(self._limits.depth))
        return -(-reach // self._limits.page_size)


def _needs_disk(hit: Snapshot | None) -> bool:
    return hit is not None and any(not piece.card and not piece.host for piece in (hit, *hit.path()))
