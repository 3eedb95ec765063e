import sys
from itertools import pairwise, product

import pytest

from flashover.plan.depth import depths, most_drafts
from flashover.scheduler.pace import Pace
from flashover.wire.requests import Request
from flashover.wire.steps import Limits
from tests.scheduler.fake_runner import alone
from tests.scheduler.rig import Rig, large, request


@pytest.mark.parametrize(
    "decode, fixed, rate, drafts",
    [
        pytest.param(0.006, 0.025, 21_000, 0, id="a fast card"),
        pytest.param(0.006, 0.025, 21_000, 4, id="with drafts"),
        pytest.param(0.02, 0.025, 3_000, 0, id="slow cards"),
    ],
)
def test_streams_keep_moving_while_long_prompts_are_read(decode, fixed, rate, drafts):
    def cost(plan):
        return (fixed + tokens_of(plan) / rate if plan.reading else decode) + 0.001 * plan.draft

    rig = large(cost=cost, drafts=drafts).add(request(0, 100, 5000))
    for _ in range(20):
        rig.step()
    began = rig.now
    rig.add(*(request(id, 65_536, 320) for id in range(1, 5))).drain()
    assert max(later - sooner for times in rig.times.values() for sooner, later in pairwise(times)) < 0.15
    lone = 4 * 8 * (fixed + 8192 / rate)
    assert lone / (max(times[0] for times in rig.times.values()) - began) > 0.7
    assert {plan.verify for plan in rig.plans[20:] if plan.reading} == {drafts}


def test_drafts_leave_prompts_half_of_a_small_step():
    rig = Rig(3, 99, max_model_len=99, step_tokens=10, drafts=4)
    requests = [request(0, 3, 60), request(1, 3, 60), request(2, 40, 5)]
    rig.add(*requests).drain()
    assert [rig.answer(each) for each in requests] == [alone(each) for each in requests]
    assert rig.table().count("0:3* 1:3* 2:4") >= 8


@pytest.mark.parametrize("drafts", [0, 4])
def test_prompts_keep_two_thirds_of_the_time_on_cards_that_decode_slowly(drafts):
    rig = large(cost=lambda plan: 0.1 + sum(row.count for row in plan.rows[len(plan.round) :]) / 3000, drafts=drafts)
    rig.add(request(0, 100, 5000))
    for _ in range(40):
        rig.step()
    began = rig.now
    rig.add(request(1, 30_000, 1)).drain()
    assert 30_000 / 3000 / (rig.times[1][0] - began) > 0.6


def flow(cost):
    """Return the longest gap, the seconds to read one 64K prompt and the sizes of its steps, after another alone."""
    rig = large(cost=lambda plan: 0.005 if all(row.count == 1 for row in plan.rows) else cost(tokens_of(plan)))
    rig.add(request(0, 65_536, 1)).drain().add(request(1, 16, 4000))
    for _ in range(3):
        rig.step()
    began, first = rig.now, len(rig.plans)
    rig.add(request(2, 65_536, 1)).drain()
    gap = max(later - sooner for sooner, later in pairwise(rig.times[1]))
    return gap, rig.times[2][0] - began, {tokens_of(plan) for plan in rig.plans[first:]}


def tokens_of(plan):
    return sum(row.count for row in plan.rows)


def test_the_first_paced_prompt_is_fast_though_each_new_size_of_step_costs_time():
    met = set()

    def cost(tokens):
        new = tokens not in met
        met.add(tokens)
        return max(0.07 + 0.035 * new, 0.03 + tokens / 23_000)

    gap, seconds, sizes = flow(cost)
    assert gap < 0.15 and len(sizes) < 8
    assert 8 * cost(8192) / seconds > 0.7


def test_a_paced_step_has_one_of_eight_sizes_to_a_doubling_whatever_the_streams_add():
    pace = Pace(Limits(1, 1, 1, 1, 8192))
    sizes = {eighths << power for power in range(10) for eighths in range(8, 16)}
    for pace.tokens, streams in product(range(32, 4096, 5), (1, 7, 32, 64, 500)):
        assert 0.75 * pace.tokens < pace.budget(streams) <= pace.tokens
        assert streams > pace.tokens or streams + pace.budget(streams) in sizes


def test_a_host_that_is_slow_to_launch_does_not_shrink_the_steps_to_nothing():
    gap, seconds, _ = flow(lambda tokens: max(0.16, 0.03 + tokens / 23_000))
    assert gap < 0.26 and seconds < 10


