"""A runner with no model. It keeps tokens in the pages that it is given and a hash of them as its state, and draws
each new token from what it reads back. A page with two owners, or a wrong snapshot, therefore changes an answer."""

import zlib
from collections import defaultdict

from flashover.wire.copies import EraseEntry, Fetch, Filed, ReadEntry, Restore, Save, Spill, Store
from flashover.wire.steps import RowResult, StepPlan, StepResult, TokenScore

VOCABULARY = 50
ECHO = 97  # a sequence that begins with this token mostly repeats its last five
STAND_IN = 98  # what a row draws when its mask is late
POISON = 99  # a sequence fails once it has run this token


def next_token(tokens):
    mixed = zlib.crc32(bytes(tokens))
    return tokens[-5] if tokens[0] == ECHO and mixed % 61 else mixed % VOCABULARY


def score(tokens):
    """Of the last token, given those before it."""
    return TokenScore(-float(zlib.crc32(bytes(tokens))), [])


def alone(request):
    """Return the tokens and the finish that a request gets with the engine to itself."""
    if POISON in request.prompt:
        return [], "failed"
    tokens = []
    while len(tokens) < request.max_tokens:
        tokens.append(next_token(request.prompt + tokens))
        if tokens[-1] in request.stop_tokens:
            return tokens, "stop"
    return tokens, "length"


class Slot:
    def __init__(self, admission):
        self.tokens, self.pages, self.length, self.drafts = list(admission.tokens), [], 0, []
        self.stop_tokens, self.last_position = admission.stop_tokens, admission.last_position
        self.state, self.broken, self.late = 0, False, False
        self.untold = [], 0  # what the last stage drew and kept, unknown to the others

    def ends(self, tokens, position):
        return tokens[position] in self.stop_tokens or position >= self.last_position


