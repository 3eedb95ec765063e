import random
from collections import defaultdict

import pytest

from flashover.scheduler.pool import Pool
from flashover.wire.requests import Load, Request
from tests.paces import fix_pace
from tests.scheduler.fake_runner import POISON, VOCABULARY, alone, score
from tests.scheduler.rig import Rig, request


@pytest.mark.parametrize(
    "limits, sizes, table",
    [
        pytest.param({}, [(3, 1)], ["0:3*"], id="no step past max_tokens"),
        pytest.param({}, [(19, 3)], ["0:8", "0:8", "0:3*", "0:1*", "0:1*"], id="a long prompt is chunked"),
        pytest.param({}, [(3, 2), (4, 2)], ["0:3* 1:4*", "0:1* 1:1*"], id="prompts share a step"),
        pytest.param({}, [(2, 4), (17, 1)], ["0:2* 1:6", "0:1* 1:7", "0:1* 1:4*", "0:1*"], id="decoding goes on"),
        pytest.param({"slots": 1}, [(2, 2), (3, 1)], ["0:2*", "0:1*", "0:3*"], id="a slot is reused with no gap"),
        pytest.param(
            {"pages": 3, "max_model_len": 12},
            [(7, 2), (7, 1), (1, 1)],
            ["0:7* 1:1*", "0:1*", "0:7*"],
            id="a short request passes one that waits for pages",
        ),
        pytest.param(
            {"stages": 2},
            [(2, 3)] * 4,
            ["0:2* 1:2* 2:2* 3:2*", "0:1* 1:1*", "2:1* 3:1*", "0:1* 1:1*", "2:1*", "3:1*"],
            id="two stages decode two batches, dealt again as sequences end",
        ),
        pytest.param(
            {"stages": 3},
            [(2, 2)] * 4,
            ["0:2* 1:2* 2:2* 3:2*", "0:1* 1:1*", "2:1*", "3:1*"],
            id="every stage gets a batch",
        ),
        pytest.param(
            {"stages": 2},
            [(2, 3), (30, 1)],
            ["0:2* 1:6", "1:8", "1:8", "0:1* 1:7", "1:1*", "0:1*"],
            id="chunks go on while a token is awaited",
        ),
    ],
)
def test_plans(limits, sizes, table):
    requests = [request(id, *size) for id, size in enumerate(sizes)]
    rig = Rig(**limits).add(*requests).drain()
    assert rig.table() == table
    assert [rig.answer(each) for each in requests] == [alone(each) for each in requests]


def test_two_steps_stay_in_flight():
    rig = Rig().add(request(0, 3, 10))
    for _ in range(8):
        assert len(rig.results) == 2
        rig.step()


def simulate(rig, arrivals):
    """Run a pipeline in which a step takes one tick on each stage. Return each tick's steps, by stage."""
    stages, ticks, entered = [None] * rig.scheduler.limits.stages, [], 0
    while rig.results or len(ticks) <= max(arrivals):
        rig.add(*arrivals.get(len(ticks), ()))
        stages = [rig.plans[entered] if entered < len(rig.plans) else None, *stages[:-1]]
        entered += stages[0] is not None
        ticks.append(stages)
        if stages[-1]:
            rig.step()
    return ticks


@pytest.mark.parametrize("stages", [2, 3, 4])
def test_every_stage_works_through_a_long_prefill(stages):
    ticks = simulate(Rig(pages=64, max_model_len=256, stages=stages), {0: [request(0, 240, 1)]})
    assert len(ticks) == 30 + stages - 1
    assert all(all(tick) for tick in ticks[stages - 1 : 30])


