"""The benchmark's agents at their full size, on the real scheduler, with steps that only take an H100's time."""

import itertools
from collections import deque
from types import SimpleNamespace

import pytest

from flashover.bench import reuse, waits, workloads
from flashover.scheduler.scheduler import Scheduler
from flashover.wire.steps import Limits, RowResult, StepResult

H100 = Limits(
    slots=11, pages=4096, page_size=64, max_model_len=262_144, step_tokens=8192, snapshots=2, host_snapshots=256,
    vocabulary=1000, snapshot_cells=73, step_cells=771, lends_pages=True,
)  # fmt: skip


def seconds_of(plan):
    """Fitted to the measured rates of decoding, of prefill alone, and of prefill beside a stream."""
    tokens = sum(row.count for row in plan.rows)
    on_card = 0.004 + 0.024 * (1 - (1 - 10 / 512) ** tokens) + tokens / 22_800
    return max(on_card, 0.06 * (tokens > len(plan.rows)))  # the host's time to launch a prefill


class Client:
    def __init__(self):
        self.now, self.ids, self._plans, self._listeners = 0.0, itertools.count(), deque(), {}
        self.scheduler = Scheduler(H100, lambda: self.now)

    @property
    def load(self):
        return self.scheduler.load

    def submit(self, requests, listener):
        for request in requests:
            self.scheduler.add(request)
            self._listeners[request.id] = listener

    def step(self):
        self._plans += iter(self.scheduler.order, None)
        plan = self._plans.popleft()
        self.now += seconds_of(plan)
        for update in self.scheduler.record(StepResult(plan.step, [RowResult([7] * row.sample) for row in plan.rows])):
            self._listeners[update.id](update)


class Watch(waits.Watch):
    def receive(self):
        while self._events.empty():
            self._client.step()
        return super().receive()


@pytest.mark.slow
def test_the_agents_read_nothing_twice_and_end_within_a_minute(monkeypatch):
    client, [workload] = Client(), workloads.choose("agents")
    monkeypatch.setattr(reuse, "Watch", Watch)
    monkeypatch.setattr(waits, "time", SimpleNamespace(perf_counter=lambda: client.now))
    found = reuse.measure_agents(SimpleNamespace(_frontend=SimpleNamespace(client=client), limits=H100), workload)
    client.scheduler.audit()
    assert client.load.read_tokens <= (20 + 16 * 44) * 1024
    assert found.reused > 0.9999 and found.of_the_card > 2.8 and found.fetched_tokens > 10 * 262_144
    assert 0 < found.longest_gap < 0.15 and found.seconds < 55
