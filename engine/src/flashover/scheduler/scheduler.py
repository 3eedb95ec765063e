"""Continuous batching, as a function of requests and results.

A step is planned before the results of earlier ones are known. It either verifies drafts, or gives each stream one
token and the rest of its time to prompts.

In a pipeline, the first stage learns a drawn token from the row that runs it, so that row waits for the last one's
result. The stages are kept busy by a prompt's consecutive chunks, and by dealing the decoding sequences into one batch
for each stage.
"""

import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from math import ceil

from flashover.plan.depth import depths
from flashover.scheduler.grammar import Matcher
from flashover.scheduler.pace import Pace
from flashover.scheduler.residents import Residents
from flashover.scheduler.sequence import Sequence
from flashover.wire.requests import Load, Request, Update
from flashover.wire.steps import Limits, Masks, RowResult, StepPlan, StepResult


@dataclass(frozen=True)
class _Flight:
    owners: list[tuple[Sequence, int]]  # for each row, its sequence and its first position
    decodes: bool
    verify: int
    prompt_tokens: int
    sent: float


class Scheduler:
    def __init__(self, limits: Limits, clock: Callable[[], float] = time.monotonic) -> None:
        self.limits, self._clock = limits, clock
        self._residents, self._pace = Residents(limits), Pace(limits)
        self._depths = depths(limits.slots, limits.step_tokens, limits.drafts)
        self._open: dict[int, Sequence] = {}  # waiting, running, or with only its last tokens to come
        self._in_flight: deque[_Flight] = deque()
        self._unmasked: list[Sequence] = []  # those whose grammars the latest step waits for
        self._steps, self._counts = 0, Counter[str]()

    @property
    def idle(self) -> bool:
        return not self._open and not self._in_flight

    @property
    def load(self) -> Load:
        residents = self._residents
        waiting, pages = len(residents.waiting), residents.pages
        return Load(
            running=len(self._open) - waiting,
            waiting=waiting,
            pages_used=pages.used,
            pages_cached=pages.size - pages.used - pages.free,
            snapshots=len(residents.prefixes.snapshots),
            evictions=residents.evictions,
            **self._counts,
        )

    def add(self, request: Request, matcher: Matcher | None = None) -> None:
        self._open[request.id] = sequence = Sequence(request, self.limits.page_size, matcher)
        self._residents.enqueue(sequence)

    def remove(self, request_id: int) -> None:
        """Forget a request and free its memory. Rows of it that are in flight will be passed over."""
        if sequence := self._open.pop(request_id, None):
            self._residents.release(sequence)

    def order(self) -> StepPlan | Masks | None:
        """Return what to tell the runners next, or None if that depends on a request or a result."""
        if self._unmasked:
            return self._masks()
        # One step runs on each stage, while the next waits on the device.
        return self._plan() if len(self._in_flight) <= self.limits.stages else None

    def record(self, result: StepResult) -> list[Update]:
        """Take in the result of the oldest step in flight."""
        flight = self._in_flight.popleft()
        self._pace.record(flight.prompt_tokens, flight.sent, self._clock())
        updates = (
            self._record_row(sequence, start, flight.verify, row)
            for (sequence, start), row in zip(flight.owners, result.rows, strict=True)
            if self._is_open(sequence)
        )
        return list(filter(None, updates))

    def audit(self) -> None:
        self._residents.audit()

    def _plan(self) -> StepPlan | None:
        residents = self._residents
        decoding = self._choose_decoding()
        budget = self.limits.step_tokens - len(decoding)
        if any(sequence.decoding and sequence.known > len(sequence.request.prompt) for sequence in residents.running):
            # Only then, so that a request that runs alone is always cut alike.
            budget = min(budget, self._pace.budget(len(decoding)))
        before = set(residents.running)
        admissions = residents.admit(budget) if budget else []
        prefilling = [sequence for sequence in residents.running if not sequence.decoding or sequence not in before]
        chunks = _deal(prefilling, budget)
        if not decoding and not chunks:
            return None

        depth = self._depth(len(decoding))
        verify = depth if not chunks and all(sequence.drafted >= depth for sequence in decoding) else 0
        counts = dict.fromkeys(decoding, 1) | chunks
        owners = [(sequence, sequence.length) for sequence in counts]
        rows = [sequence.advance(count, verify) for sequence, count in counts.items()]
        sampling = [sequence for sequence, row in zip(counts, rows, strict=True) if row.sample]
        draft = self._depth(len(sampling)) if sampling and all(each in sampling for each in prefilling) else 0
        self._unmasked = [sequence for sequence in sampling if sequence.matcher]
        plan = StepPlan(self._steps, rows, admissions, [], verify, draft, bool(self._unmasked))
        for sequence in counts:
            sequence.drafted = draft
            if sequence.stops[:1] == [sequence.length]:
                snapshot, copies = residents.prefixes.save(
                    sequence.prompt, sequence.stops.pop(0), sequence.slot, sequence.pages
                )
                sequence.snapshots.append(snapshot)
                plan.copies.extend(copies)
            if sequence.length >= sequence.longest:
                residents.release(sequence)
        self._in_flight.append(_Flight(owners, bool(decoding), verify, sum(chunks.values()), self._clock()))
        self._steps += 1
        return plan

    def _choose_decoding(self) -> list[Sequence]:
        """More batches than stages would only read the weights again."""
        residents, stages = self._residents, self.limits.stages
        decoding = [sequence for sequence in residents.running if sequence.decoding]
        ready, places = decoding, len(decoding)
        if stages > 1:
            ready = [sequence for sequence in decoding if not sequence.awaited]
            unfilled = stages - sum(flight.decodes for flight in self._in_flight)
            places = min(ceil(len(decoding) / stages), ceil(len(ready) / unfilled)) if unfilled else 0
        return [sequence for sequence in ready[:places] if sequence in residents.running and residents.grow(sequence)]

    def _depth(self, sequences: int) -> int:
        return next(depth for size, depth in self._depths.items() if size >= sequences)

    def _masks(self) -> Masks | None:
        """A grammar must have seen every token before those that the step draws."""
        wanted, verify = list(filter(self._is_open, self._unmasked)), self._in_flight[-1].verify
        if any(sequence.awaited > 1 for sequence in wanted):
            return None
        self._unmasked = []
        return Masks({each.slot: each.matcher.masks(each.drafts[:verify]) for each in wanted if each.matcher})

    def _record_row(self, sequence: Sequence, start: int, verify: int, row: RowResult) -> Update | None:
        request, first = sequence.request, not sequence.generated
        if row.failed:
            for snapshot in sequence.snapshots:
                self._residents.prefixes.drop(snapshot)
            if sequence.cached and first:  # the fault may be that of the sequence that made its snapshot
                self.remove(request.id)
                self._open[request.id] = again = Sequence(request, self.limits.page_size, sequence.matcher, cold=True)
                self._residents.enqueue(again, first=True)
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
            self.remove(update.id)
        elif sequence.length >= sequence.longest and sequence in self._residents.running:
            self._residents.release(sequence)
        return update

    def _is_open(self, sequence: Sequence) -> bool:
        return self._open.get(sequence.request.id) is sequence


def _deal(prefilling: list[Sequence], budget: int) -> dict[Sequence, int]:
    """The oldest is sure of half the tokens, so that it cannot starve. The rest go to the shortest first."""
    if not prefilling:
        return {}
    counts = dict.fromkeys(prefilling, 0)
    counts[prefilling[0]] = min(prefilling[0].to_go, -(-budget // 2))
    budget -= counts[prefilling[0]]
    for sequence in sorted(prefilling, key=lambda sequence: sequence.to_go):
        more = min(sequence.to_go - counts[sequence], budget)
        counts[sequence] += more
        budget -= more
    return {sequence: count for sequence, count in counts.items() if count}