@pytest.mark.parametrize("gap", [0, 1, 3])
@pytest.mark.parametrize("stages, sequences", [(2, 2), (2, 7), (3, 4), (3, 9), (4, 6)])
def test_every_stage_works_under_concurrent_decoding(stages, sequences, gap):
    rig, arrivals = Rig(9, 9 * 32, max_model_len=128, step_tokens=32, stages=stages), defaultdict(list)
    for id in range(sequences):
        arrivals[id * gap].append(request(id, 3, 100))
    steady = simulate(rig, arrivals)[50:150]
    assert all(all(tick) for tick in steady)
    for tick in steady:
        assert sorted(row.slot for plan in tick for row in plan.rows) == list(range(sequences))
        assert max(len(plan.rows) for plan in tick) == -(-sequences // stages)


def test_a_page_is_taken_only_when_the_last_is_full():
    rig = Rig().add(request(0, 3, 7)).drain()
    assert [len(plan.rows[0].new_pages) for plan in rig.plans] == [1, 0, 1, 0, 0, 0, 1]


def test_the_token_in_flight_behind_a_stop_token_is_dropped():
    tokens, _ = alone(request(0, 5, 9))
    stopping, following = request(0, 5, 9, stop_tokens=frozenset({tokens[2]})), request(1, 4, 3)
    rig = Rig(slots=1).add(stopping, following).drain()
    assert rig.answer(stopping) == (tokens[:3], "stop")
    assert rig.answer(following) == alone(following)


def test_an_abort_frees_memory_with_steps_still_in_flight():
    running, queued, following = request(0, 9, 9), request(1, 9, 9), request(2, 9, 9)
    rig = Rig(slots=1).add(running, queued)
    assert rig.scheduler.load == Load(running=1, waiting=1, pages_used=3, reading=True)
    for id in 0, 1, 0, 77:
        rig.scheduler.remove(id)
    assert rig.scheduler.load == Load(reading=True)
    rig.add(following).drain()
    assert list(rig.updates) == [2]
    assert rig.answer(following) == alone(following)


def test_the_youngest_is_evicted_and_recomputed_from_all_its_tokens():
    old, young = request(0, 2, 14), request(1, 2, 14)
    rig = Rig(pages=4, max_model_len=16).add(old, young).drain()
    *_, again = (admission for plan in rig.plans for admission in plan.admissions)
    assert rig.scheduler.load.evictions == 1
    assert (again.tokens, again.prompt_length) == (young.prompt + alone(young)[0][:7], 2)
    assert [rig.answer(old), rig.answer(young)] == [alone(old), alone(young)]


def test_a_failed_row_fails_its_request_alone():
    healthy, poisoned = request(0, 3, 6), Request(1, [1, POISON] + [2] * 20, 6)
    rig = Rig().add(healthy, poisoned).drain()
    assert rig.answer(poisoned) == ([], "failed")
    assert rig.answer(healthy) == alone(healthy)


@pytest.mark.parametrize("held, complaint", [([0], "1 are lost and 0"), ([0, 1, 1], "0 are lost and 1 are counted")])
def test_the_audit_finds_a_leak_and_a_double_owner(held, complaint):
    pool = Pool("pages", 4)
    pool.audit(pool.take(2))
    with pytest.raises(AssertionError, match=complaint):
        pool.audit(held)


def run_random_traffic(seed, stages, features, hauls=False):
    rng = random.Random(seed)
    slots, page_size, context = rng.randint(1, 6), rng.choice([1, 2, 4, 8]), rng.randint(2, 60)
    pages = -(-context // page_size) + rng.choice([0, 0, 1, 3, 10])
    more = {"drafts": rng.choice([0, 1, 4]), "snapshots": rng.randint(0, 2), "host_snapshots": rng.randint(0, 5)}
    more |= {"snapshot_cells": rng.randint(1, 4), "step_cells": rng.choice([1, 99]), "lends_pages": rng.random() < 0.5}
    more["host_snapshots"] *= rng.choice([1, 1, 8])
    more["disk_cells"] = rng.choice([0, 12, 200]) * (more["host_snapshots"] > 1)
    step_tokens = slots + rng.choice([0, 1, 5, 40])
    more = more if features else {}
    rig = Rig(slots, pages, page_size, context, step_tokens, stages=stages, layers=5, **more)
    rig.cost = lambda plan: 0.3

    def set_pace():
        if hauls:
            fix_pace(rig.scheduler, rng.choice([1, 4, 32]), rng.choice([2, 9, 99]), 2, lambda: rng.choice([1, 1, 2, 5]))

    set_pace()
    requests, aborted, loads = [], set(), []
    for _ in range(300):
        action = rng.random()
        if action < 0.1:
            length = rng.randint(1, max(1, (context - 1) // rng.choice([1, 4])))
            prompt = [POISON if rng.random() < 0.005 else rng.randrange(VOCABULARY) for _ in range(length)]
            if requests and rng.random() < 0.7:
                earlier = rng.choice(requests[-rng.choice([4, 30]) :])
                start = (earlier.prompt + alone(earlier)[0])[: rng.choice([rng.randint(length // 2, length), length])]
                prompt[: len(start)] = start
            stops = frozenset(rng.sample(range(VOCABULARY), rng.choice([0, 0, 3])))
            count, scored = rng.randint(1, context - length), rng.random() < 0.3
            marks = sorted(rng.sample(range(length), min(length, rng.randint(0, 3))))
            requests.append(
                Request(len(requests), prompt, count, stop_tokens=stops, score_prompt=scored, boundaries=marks)
            )
            rig.add(requests[-1])
        elif action < 0.13 and requests:
            aborted.add(id := rng.choice(requests).id)
            rig.scheduler.remove(id)
            rig.feed()
        elif action < 0.135 and more.get("disk_cells"):
            aborted |= {each.id for each in requests if not any(update.finish for update in rig.updates[each.id])}
            loads.append(rig.scheduler.load)
            rig.restart()
            set_pace()
        elif action < 0.4 and rig.runner.jobs:
            rig.file(rng.randrange(len(rig.runner.jobs)), ok=rng.random() < 0.95)
        elif rig.results:
            rig.step()
    rig.drain()

    for each in requests:
        tokens, finish = rig.answer(each)
        if each.id in aborted:
            assert tokens == alone(each)[0][: len(tokens)]
        else:
            assert (tokens, finish) == alone(each)
        scores = [entry for update in rig.updates[each.id] for entry in update.prompt_scores]
        ends = range(2, len(each.prompt) + 1) if each.score_prompt and tokens else ()
        assert scores == [score(each.prompt[:end]) for end in ends]
    return [*loads, rig.scheduler.load], sum(bool(plan.leg) for plan in rig.plans)


@pytest.mark.slow
@pytest.mark.parametrize(
    "first_seed, stages, hauls",
    [(seed, stages, False) for seed, stages in ((0, 1), (100, 1), (200, 1), (300, 2), (400, 3), (500, 5))]
    + [(100, 1, True), (200, 1, True)],
)
@pytest.mark.parametrize("features", [False, True], ids=["plain", "with drafts and snapshots"])
def test_every_request_gets_the_answer_it_would_get_alone(first_seed, stages, hauls, features):
    runs = [run_random_traffic(seed, stages, features, hauls) for seed in range(first_seed, first_seed + 100)]
    loads = [load for own, _ in runs for load in own]
    assert not hauls or sum(legs for _, legs in runs) > 1000
    assert sum(load.evictions for load in loads) > 100
    if features:
        assert sum(load.cached_tokens for load in loads) > 1000
        assert (
            min(sum(getattr(load, name) for load in loads) for name in ("parked", "fetched_tokens", "loaded_tokens"))
            > 50
        )
        assert 1000 < sum(load.accepted for load in loads) < sum(load.drafted for load in loads)