def test_steps_that_wait_for_their_experts_are_soon_large():
    rig = large(cost=lambda plan: max(1, tokens_of(plan) / 20_000) if plan.reading else 0.02, pass_seconds=1)
    rig.add(request(0, 16, 4000)).step()
    rig.add(request(1, 65_536, 1)).drain()
    assert 8 / rig.times[1][0] > 0.6  # alone, it takes eight steps of a second


def test_a_request_that_runs_alone_is_cut_alike_however_long_steps_take():
    tables = [
        large(cost=lambda _, s=seconds: s, drafts=4).add(request(0, 30_000, 9)).drain().table() for seconds in (1e-3, 5)
    ]
    assert tables[0] == tables[1]
    assert tables[0][:4] == ["0:8192"] * 3 + ["0:5424*"]


def test_a_step_that_is_long_for_its_copies_does_not_shrink_the_next_ones():
    def cost(plan):
        return 0.005 + tokens_of(plan) / 20_000 + 0.3 * any(len(copy.pages) > 99 for copy in plan.beside)

    rig = large(cost=cost, pages=2000, host_snapshots=400, snapshot_cells=32, step_cells=128)
    rig.add(request(0, 100, 5000), request(1, 64_000, 1))
    while not rig.updates[1]:
        rig.step()
    tokens = rig.scheduler._pace.tokens
    rig.add(request(2, 9000, 1))
    while not rig.updates[2]:
        rig.step()
        assert rig.scheduler._pace.tokens > 0.9 * tokens
    assert any(cost(plan) > 0.3 and tokens_of(plan) > 1 for plan in rig.plans)


def test_a_short_prompt_passes_a_long_one():
    rig = large().add(request(0, 200_000, 1))
    rig.add(request(1, 500, 1)).drain()
    assert [row.count for row in rig.plans[2].rows] == [8192 - 500, 500]


@pytest.mark.parametrize("pages", [6000, 1000], ids=["for steps", "for pages"])
def test_short_prompts_without_end_cannot_starve_a_long_one(pages):
    rig, sent = large(pages=pages, slots=64), 0
    rig.add(*(request(-id, 1000, 3) for id in range(1, 20)), request(0, 60_000, 1))
    while not rig.updates[0]:
        assert len(rig.plans) < 45
        rig.add(*(request(sent := sent + 1, 1000, 3) for _ in range(10)))
        rig.step()
        rig.scheduler._pace.tokens = 8192
    assert any(rig.updates[id] for id in range(1, sent))


def test_depth_falls_as_load_rises():
    deepest = {size: max(set(own) - {most_drafts(4)}) for size, own in depths(64, 8192, 4).items()}  # of the MTP layer
    assert deepest == {1: 4, 2: 4, 3: 4, 4: 4, 6: 4, 8: 4, 12: 4, 16: 3, 24: 1, 32: 1, 48: 0, 64: 0}
    rig = Rig(40, 800, max_model_len=80, step_tokens=256, drafts=4)
    requests = [request(id, 3, 10 + 3 * id // 2) for id in range(40)]
    rig.add(*requests).drain()
    assert [rig.answer(each) for each in requests] == [alone(each) for each in requests]
    assert {plan.verify for plan in rig.plans if len(plan.rows) - plan.reading > 32} == {0}
    assert {plan.verify for plan in rig.plans if len(plan.rows) <= 8} == {4}


def lines_in_a_step(context, queue):
    """Lines of Python, which unlike seconds do not vary from run to run."""
    rig = large(slots=9, pages=8 * (context // 64 + 2), snapshots=4, drafts=4)
    rig.add(*(request(id, context, 100) for id in range(8)))
    while len(rig.updates) < 8 and rig.scheduler.load.running:
        rig.scheduler._pace.tokens = 8192
        rig.step()
    rig.add(*(Request(100 + id, [id % 40] * context, 9) for id in range(queue)))
    rig.step()
    lines = 0

    def count(frame, event, _):
        nonlocal lines
        lines += "flashover" in frame.f_code.co_filename
        return count

    before = sys.gettrace()
    sys.settrace(count)
    for _ in range(5):
        rig.step()
    sys.settrace(before)
    assert (rig.scheduler.load.running, rig.scheduler.load.waiting) == (8, queue)
    return lines


def test_a_step_costs_the_same_with_ten_times_the_context_and_the_queue():
    assert lines_in_a_step(64_000, 400) < 1.1 * lines_in_a_step(6_400, 40)
