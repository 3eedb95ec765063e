"""Arrivals, turns, cancellations, evictions, drafts and all tiers, on two stages of two ranks."""

import random
from queue import SimpleQueue

import pytest

from flashover import Engine
from flashover.wire.requests import Budget, Request, Steering
from flashover.wire.steps import Sampling
from tests.launch.running import eventually
from tests.local import Local
from tests.mtp import save_with_mtp

pytestmark = pytest.mark.slow

PAGES = 9
CROWD = 3  # the last requests, which come together and outgrow the pages
LAYOUT = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2, "speculative_tokens": 4, "dtype": "float32"}
TIGHT = {"max_model_len": 320, "max_num_seqs": 4, "max_num_batched_tokens": 48, "snapshot_host_memory": 800_000}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_with_mtp(tmp_path_factory.mktemp("model"))[0]


def traffic(rng, count, reference):
    """Random weights get drafts right only through the noise that they share with the draws, so most are hot.

    Yield each request with the answer that it gets alone. Later ones may send that answer back.
    """
    stems = [rng.choices(range(200), k=length) for length in (70, 129, 20)]
    for seed in range(count):
        stem = rng.choice(stems)
        prompt = stem + rng.choices(range(200), k=rng.randint(1, 60))
        sampling = Sampling(rng.choice([0, 3, 3, 6]), presence_penalty=rng.choice([0, 0.5]), seed=seed)
        more = {"boundaries": [len(stem)] * (seed % 2), "stop_tokens": frozenset(rng.sample(range(200), 2))}
        wish = prompt, rng.randint(1, 64), sampling
        (answer,) = reference.generate([prompt], *wish[1:], **more)
        stems += [each for each in (prompt[:-1], prompt + answer) if len(each) < 196]
        yield *wish, more, answer
    for seed in range(CROWD):
        wish = rng.choices(range(200), k=118), 80, Sampling(30, seed=seed)
        banned = [[first, last] for first in range(0, 200, 2) for last in range(0, 200, 9)] * (seed == 2)
        more = {"steering": Steering(0, banned, Budget(10 + seed, [7, 199]))} if seed else {}
        (answer,) = reference.generate([wish[0]], *wish[1:], **more)
        assert not seed or 199 in answer[: 12 + seed]
        yield *wish, more, answer


# A rank has two layers of four experts. Three fit its card, and the rest are pinned. Beside a GPU, which has
# the cores for four more processes, half of them are in files instead.
RECORD = 3 * 64 * 32 * 4

NOTE_ROUNDS = """
    from flashover.scheduler.scheduler import Scheduler
    record = Scheduler.record
    def note(self, result):
        flight = self._in_flight[0]
        with open({file!r}, "a") as file:
            for (sequence, _), row in zip(flight.owners, result.rows):
                if flight.prompt_tokens and sequence in flight.drafts:
                    print("all" if len(row.tokens) > flight.drafts[sequence] else "fewer", file=file)
        return record(self, result)
    Scheduler.record = note
"""


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_every_answer_is_that_of_the_request_alone(folder, device, tmp_path, in_children):
    in_children(NOTE_ROUNDS.format(file=str(noted := tmp_path / "beside prompts")), "scheduler")
    rng, events = random.Random(0), SimpleQueue()
    reference = Local(folder, speculative_tokens=0, enable_prefix_caching=False)
    wishes, answers, cached, cancelled = list(traffic(rng, 20, reference)), {}, {}, set()
    page = 64 * 2 * (2 * 32 + 8) * 4  # the last stage's: two attention layers, each with one key head on a rank
    tiers = {"expert_device_memory": 3 * RECORD, "expert_host_memory": (32 if device == "cpu" else 16) * RECORD}
    tiers["prefix_cache_dir"] = tmp_path / "prefixes"
    with Engine(folder, device=device, kv_cache_memory_bytes=PAGES * page, **LAYOUT, **TIGHT, **tiers) as engine:
        assert (engine._leader.status.plan["experts"]["file"] > 0) == (device != "cpu")
        assert engine.limits.pages == PAGES
        client, waiting, running = engine._frontend.client, list(enumerate(wishes)), set()
        while waiting or running:
            if waiting and (not running or 0 < len(waiting) < CROWD or (len(waiting) > CROWD and rng.random() < 0.12)):
                id, (prompt, count, sampling, more, _) = waiting.pop(0)
                client.submit([Request(id, prompt, count, sampling, **more)], events.put)
                running.add(id)
                answers[id] = []
            elif waiting and rng.random() < 0.02:
                cancelled.add(id := rng.choice(sorted(running)))
                client.abort([id])
                running.remove(id)
            elif (update := events.get(timeout=300)).id in running:
                answers[update.id] += update.tokens
                cached.setdefault(update.id, update.cached)
                running -= {update.id} if update.finish else set()

        # The scheduler audits every page, slot and snapshot when it falls idle, and stops the engine on a fault.
        use = engine._report().experts
        assert 0 < use.misses < use.choices
        eventually(lambda: engine._leader.status.experts == use)
        load = eventually(lambda: not client.load.running and not client.load.waiting and client.load)
        client.check()
    assert load.pages_used == 0 < load.pages_cached <= PAGES
    assert min(load.cached_tokens, load.accepted, load.drafted - load.accepted, len(cancelled)) > 0
    assert min(load.parked, load.fetched_tokens, load.loaded_tokens) > 0, load
    assert set(noted.read_text().split()) == {"all", "fewer"}, "of the drafts that were verified beside prompts stood"
    ends = [prompt + answer for prompt, *_, answer in wishes if len(answer) > 2]
    assert any(wishes[id][0][:count] in (end, end[:-1]) for id, count in cached.items() for end in ends)
    for id, (*_, expected) in enumerate(wishes):
        assert answers[id] == (expected[: len(answers[id])] if id in cancelled else expected), id
