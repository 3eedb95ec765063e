"""Continuous batching, as a function of requests and results.

A step is planned before the results of earlier ones are known. It gives each stream a token and its drafts, and the
rest of its time to prompts: a chunk of their tokens, or a leg of a haul.

In a pipeline, the first stage learns a drawn token from the row that runs it, so that row waits for the last one's
result. The stages are kept busy by a prompt's consecutive chunks, and by dealing the decoding sequences into one batch
for each stage.

A grammar's masks follow their step's plan, and are computed while its forward pass runs. The step does not wait for one
that is late. That sequence sits out until its mask has come, and then draws from the logits that were kept for it.

Cached prefixes move beside a step's rows, and in a step of their own if there are no rows.
"""

import time
from collections import Counter, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from math import ceil, inf

from msgspec.structs import replace

from flashover.scheduler.dealing import deal
from flashover.scheduler.drafting import Drafting
from flashover.scheduler.hauling import Hauling
from flashover.scheduler.matcher import Matcher
from flashover.scheduler.pace import Pace
from flashover.scheduler.residents import Residents
from flashover.scheduler.sequence import Sequence
from flashover.scheduler.sight import Sight
from flashover.scheduler.steering import Steered, must_steer
from flashover.wire.copies import Copy, Entry, Fetch, Filed, Restore, Save, Store
from flashover.wire.pictures import Viewing
from flashover.wire.requests import Load, Request, Update
from flashover.wire.steps import Admission, Leg, Limits, Masks, Row, RowResult, StepPlan, StepResult

_PATIENCE_ALONE = 1.0  # seconds that a lone sequence's step waits for its masks, so that it is always cut alike


@dataclass(frozen=True)
class _Shares:
    """Who gets a step's time."""

    decoding: list[Sequence]
    verify: int  # drafts for each of those
    chunks: dict[Sequence, int]  # tokens of prompts
    leg: Leg | None
    admissions: dict[Sequence, Admission]
    viewing: Viewing | None
    looking: int  # its cost, in prompt tokens

    @property
    def empty(self) -> bool:
        return not (self.decoding or self.chunks or self.leg or self.admissions or self.viewing)

    @property
    def prompt_tokens(self) -> int:
        """Drafts beside prompts count too, since they take their place."""
        return sum(self.chunks.values(), self.verify * len(self.decoding)) if self.chunks else 0


@dataclass(frozen=True)
class _Flight:
    owners: list[tuple[Sequence, int]]  # for each row, its sequence and its first position
    decodes: bool
    drafts: dict[Sequence, int]  # of the rows that have any
    prompt_tokens: int
    sent: float
    read: int = 0  # of the prompt tokens, those that have not been run before
    looking: int = 0  # the tower's work, in prompt tokens
    delayed: bool = False  # its time says more about its copies, or about a grammar, than about its rows
    leg: Leg | None = None
    late: set[Sequence] = field(default_factory=set)  # those whose rows draw only a stand-in