class FakeRunner:
    def __init__(self, limits):
        self.limits = limits
        self.slots, self.pages, self.places, self.cells, self.restored = {}, defaultdict(dict), {}, {}, {}
        self.disk, self.jobs = {}, []  # the second has the writes and reads that have begun
        self.computed = 0
        self.haul, self.hauled_layers = [], 0  # its rows, and how far they have come

    def execute(self, plan, late=()):
        """`late` has the slots whose masks missed the step."""
        limits = self.limits
        assert sum(row.count for row in plan.rows) <= limits.step_tokens
        assert len({row.count > 0 for row in plan.rows}) <= 1
        assert len({row.slot for row in plan.rows}) == len(plan.rows)
        assert max(plan.verify, plan.draft) <= limits.depth
        assert plan.draft <= limits.drafts or all(row.distance for row in plan.rows if row.sample)
        if plan.pages_held is not None:  # experts take the others
            self.pages = defaultdict(dict, {page: own for page, own in self.pages.items() if page < plan.pages_held})
        self._check_haul(plan)
        self._copy(plan.before)
        for admission in plan.admissions:
            assert 0 <= admission.slot < limits.slots
            slot = self.slots[admission.slot] = Slot(admission)
            if resume := admission.resume:
                slot.pages, slot.length = list(resume.pages), resume.length
                slot.state, slot.broken = self.restored.pop(admission.slot)
        for row in plan.rows + (plan.leg.rows if plan.leg else []):
            assert all(0 <= page < plan.pages_held for page in row.new_pages)
            self.slots[row.slot].pages += row.new_pages
        self.haul += plan.leg.rows if plan.leg else []
        self._check_beside(plan)
        if plan.leg:
            self._run_leg(plan.leg)
        rows = [self._run(plan, row, self.slots[row.slot], row.slot in late) for row in plan.rows]
        self._copy(plan.beside + plan.after)
        for order in plan.files:
            if isinstance(order, EraseEntry):
                assert order.name not in [
                    job.name if isinstance(job, ReadEntry) else job.entry.name for job in self.jobs
                ]
                self.disk.pop(order.name, None)
            else:
                self.jobs.append(order)
        return StepResult(plan.step, rows)

    def file(self, index=0, ok=True):
        """End a write or a read."""
        job = self.jobs.pop(index)
        if isinstance(job, ReadEntry):
            ok &= job.name in self.disk
            self.cells |= zip(job.cells, self.disk[job.name][1] if ok else [None] * len(job.cells), strict=True)
            return Filed(job.name, ok)
        if job.entry.parent and job.entry.parent not in self.disk:
            return Filed(job.entry.name, False, orphan=True)
        if ok:
            self.disk[job.entry.name] = job.entry, [self.cells[cell] for cell in job.cells]
        assert sum(len(cells) for _, cells in self.disk.values()) <= self.limits.disk_cells
        return Filed(job.entry.name, ok)

    def _check_haul(self, plan):
        hauled = [row.slot for row in self.haul + (plan.leg.rows if plan.leg else [])]
        assert len(set(hauled)) == len(hauled) and not set(hauled) & {row.slot for row in plan.rows}
        assert not {row.slot for row in self.haul} & {each.slot for each in plan.admissions}
        assert not (hauled and plan.viewing and plan.viewing.looks)
        if plan.reading:
            assert not plan.leg
            assert not hauled or sum(row.count for row in plan.rows) <= self.limits.step_tokens // 2

    def _run_leg(self, leg):
        """The first leg writes the keys and spoils the states, and the others must find both as they were left."""
        assert leg.first == self.hauled_layers < leg.stop and bool(leg.rows) == (leg.first == 0)
        assert leg.last == (leg.stop == self.limits.layers) and self.limits.stages == 1
        assert leg.tokens == sum(row.count for row in self.haul) <= self.limits.step_tokens
        size = self.limits.page_size
        for row in self.haul:
            slot = self.slots[row.slot]
            assert row.count and not (row.sample or row.score)
            for position in range(slot.length, slot.length + row.count):
                page = self.pages[slot.pages[position // size]]
                if leg.rows:
                    page[position % size] = slot.tokens[position]
                assert page[position % size] == slot.tokens[position]
            if leg.rows:
                slot.state = "part of the way", slot.state
            if leg.last:
                slot.state = slot.state[1]
                self._run(StepPlan(0, []), row, slot, late=False)
        self.haul, self.hauled_layers = ([], 0) if leg.last else (self.haul, leg.stop)

    def _check_beside(self, plan):
        """Those copies run at the same time as the rows."""
        slots = [self.slots[row.slot] for row in plan.rows + self.haul]
        read = {page for slot in slots for page in slot.pages}
        written = {page for slot in slots for page in slot.pages[(slot.length - 1) // self.limits.page_size :]}
        for copy in plan.beside:
            assert isinstance(copy, Store | Fetch | Spill)
            assert isinstance(copy, Spill) or not (read if isinstance(copy, Fetch) else written) & set(copy.pages)

    def _copy(self, copies):
        for copy in copies:
            match copy:
                case Save(slot, page, place, kept):
                    own = self.slots[slot]
                    assert isinstance(own.state, int), "its layers stand at different lengths"
                    assert kept == own.untold[1], "the first stage would save a state without its last round"
                    self._put(place, ((own.state, own.broken), dict(self.pages[page])))
                case Restore(slot, page, place):
                    parts = [self.places[place]] if isinstance(place, int) else [self.cells[cell] for cell in place]
                    assert all(part == parts[0] for part in parts)
                    self.restored[slot], self.pages[page] = parts[0][0], dict(parts[0][1])
                case Spill(place, cells):
                    self._put(cells, self.places[place])
                case Store(pages, cells):
                    for page, cell in zip(pages, cells, strict=True):
                        self._put([cell], dict(self.pages[page]))
                case Fetch(pages, cells):
                    assert len(set(pages)) == len(pages)
                    self.pages |= {page: dict(self.cells[cell]) for page, cell in zip(pages, cells, strict=True)}

    def _put(self, place, value):
        if isinstance(place, int):
            assert 0 <= place < self.limits.snapshots
            self.places[place] = value
        else:
            assert max(place) < self.limits.host_snapshots * self.limits.snapshot_cells
            assert not any(set(job.cells) & set(place) for job in self.jobs)
            self.cells |= dict.fromkeys(place, value)

    def _run(self, plan, row, slot, late):
        verify = plan.verify * (row in plan.round)
        size, start, end = self.limits.page_size, slot.length, slot.length + row.count - verify
        assert start + (not slot.late) <= end <= len(slot.tokens) and slot.late == (row.count == 0)
        assert len(slot.pages) <= -(-self.limits.max_model_len // size)
        assert row.sample == (end == len(slot.tokens))
        assert (row.drawn, row.kept) == slot.untold, "the first stage would run the wrong token"
        assert len(slot.drafts) >= verify and (not verify or end - start == 1)
        self.computed += end - start

        def page(position):
            """Whatever runs past the pages goes to a spare one."""
            return self.pages[slot.pages[position // size] if position < len(slot.pages) * size else -1]

        run = slot.tokens[:end] + slot.drafts[:verify]
        ahead = row.sample * max(min(plan.draft, self.limits.drafts) - 1, 0)  # drafting writes there
        for position in range(start, len(run) + ahead):
            page(position)[position % size] = run[position] if position < len(run) else 0
        history = [page(position)[position % size] for position in range(len(run))]
        first = end - 1
        assert slot.state == zlib.crc32(bytes(run[:start])), "the state is that of other tokens"
        tokens = [next_token(history[:end])] if row.sample else []
        while tokens and not late and end < len(run) and run[end] == tokens[-1]:
            if slot.ends(run, first) or slot.ends(run, end):
                break
            end += 1
            tokens.append(next_token(history[:end]))
        slot.length, slot.state = end, zlib.crc32(bytes(run[:end]))
        scored = range(start + 1, end + 1 - row.sample) if row.score else ()
        known_scores = [score(slot.tokens[: position + 1]) for position in scored]
        slot.tokens, slot.drafts, slot.late = slot.tokens + tokens * (not late), [], late
        tokens = [STAND_IN] if late else tokens
        for _ in range(plan.draft if row.sample else 0):  # three in four are right
            ahead = slot.tokens + slot.drafts
            guess = (next_token(ahead) + (zlib.adler32(bytes(ahead)) % 4 == 0)) % VOCABULARY
            slot.drafts.append(ahead[-row.distance] if row.distance else guess)
        if self.limits.stages > 1:
            slot.untold = [] if late else tokens[-1:] + slot.drafts, len(tokens) if verify else 0
        if row.sample and (slot.broken or POISON in history[:end]):
            return RowResult(failed=True)
        return RowResult(tokens, [], known_scores, drafts=slot.drafts)
