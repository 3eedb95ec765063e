from collections import defaultdict, deque

from flashover.scheduler.scheduler import Scheduler
from flashover.wire.requests import Request
from flashover.wire.steps import Limits, Masks
from tests.scheduler.fake_runner import VOCABULARY, FakeRunner


class Rig:
    """Drives a scheduler as its process does. `cost` gives the seconds that a plan takes."""

    def __init__(self, slots=4, pages=16, page_size=4, max_model_len=32, step_tokens=8, cost=None, **more):
        limits = Limits(slots, pages, page_size, max_model_len, step_tokens, **more)
        self.now, self.cost = 0.0, cost or (lambda plan: 0.001)
        self.scheduler, self.runner = Scheduler(limits, lambda: self.now), FakeRunner(limits)
        self.plans, self.masks, self.results = [], [], deque()
        self.updates, self.times = defaultdict(list), defaultdict(list)

    def add(self, *requests):
        for request in requests:
            self.scheduler.add(request)
        self.feed()
        return self

    def feed(self):
        while order := self.scheduler.order():
            if isinstance(order, Masks):
                self.masks.append(order)
            else:
                self.plans.append(order)
                self.results.append(self.runner.execute(order))
        self.scheduler.audit()

    def step(self):
        result = self.results.popleft()
        self.now += self.cost(self.plans[result.step])
        for update in self.scheduler.record(result):
            self.updates[update.id].append(update)
            self.times[update.id].append(self.now)
        self.feed()

    def drain(self):
        while self.results:
            assert len(self.plans) < 20_000, "livelock"
            self.step()
        load = self.scheduler.load
        assert self.scheduler.idle
        assert (load.running, load.waiting, load.pages_used) == (0, 0, 0)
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


def request(id, length, max_tokens, **more):
    return Request(id, [(id + position) % VOCABULARY for position in range(length)], max_tokens, **more)
