"""Measures prefix reuse: agents that outgrow the card, and turns that come back from host memory and from the disk."""

import os
import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from statistics import median, quantiles
from tempfile import TemporaryDirectory, gettempdir

from flashover.bench.results import Agents, FromDisk, FromHost
from flashover.bench.waits import OPENING, Stream, Watch
from flashover.bench.workloads import ONLOOKER, SYSTEM_SHARE, TURN, Workload
from flashover.launch.engine import Engine
from flashover.spec.errors import EngineError, SettingsError
from flashover.spec.settings import Settings

_MESSAGES = 0.005, 0.047  # an agent's shortest and longest, as shares of its last prompt: 330 to 3,080 tokens of 64K


@dataclass
class _Conversation:
    """Its client sends each answer back whole."""

    watch: Watch
    tokens: list[int]
    boundaries: list[int] = field(default_factory=list)

    def add(self, message: int, answer: int) -> Stream:
        self.boundaries.append(len(self.tokens))
        self.tokens += self.watch.text(message)
        self.boundaries.append(len(self.tokens))
        self.tokens += self.watch.text(OPENING)
        return self.watch.send(list(self.tokens), answer, tuple(filter(None, self.boundaries)))


def measure_agents(engine: Engine, workload: Workload) -> Agents:
    """Each agent sends its next turn as soon as it has an answer."""
    watch, rng, before = Watch(engine, workload.key), random.Random(0), engine._frontend.client.load
    system, streams = watch.text(int(SYSTEM_SHARE * workload.prompt)), list[Stream]()
    turns, reusable = dict[Stream, _Conversation](), -len(system)  # the first to come must read the system prompt

    def go_on(agent: _Conversation) -> None:
        nonlocal reusable
        room = workload.prompt - len(agent.tokens) - OPENING
        if room > 0:
            reusable += len(agent.tokens)
            message = min(room, max(1, int(rng.uniform(*_MESSAGES) * workload.prompt)))
            streams.append(agent.add(message, workload.answer))
            turns[streams[-1]] = agent

    for _ in range(workload.sequences):
        go_on(_Conversation(watch, list(system)))
    while turns:
        if not (stream := watch.receive()).open:
            agent = turns.pop(stream)
            agent.tokens += stream.tokens
            go_on(agent)
    waits, load = [stream.updates[0] - stream.sent for stream in streams], engine._frontend.client.load
    return Agents(
        turns=len(streams),
        reused=sum(stream.cached for stream in streams) / reusable,
        of_the_card=(len(system) + workload.sequences * (workload.prompt - len(system)))
        / (engine.limits.pages * engine.limits.page_size),
        fetched_tokens=load.fetched_tokens - before.fetched_tokens,
        wait=median(waits),
        long_wait=quantiles(waits, n=20)[-1],
        longest_gap=_longest_gap(streams),
        seconds=max(stream.updates[-1] for stream in streams) - streams[0].sent,
    )


def measure_from_host(engine: Engine, workload: Workload) -> FromHost:
    """So many conversations take turns that each has left the card when its turn comes."""
    watch, client = Watch(engine, workload.key), engine._frontend.client
    chats = [_Conversation(watch, []) for _ in range(workload.in_rotation(engine.limits))]

    def turn(chat: _Conversation) -> float:
        known, fetched = len(chat.tokens) - OPENING, client.load.fetched_tokens
        stream = watch.finish(chat.add(TURN, 1))
        if stream.cached < known or client.load.fetched_tokens - fetched < 0.9 * known:
            raise EngineError("A turn did not get its history from host memory. Raise --snapshot-host-memory.")
        return stream.updates[0] - stream.sent

    def gap_during(work: Callable[[], object]) -> float:
        onlooker = watch.send(watch.text(16), min(ONLOOKER, engine.limits.max_model_len) - 16)
        while len(onlooker.updates) < 2:
            watch.receive()
        work()
        watch.abort()
        return _longest_gap([onlooker])

    reading = [watch.finish(chat.add(workload.prompt, 1)) for chat in chats[:-1]]
    in_prefill = gap_during(lambda: watch.finish(chats[-1].add(workload.prompt, 1)))
    waits = [turn(chat) for chat in chats]
    return FromHost(
        wait=median(waits),
        reading=median(stream.updates[0] - stream.sent for stream in reading),
        longest_gap=gap_during(lambda: [turn(chat) for chat in chats]),
        gap_in_prefill=in_prefill,
    )


def measure_from_disk(
    start: Callable[[Settings], Engine], settings: Settings, under: str | None, workload: Workload
) -> FromDisk:
    """One engine reads a history, and the next answers its turn. Neither reading finds the files in the page cache."""
    try:
        (parent := Path(under or gettempdir()).expanduser()).mkdir(0o700, parents=True, exist_ok=True)
        temporary = TemporaryDirectory(prefix="flashover-bench-", dir=parent)
    except OSError as error:
        raise SettingsError(f"Cannot write in {parent}: {error.strerror}. Choose another --prefix-cache-dir.") from None
    with temporary as folder:
        settings = replace(settings, prefix_cache_dir=folder)
        with start(settings) as engine:
            chat = _Conversation(Watch(engine, workload.key), [])
            chat.watch.finish(chat.add(workload.prompt, 1))
            engine._leader.wait(lambda: not engine._frontend.client.load.unwritten)
        files = [path for path in Path(folder).rglob("*") if path.is_file()]
        size, plain = sum(path.stat().st_size for path in files), _read_plainly(files)
        with start(settings) as engine:
            chat.watch = watch = Watch(engine, "after the restart")
            watch.finish(watch.send(watch.text(TURN + OPENING), 1, (TURN,)))  # a first request loads some kernels
            engine._leader.wait(lambda: not engine._frontend.client.load.unwritten)
            stream = watch.finish(chat.add(TURN, 1))
    if stream.cached < workload.prompt:
        raise EngineError("The turn did not get its history from the disk. Check the disk's room, and the log.")
    return FromDisk(wait=stream.updates[0] - stream.sent, size=size, plain=plain)


def _read_plainly(files: list[Path]) -> float:
    """Return the seconds that one thread takes to read the files, as `cat` would."""
    buffer, seconds = bytearray(1 << 20), 0.0
    for path in files:
        with path.open("rb", buffering=0) as file:
            began = time.perf_counter()
            while file.readinto(buffer):
                pass
            seconds += time.perf_counter() - began
            if hasattr(os, "posix_fadvise"):  # macOS lacks it
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return seconds


def _longest_gap(streams: list[Stream]) -> float:
    return max((later - sooner for stream in streams for sooner, later in pairwise(stream.updates)), default=0.0)
