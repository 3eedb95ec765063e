from collections import defaultdict, deque

from flashover.scheduler.scheduler import Scheduler
from flashover.wire.requests import Request
from flashover.wire.steps import Limits, Masks, RowResult, StepResult
from tests.scheduler.fake_runner import VOCABULARY, FakeRunner


class Spy:
    """Stands in for a grammar's process. `lag` gives the seconds that it takes to answer after so many tokens."""

    def __init__(self, clock, lag):
        self.seen, self.asked, self.error, self.closed = [], [], "", False
        self._clock, self._lag = clock, lag
        self.advance([], [])

    @property
    def masks(self):
        return [b"mask"] * 16 if self._clock() >= self.due else None

    def advance(self, tokens, drafts):
        self.seen += tokens
        self.asked.append((len(self.seen), drafts))
        self.due = self._clock() + self._lag(len(self.seen))

    def close(self):
        self.closed = True


class Rig:
    """Drives a scheduler as its process does. `cost` gives the seconds that a plan takes."""

    def __init__(self, slots=4, pages=16, page_size=4, max_model_len=32, step_tokens=8, cost=None, lag=None, **more):
        limits = Limits(slots, pages, page_size, max_model_len, step_tokens, vocabulary=VOCABULARY, **more)
        self.now, self.cost = 0.0, cost or (lambda plan: 0.001)
        self.spies, self._lag = {}, lag or (lambda seen: 0)
        self.scheduler, self.runner = Scheduler(limits, lambda: self.now, self._connect), FakeRunner(limits)
        self.plans, self.masks, self.results = [], [], deque()
        self.updates, self.times = defaultdict(list), defaultdict(list)

    def restart(self):
        """Start again with nothing but the files that are whole."""
        disk, limits = self.runner.disk, self.scheduler.limits
        self.scheduler, self.runner = Scheduler(limits, lambda: self.now, self._connect), FakeRunner(limits)
        self.plans, self.results, self.runner.disk = [], deque(), disk
        self.scheduler.load_entries([[entry for entry, _ in disk.values()]])
        return self

    def add(self, *requests):
        for request in requests:
            self.scheduler.add(request)
        self.feed()
        return self

    def _connect(self, address, stop_tokens):
        self.spies[address] = Spy(lambda: self.now, self._lag)
        return self.spies[address]

    def feed(self):
        while order := self.scheduler.order():
            if isinstance(order, Masks):
                self.masks.append(order)
                self.results.append(self.runner.execute(self.plans[-1], order.late))
            else:
                self.plans.append(order)
                self.results.extend([] if order.masked else [self.runner.execute(order)])
        self.scheduler.audit()

    def wait(self):
        """Let time pass until a mask comes, or the scheduler stops waiting for one."""
        patience = self.scheduler.patience
        moments = [spy.due for spy in self.scheduler.computing] + ([] if patience is None else [self.now + patience])
        self.now = min(moments) + 1e-9
        self.feed()

    def step(self):
        result = self.results.popleft()
        self.now += self.cost(self.plans[result.step])
        for update in self.scheduler.record(result):
            self.updates[update.id].append(update)
            self.times[update.id].append(self.now)
        self.feed()

    def file(self, index=0, ok=True):
        self.scheduler.record_file(self.runner.file(index, ok))
        self.feed()

    def drain(self):
        while self.results or self.scheduler.computing or self.runner.jobs:
            assert len(self.plans) < 20_000, "livelock"
            self.step() if self.results else self.file() if self.runner.jobs else self.wait()
        load = self.scheduler.load
        assert self.scheduler.idle
        assert (load.running, load.waiting, load.pages_used, load.unwritten) == (0, 0, 0, 0)
        return self

    def answer(self, request):
        updates = self.updates[request.id]
        assert not any(update.finish for update in updates[:-1])
        return [token for update in updates for token in update.tokens], updates[-1].finish if updates else None

    def cached(self, request):
        return sum(update.cached for update in self.updates[request.id])

    def table(self):
        """Each plan as a list of slot:count, with a * where the row samples."""
        return [" ".join(f"{row.slot}:{row.count}{'*' * row.sample}" for row in plan.rows) for plan in self.plans]


class Instant:
    """Answers without reading the context, for tests of the scheduler's own work."""

    jobs = ()

    def execute(self, plan, late=()):
        rows = [RowResult([100 + plan.step] * row.sample, drafts=[2] * plan.draft) for row in plan.rows]
        return StepResult(plan.step, rows)


def large(**more):
    limits = {"slots": 8, "pages": 6000, "page_size": 64, "max_model_len": 1 << 18, "step_tokens": 8192}
    rig = Rig(**(limits | more))
    rig.runner, rig.scheduler.audit = Instant(), lambda: None
    return rig


def request(id, length, max_tokens, **more):
    return Request(id, [(id + position) % VOCABULARY for position in range(length)], max_tokens, **more)