class Scheduler:
    def __init__(
        self,
        limits: Limits,
        clock: Callable[[], float] = time.monotonic,
        connect: Callable[[bytes, frozenset[int]], Matcher] = Matcher,
    ) -> None:
        self.limits, self._clock, self._connect = limits, clock, connect
        self._residents, self._pace = Residents(limits, clock), Pace(limits)
        self._prefixes, self._tiers = self._residents.prefixes, self._residents.prefixes.tiers
        self.sight, self.drafting = Sight(limits), Drafting(limits)
        self._hauling = Hauling(limits, self._pace, self.sight)
        self._open: dict[int, Sequence] = {}  # waiting, running, or with only its last tokens to come
        self._in_flight: deque[_Flight] = deque()
        self._unmasked: list[Sequence] = []  # those whose grammars the latest step waits for
        self._waiting_since: float | None = None  # for their masks
        self._matchers: dict[int, Matcher | Steered] = {}  # by request, from the first row that needs masks
        self._redrew = False  # the latest step had no forward pass
        self._steps, self._counts = 0, Counter[str]()
        self._last_result = self._read_seconds = 0.0

    @property
    def idle(self) -> bool:
        return not (self._open or self._in_flight or self._tiers.copies or self._hauling.sequences)

    @property
    def load(self) -> Load:
        residents, prefixes, tiers = self._residents, self._prefixes, self._tiers
        return Load(
            running=len(self._open) - len(residents.waiting),
            waiting=len(residents.waiting),
            pages_used=prefixes.promised,
            pages_cached=min(tiers.idle_pages, self.limits.pages - prefixes.promised),
            snapshots=len(prefixes.tree.snapshots),
            host_cells=tiers.cells.size - tiers.cells.free,
            disk_cells=tiers.disk_cells,
            unwritten=prefixes.disk.backlog,
            evictions=residents.evictions,
            reading=any(flight.read for flight in self._in_flight),
            read_seconds=self._read_seconds,
            parked=residents.parked,
            fetched_tokens=prefixes.fetched_tokens,
            loaded_tokens=prefixes.loaded_tokens,
            **self._counts,
        )

    @property
    def computing(self) -> list[Matcher | Steered]:
        """The matchers whose masks are on their way."""
        return [matcher for matcher in self._matchers.values() if matcher.masks is None]

    @property
    def patience(self) -> float | None:
        """Seconds until `order` stops waiting for masks, if it waits for any."""
        if self._waiting_since is None:
            return None
        patience = self._pace.patience if len(self._open) > 1 else _PATIENCE_ALONE
        return max(0.0, self._waiting_since + patience - self._clock())

    def load_entries(self, found: list[list[Entry]]) -> None:
        """Take in the prefixes that each rank has on disk."""
        self._prefixes.load(found)

    def record_file(self, filed: Filed) -> None:
        self._prefixes.record(filed)

    def add(self, request: Request) -> None:
        self._residents.enqueue(self._open_sequence(request))

    def remove(self, request_id: int) -> None:
        """Forget a request and free its memory, unless it is hauled. Rows of it in flight will be passed over."""
        if (sequence := self._open.pop(request_id, None)) and not sequence.hauled:
            self._residents.release(sequence)
        if matcher := self._matchers.pop(request_id, None):
            matcher.close()

    def drop_failed(self) -> list[Update]:
        """End the sequences whose matchers have failed."""
        failures = [
            Update(key, finish="failed", error=each.error) for key, each in self._matchers.items() if each.error
        ]
        for failure in failures:
            self.remove(failure.id)
        return failures

    def order(self) -> StepPlan | Masks | None:
        """Return what to tell the runners next, or None if that depends on a request, a result or a mask."""
        if self._unmasked:
            return self._masks()
        if len(self._in_flight) > self.limits.stages:  # one step runs on each stage, and the next waits on the device
            return None
        return (self._plan() or self._redraw()) if self._redrew else (self._redraw() or self._plan())

    def record(self, result: StepResult) -> list[Update]:
        """Take in the result of the oldest step in flight."""
        flight = self._in_flight.popleft()
        if flight.leg:
            self._pace.record_leg(flight.leg, flight.sent, self._clock())
        elif flight.delayed:
            self._pace.record(0, flight.sent, self._clock(), forward=False)
        elif flight.looking:
            self._pace.record_looking(flight.prompt_tokens + flight.looking, flight.sent, self._clock())
        else:
            self._pace.record(flight.prompt_tokens, flight.sent, self._clock(), flight.decodes)
        began, self._last_result = max(flight.sent, self._last_result), self._clock()
        if flight.read:
            self._counts.update(read_tokens=flight.read)
            self._read_seconds += self._last_result - began
        updates = (
            self._record_row(sequence, start, flight, row)
            for (sequence, start), row in zip(flight.owners, result.rows, strict=True)
            if self._is_open(sequence)
        )
        return list(filter(None, updates))

    def index_some(self) -> bool:
        """Use a spare moment to index a running sequence's prompt for lookups. Return False if all are done."""
        return any(each.outlook.lookup.index_some() for each in self._residents.running if each.outlook)

    def audit(self) -> None:
        self._residents.audit()

    def _open_sequence(
        self, request: Request, matcher: Matcher | Steered | None = None, cold: bool = False
    ) -> Sequence:
        outlook = self.drafting.outlook_for(request)
        self._open[request.id] = sequence = Sequence(request, self.limits.page_size, matcher, cold, outlook)
        return sequence

    def _share_out(self) -> _Shares:
        """Admit and evict sequences, and divide the next step among those that run."""
        residents, tiers, hauling = self._residents, self._tiers, self._hauling
        tiers.allowance = inf
        residents.evict_leavers()
        decoding = self._choose_decoding()
        budget = max(0, hauling.step_tokens - len(decoding))
        if paced := any(each.decoding and each.known > len(each.request.prompt) for each in residents.running):
            # Only then, so that a request that runs alone is always cut alike, and waits for no step of copies.
            budget, tiers.allowance = min(budget, self._pace.budget(len(decoding))), 0
        if timing := paced and bool(decoding) and self._pace.decoding.is_due(self._clock()):
            budget = 0
        admissions = residents.admit(budget) if budget else {}
        staying = (each for each in residents.running if not each.leaving and self._is_open(each))
        prefilling = [each for each in staying if not each.decoding or each in admissions]
        # In a pipeline, a step without rows seems to end at once, so the tower's work would pile up before a stream.
        for_tower = budget * bool(decoding) if paced else None
        viewing = self.sight.plan(prefilling, 0 if hauling.sequences else for_tower)  # a haul has the tower's room
        looking = viewing.cost if viewing else 0
        budget = max(0, budget - paced * looking)
        readers = [each for each in prefilling if each.readable and budget and not each.hauled]
        readers, leg = ([], None) if timing else hauling.plan(readers, paced, bool(decoding), bool(looking))
        _learn(decoding)
        verify = self.drafting.to_verify(decoding, budget // 2 if readers else self.limits.step_tokens)
        chunks = deal(readers, budget - verify * len(decoding))
        return _Shares(decoding, verify, chunks, leg, admissions, viewing, looking)

    def _plan(self) -> StepPlan | None:
        shares, tiers, hauling = self._share_out(), self._tiers, self._hauling
        before, tiers.copies, tiers.allowance = tiers.copies, [], self.limits.step_cells
        self._residents.move_prefixes()
        beside, tiers.copies = tiers.copies, []
        if shares.empty and not (before or beside or tiers.files):
            return None

        verify, leg, viewing = shares.verify, shares.leg, shares.viewing
        counts = dict.fromkeys(shares.decoding, 1) | shares.chunks
        drafts = dict.fromkeys(shares.decoding if verify else (), verify)
        _learn(shares.chunks)
        owners = [(sequence, sequence.length) for sequence in counts]
        if pastes := list(self.sight.pastes(counts, drafts)):
            viewing = replace(viewing or Viewing(), pastes=pastes)
        rows, sampling, draft = self._advance(counts, drafts)
        for sequence in *counts, *(hauling.sequences if leg and leg.rows else ()):
            if sequence.matcher is None and (matcher := self._matcher_for(sequence)):
                sequence.matcher = self._matchers[sequence.request.id] = matcher
        read = sum(sequence.note_read(start) for sequence, start in owners) + (hauling.read_by(leg) if leg else 0)
        self._unmasked = [sequence for sequence in sampling if sequence.matcher]
        held = max(tiers.pages.reach, _reach(before + beside))
        self._save_and_release(counts)
        plan = StepPlan(
            self._steps, rows, list(shares.admissions.values()), verify, draft, bool(self._unmasked), held, before,
            beside, tiers.copies, tiers.files, viewing, len(shares.chunks), leg,
        )  # fmt: skip
        tiers.copies, tiers.files = [], []
        tokens, looking = shares.prompt_tokens, shares.looking
        delayed = self._is_delayed(plan, tokens)
        flight = _Flight(owners, bool(shares.decoding), drafts, tokens, self._clock(), read, looking, delayed, leg)
        self._in_flight.append(flight)
        self._steps, self._redrew = self._steps + 1, False
        return plan

    def _advance(
        self, counts: dict[Sequence, int], drafts: dict[Sequence, int]
    ) -> tuple[list[Row], list[Sequence], int]:
        """Return the rows, the sequences that sample, and how many drafts to make for each of those."""
        rows = {sequence: sequence.advance(count, drafts.get(sequence, 0)) for sequence, count in counts.items()}
        sampling = [sequence for sequence, row in rows.items() if row.sample]
        draft = self.drafting.to_make(sampling)
        return [sequence.with_drafts(row, draft) for sequence, row in rows.items()], sampling, draft

    def _save_and_release(self, with_rows: Iterable[Sequence]) -> None:
        """What follows a step's rows, and the haul that it may end."""
        for sequence in with_rows:
            self._residents.save_prompt(sequence)
            self._release_if_done(sequence)
        for sequence in self._hauling.take_ended():
            self._residents.save_prompt(sequence)
            if not self._is_open(sequence):
                self._residents.release(sequence)

    def _is_delayed(self, plan: StepPlan, prompt_tokens: int) -> bool:
        moved = sum(len(x.cells) for x in plan.before + plan.beside if isinstance(x, Store | Fetch))
        copying = moved > self.limits.step_cells // 8 or (bool(plan.before) and prompt_tokens < self._pace.tokens // 2)
        return copying or (plan.masked and len(self._open) == 1)  # a lone sequence waits for its masks

    def _matcher_for(self, sequence: Sequence) -> Matcher | Steered | None:
        request, steering = sequence.request, sequence.request.steering
        matcher = None if request.grammar is None else self._connect(request.grammar, request.stop_tokens)
        if steering and (matcher or must_steer(steering, sequence.generated, sequence.awaited + sequence.unsure)):
            return Steered(request, steering, self.limits.vocabulary, matcher).start(
                sequence.generated, sequence.drafts
            )
        return matcher

    def _redraw(self) -> StepPlan | None:
        """Draw for the sequences whose late masks have come."""
        self._unmasked = ready = [
            each for each in self._residents.running if each.matcher and each.late and each.matcher.masks
        ]
        if not ready:
            return None
        _learn(ready)
        owners = [(sequence, sequence.length) for sequence in ready]
        rows, _, draft = self._advance(dict.fromkeys(ready, 0), {})
        self._in_flight.append(_Flight(owners, False, {}, 0, self._clock()))
        self._steps, self._redrew = self._steps + 1, True
        return StepPlan(self._steps - 1, rows, draft=draft, masked=True)

    def _release_if_done(self, sequence: Sequence) -> None:
        """Its last row is on its way. It keeps its slot if it may have to draw again, or its answer is to be cached."""
        keeps = sequence.matcher or self._residents.caches_answer(sequence, sequence.longest)
        if sequence.length >= sequence.longest and not keeps:
            self._residents.release(sequence)

    def _choose_decoding(self) -> list[Sequence]:
        """More batches than stages would only read the weights again."""
        residents, stages = self._residents, self.limits.stages
        decoding = [
            each for each in residents.running if each.decoding and not each.late and each.length < each.longest
        ]
        ready, places = decoding, len(decoding)
        if stages > 1:
            ready = [sequence for sequence in decoding if not sequence.awaited]
            unfilled = stages - sum(flight.decodes for flight in self._in_flight)
            places = min(ceil(len(decoding) / stages), ceil(len(ready) / unfilled)) if unfilled else 0
        return [
            each for each in ready[:places] if each in residents.running and not each.leaving and residents.grow(each)
        ]

    def _masks(self) -> Masks | None:
        """A grammar must have seen every token before those that the step draws."""
        wanted = {each: each.matcher for each in self._unmasked if each.matcher and self._is_open(each)}
        if any(sequence.awaited > 1 for sequence in wanted):
            return None
        flight = self._in_flight[-1]
        if late := [sequence for sequence, matcher in wanted.items() if matcher.masks is None]:
            if self._waiting_since is None:
                self._waiting_since = self._clock()
            if self.patience:
                return None
        self._unmasked, self._waiting_since = [], None
        for sequence in late:
            flight.late.add(sequence)
            sequence.miss(flight.drafts.get(sequence, 0))
            sequence.kept = int(sequence in flight.drafts and self.limits.stages > 1)
        masks = {each: matcher.masks or [self._stand_in(each)] for each, matcher in wanted.items()}
        joined = {each.slot: b"".join(own[: 1 + flight.drafts.get(each, 0)]) for each, own in masks.items()}
        return Masks(joined, [sequence.slot for sequence in late])

    def _stand_in(self, sequence: Sequence) -> bytes:
        """Return a mask that allows one token. It is not the first draft, so that no draft is accepted."""
        return (2 if sequence.drafts[:1] == [0] else 1).to_bytes(-(-self.limits.vocabulary // 32) * 4, "little")

    def _record_row(self, sequence: Sequence, start: int, flight: _Flight, row: RowResult) -> Update | None:
        request, first, verify = sequence.request, not sequence.generated, flight.drafts.get(sequence, 0)
        if sequence in flight.late:
            row = replace(row, tokens=[])
        if row.failed:
            for snapshot in sequence.claim.touched:
                self._tiers.drop(snapshot)
            if sequence.cached and first:  # the fault may be that of the sequence that made its snapshot
                self._residents.release(sequence)
                self._residents.enqueue(self._open_sequence(request, sequence.matcher, cold=True), first=True)
                return None
        if not (update := sequence.record(start, verify, row)):
            return None
        if first:
            self._counts.update(prompt_tokens=len(request.prompt), cached_tokens=update.cached)
        if verify and row.tokens:
            self._counts.update(rounds=1, drafted=verify, accepted=len(row.tokens) - 1)
        if self.limits.stages > 1:
            sequence.drawn, sequence.kept = row.tokens[-1:] + row.drafts, len(row.tokens) if verify else 0
        if update.finish:
            if not row.failed:
                self._residents.save_answer(sequence)
            self.remove(update.id)
        elif sequence in self._residents.running:
            self._release_if_done(sequence)
        return update

    def _is_open(self, sequence: Sequence) -> bool:
        return self._open.get(sequence.request.id) is sequence


def _learn(sequences: Iterable[Sequence]) -> None:
    for sequence in sequences:
        if sequence.outlook:
            sequence.outlook.learn()


def _reach(copies: list[Copy]) -> int:
    """Copies may name pages that have been freed since, and those must not go to experts yet."""
    pages = [each.page for each in copies if isinstance(each, Save | Restore)]
    return 1 + max(pages + [max(each.pages) for each in copies if isinstance(each, Store | Fetch)], default=-1)
