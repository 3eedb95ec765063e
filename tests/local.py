"""A real scheduler and a real runner in this process."""

import random
from collections import defaultdict, deque
from itertools import count
from queue import SimpleQueue

from flashover.scheduler.scheduler import Scheduler
from flashover.wire.copies import EraseEntry
from flashover.wire.requests import Request
from tests.driver import Driver


class Local:
    def __init__(self, model, steady=True, **settings):
        """Random weights would soon stop drafting, so unless it is asked to, the scheduler does not choose depths."""
        built = Driver(model, **settings).built
        self.runner, self._files, self.heard = built.runner, built.files, {}
        self.matchers, self._ids = {}, count()  # by the address that a request gives as its grammar
        self.scheduler = Scheduler(self.runner.limits, connect=lambda address, _: self.matchers[address])
        self.scheduler.drafting.steady = steady
        self.scheduler.load_entries([built.entries])
        self.after_launch = lambda plan: None
        self.galleries = {}  # by request

    def request(self, prompt, max_tokens, *more, **named):
        return Request(next(self._ids), list(prompt), max_tokens, *more, **named)

    def updates(self, *requests):
        """Run the requests together, with two steps in flight, and return the updates of each."""
        scheduler, pending, updates = self.scheduler, deque(), defaultdict(list)
        self.heard, filed = updates, SimpleQueue()

        def record():
            plan, step = pending.popleft()
            for update in scheduler.record(step.result()):
                updates[update.id].append(update)
            for order in plan.files:
                self._files.begin(order, filed.put)
                if not isinstance(order, EraseEntry):
                    scheduler.record_file(filed.get(timeout=60))

        def masks():
            while not (order := scheduler.order()):
                if pending:
                    record()
            return order

        for request in requests:
            scheduler.add(request)
        while not scheduler.idle or scheduler.load.unwritten:
            if plan := scheduler.order():
                pending.append((plan, self.runner.launch(plan, masks)))
                if plan.rows:
                    self.after_launch(plan)
            elif pending:
                record()
            for want in scheduler.sight.take_wants():
                for digest in want.wants:
                    self.galleries[want.id].supply(digest, (supplied := SimpleQueue()).put, supplied.put)
                    scheduler.sight.receive(supplied.get(timeout=60))
        scheduler.audit()
        return [updates[request.id] for request in requests]

    def generate(self, prompts, max_tokens, *more, **named):
        requests = [self.request(prompt, max_tokens, *more, **named) for prompt in prompts]
        return list(map(tokens_of, self.updates(*requests)))


def prompt(length, seed=0):
    return random.Random(seed).choices(range(200), k=length)


def tokens_of(updates):
    return [token for update in updates for token in update.tokens]
