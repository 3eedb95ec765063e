"""Times what a client waits for: gaps in its stream, and the next turn's first token."""

import random
import time
from dataclasses import dataclass, field
from itertools import pairwise
from queue import SimpleQueue
from statistics import median

from flashover.bench.results import Flow
from flashover.bench.workloads import ONLOOKER, TURN, TURNS, Workload
from flashover.frontend.client import Event
from flashover.launch.engine import Engine
from flashover.spec.errors import EngineError
from flashover.wire.requests import Request
from flashover.wire.steps import Sampling

OPENING = 5  # tokens with which a chat's prompt opens the answer


@dataclass(eq=False)
class Stream:
    sent: float
    updates: list[float] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    cached: int = 0
    open: bool = True


class Watch:
    """Sends random prompts, and notes when each update arrives."""

    def __init__(self, engine: Engine, seed: str) -> None:
        self._client, self._vocabulary = engine._frontend.client, engine.limits.vocabulary
        self._random, self._events = random.Random(seed), SimpleQueue[tuple[float, Event]]()
        self._streams: dict[int, Stream] = {}

    def text(self, length: int) -> list[int]:
        return self._random.choices(range(self._vocabulary), k=length)

    def send(self, prompt: list[int], answer: int, boundaries: tuple[int, ...] = ()) -> Stream:
        sampling = Sampling(temperature=1.0, top_k=20, top_p=0.95, seed=len(self._streams))
        request = Request(next(self._client.ids), prompt, answer, sampling, boundaries=list(boundaries))
        self._streams[request.id] = stream = Stream(time.perf_counter())
        self._client.submit([request], lambda event: self._events.put((time.perf_counter(), event)))
        return stream

    def receive(self) -> Stream:
        moment, update = self._events.get()
        if isinstance(update, EngineError):
            raise update
        if update.finish == "failed":
            raise EngineError("The model's logits were not finite, so the figures would mean nothing.")
        stream = self._streams[update.id]
        stream.updates.append(moment)
        stream.cached, stream.open = stream.cached + update.cached, not update.finish
        stream.tokens += update.tokens
        return stream

    def finish(self, stream: Stream) -> Stream:
        while stream.open:
            self.receive()
        return stream

    def abort(self) -> None:
        self._client.abort(list(self._streams))


def measure_flow(engine: Engine, workload: Workload) -> Flow:
    """Those that the engine cannot hold yet are sent as others end, so that no wait for memory counts as prefill."""
    watch, at_once = Watch(engine, workload.key), workload.at_once(engine.limits)
    alone = watch.finish(watch.send(watch.text(workload.prompt), 1))
    prompts = [watch.text(workload.prompt) for _ in range(workload.sequences)]
    onlookers, streams = list[Stream](), list[Stream]()
    while prompts or any(stream.open for stream in streams):
        if not onlookers or not onlookers[-1].open:
            onlookers.append(watch.send(watch.text(16), min(ONLOOKER, engine.limits.max_model_len) - 16))
        while onlookers[0].updates and prompts and sum(stream.open for stream in streams) < at_once:
            streams.append(watch.send(prompts.pop(), workload.answer))
        watch.receive()
    watch.abort()
    reading = until = 0.0
    for stream in streams:
        reading += max(0.0, stream.updates[0] - max(stream.sent, until))
        until = max(until, stream.updates[0])
    return Flow(
        at_once=at_once,
        longest_gap=max(later - sooner for stream in onlookers + streams for sooner, later in pairwise(stream.updates)),
        prefill=workload.sequences * workload.prompt / reading,
        prefill_alone=workload.prompt / (alone.updates[0] - alone.sent),
        seconds=max(stream.updates[-1] for stream in streams) - streams[0].sent,
    )


def measure_turn(engine: Engine, workload: Workload) -> float:
    """Return the median seconds to the first token of a few turns, each of which adds to the one before."""
    watch, waits = Watch(engine, "turns"), []
    messages = watch.text(workload.prompt)
    for turn in range(TURNS + 1):
        stream = watch.finish(watch.send(messages + watch.text(OPENING), 1, (len(messages),)))
        if turn and stream.cached != len(messages) - TURN:
            raise EngineError("A turn did not reuse its history. Leave prefix caching on, with memory for snapshots.")
        waits.append(stream.updates[0] - stream.sent)
        messages = messages + watch.text(TURN)
    return median(waits[1:])
