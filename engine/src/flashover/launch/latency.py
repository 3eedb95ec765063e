"""Times what a client waits for: gaps in its stream, the next turn's first token, and a round of speculation."""

import math
import random
import time
from dataclasses import dataclass, field
from itertools import pairwise
from queue import SimpleQueue
from statistics import median

from flashover.launch.engine import Engine
from flashover.server.client import Event
from flashover.spec.errors import EngineError
from flashover.wire.requests import Request
from flashover.wire.steps import Limits, Sampling

_ANSWER = 320
_ONLOOKER = 4096  # tokens of the stream that runs beside a cell
HISTORY, TURN = 65536, 200
_OPENING = 5  # tokens with which a chat's prompt opens the answer


@dataclass(frozen=True)
class Cell:
    """Prompts that arrive together while another answer streams."""

    prompts: int
    length: int

    @property
    def name(self) -> str:
        return f"{self.prompts} x {self.length // 1024}K"

    def at_once(self, limits: Limits) -> int:
        """How many of them the engine can hold beside the onlooker."""
        if self.length + _ANSWER > limits.max_model_len:
            return 0
        room = limits.pages - math.ceil(_ONLOOKER / limits.page_size)
        each = math.ceil((self.length + _ANSWER) / limits.page_size) + 1
        return max(0, min(self.prompts, limits.slots - 1, room // each))


CELLS = Cell(1, 65536), Cell(4, 65536), Cell(8, 16384)


@dataclass(frozen=True)
class Flow:
    longest_gap: float  # seconds, in any stream
    prefill: float  # tokens a second, while any prompt waits for its first token
    prefill_alone: float
    seconds: float


@dataclass
class _Trace:
    sent: float
    updates: list[float] = field(default_factory=list)
    cached: int = 0
    open: bool = True


class _Watch:
    """Sends random prompts, and notes when each update arrives."""

    def __init__(self, engine: Engine, seed: str) -> None:
        self._client, self._vocabulary = engine._frontend.client, engine.limits.vocabulary
        self._random, self._events = random.Random(seed), SimpleQueue[tuple[float, Event]]()
        self._traces: dict[int, _Trace] = {}

    def text(self, length: int) -> list[int]:
        return self._random.choices(range(self._vocabulary), k=length)

    def send(self, prompt: list[int], answer: int, boundaries: tuple[int, ...] = ()) -> _Trace:
        sampling = Sampling(temperature=1.0, top_k=20, top_p=0.95, seed=len(self._traces))
        request = Request(next(self._client.ids), prompt, answer, sampling, boundaries=list(boundaries))
        self._traces[request.id] = trace = _Trace(time.perf_counter())
        self._client.submit([request], lambda event: self._events.put((time.perf_counter(), event)))
        return trace

    def receive(self) -> None:
        moment, update = self._events.get()
        if isinstance(update, EngineError):
            raise update
        if update.finish == "failed":
            raise EngineError("The model's logits were not finite, so the figures would mean nothing.")
        trace = self._traces[update.id]
        trace.updates.append(moment)
        trace.cached, trace.open = trace.cached + update.cached, not update.finish

    def finish(self, trace: _Trace) -> _Trace:
        while trace.open:
            self.receive()
        return trace

    def abort(self) -> None:
        self._client.abort(list(self._traces))


def measure_flow(engine: Engine, cell: Cell) -> Flow:
    """Those that the engine cannot hold yet are sent as others end, so that no wait for memory counts as prefill."""
    watch, at_once = _Watch(engine, cell.name), cell.at_once(engine.limits)
    alone = watch.finish(watch.send(watch.text(cell.length), 1))
    prompts = [watch.text(cell.length) for _ in range(cell.prompts)]
    onlookers, traces = list[_Trace](), list[_Trace]()
    while prompts or any(trace.open for trace in traces):
        if not onlookers or not onlookers[-1].open:
            onlookers.append(watch.send(watch.text(16), min(_ONLOOKER, engine.limits.max_model_len) - 16))
        while onlookers[0].updates and prompts and sum(trace.open for trace in traces) < at_once:
            traces.append(watch.send(prompts.pop(), _ANSWER))
        watch.receive()
    watch.abort()
    reading = until = 0.0
    for trace in traces:
        reading += max(0.0, trace.updates[0] - max(trace.sent, until))
        until = max(until, trace.updates[0])
    return Flow(
        longest_gap=max(later - sooner for trace in onlookers + traces for sooner, later in pairwise(trace.updates)),
        prefill=cell.prompts * cell.length / reading,
        prefill_alone=cell.length / (alone.updates[0] - alone.sent),
        seconds=max(trace.updates[-1] for trace in traces) - traces[0].sent,
    )


def measure_turn(engine: Engine, history: int = HISTORY) -> float:
    """Return the median seconds to the first token of three turns, each of which adds to the one before."""
    watch, waits = _Watch(engine, "turns"), []
    messages = watch.text(history)
    for turn in range(4):
        trace = watch.finish(watch.send(messages + watch.text(_OPENING), 1, (len(messages),)))
        if turn and trace.cached != len(messages) - TURN:
            raise EngineError("A turn did not reuse its history. Leave prefix caching on, with memory for snapshots.")
        waits.append(trace.updates[0] - trace.sent)
        messages = messages + watch.text(TURN)
    return median(waits[1:])


def measure_step(engine: Engine) -> float:
    """Return the median seconds of one sequence's step after a prompt of 1K: a round, if the engine speculates."""
    watch = _Watch(engine, "steps")
    updates = watch.finish(watch.send(watch.text(1024), 256)).updates
    return median(later - sooner for sooner, later in pairwise(updates))
