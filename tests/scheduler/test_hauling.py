"""Long prompts beside streams. The times are those of simple models of a card, and are no measurements."""

from itertools import pairwise

import pytest

from flashover.wire.requests import Request
from tests.paces import fix_pace
from tests.scheduler.fake_runner import alone
from tests.scheduler.rig import Rig, large, request

LAYERS = 48


def card(decode=0.0047, fixed=0.025, rate=31_000, link=0.0):
    """Every fourth layer attends, and takes twice as long. Only the first layer's experts come while nothing runs."""

    def layers(tokens, first, stop):
        own = [fixed + (0.8, 0.8, 0.8, 1.6)[layer % 4] * tokens / rate for layer in range(first, stop)]
        return (link + sum(max(link, each) for each in own[:-1]) + own[-1]) / LAYERS

    def cost(plan):
        tokens, leg = sum(row.count for row in plan.rows), plan.leg
        own = layers(tokens, 0, LAYERS) if tokens > 8 * len(plan.rows) else decode
        return own + (layers(leg.tokens, leg.first, leg.stop) if leg else 0)

    return cost


def streaming(cost, **more):
    rig = large(cost=cost, layers=LAYERS, snapshots=4, **more).add(request(0, 16, 5000))
    for _ in range(20):
        rig.step()
    return rig


def flow(cost, *lengths, **more):
    """Return the longest gap in any stream, and the share of their rate alone that the prompts keep."""
    requests = [request(id, length, 100) for id, length in enumerate(lengths, 1)]
    lone, rig = large(cost=cost, snapshots=4, **more).add(request(1, lengths[0], 1)).drain(), streaming(cost, **more)
    began = rig.now
    rig.add(*requests).drain()
    gap = max(later - sooner for times in rig.times.values() for sooner, later in pairwise(times))
    return gap, lone.now * len(lengths) / (max(rig.times[each.id][0] for each in requests) - began)


@pytest.mark.parametrize("step_tokens", [4096, 8192])
@pytest.mark.parametrize("lengths", [[65_536], [16_384] * 7, [9000], [20_011, 20_011]])
def test_gaps_stay_under_70_ms_while_prompts_keep_three_quarters_of_their_rate(lengths, step_tokens):
    gap, share = flow(card(), *lengths, step_tokens=step_tokens)
    assert gap < 0.07 and share > 0.75


def test_a_stream_does_not_wait_while_all_the_experts_cross_the_link():
    gap, share = flow(card(0.02, rate=6000, link=2.2), 65_536, step_tokens=16_384, pass_seconds=2.2)
    assert gap < 2.2 / 6 and share > 0.7


@pytest.mark.parametrize(
    "decode, more",
    [
        pytest.param(0.015, {}, id="legs would be as long as chunks"),
        pytest.param(0.005, {"stages": 2}, id="a pipeline"),
        pytest.param(0.005, {"rows_in_files": True}, id="a leg would wait for the disk"),
    ],
)
def test_chunks_stay_where_a_haul_gains_nothing(decode, more):
    rig = streaming(card(decode), **more).add(request(1, 30_000, 1)).drain()
    assert not any(plan.leg for plan in rig.plans)


def test_a_short_prompt_does_not_wait_for_a_haul_to_end():
    rig = streaming(card()).add(request(1, 65_536, 1))
    while not ((leg := rig.plans[-1].leg) and leg.rows and leg.tokens == 8192):
        rig.step()
    began = rig.now
    rig.add(request(2, 200, 1)).drain()
    assert rig.times[2][0] - began < 0.25


def test_short_prompts_without_end_cannot_stop_a_haul():
    rig, sent = streaming(card()).add(request(1, 30_000, 1)), 1
    while not rig.updates[1]:
        assert rig.now < 4
        rig.add(request(sent := sent + 1, 50, 1)).step()
    assert sum(bool(rig.updates[id]) for id in range(2, sent)) > 20


def test_tokens_are_counted_with_each_leg():
    rig, counts = streaming(card()).add(request(1, 30_000, 1)), []
    while not rig.updates[1]:
        counts.append(rig.scheduler.load.read_tokens)
        rig.step()
    assert rig.scheduler.load.read_tokens == 16 + 30_000
    assert max(later - sooner for sooner, later in pairwise(counts)) < 2000


def under_way(*requests, **more):
    """A stream, and the first leg of a haul that has four."""
    rig = Rig(**{"pages": 40, "max_model_len": 64, "step_tokens": 64, "layers": 4} | more)
    fix_pace(rig.scheduler, 8, haul_tokens=64)
    rig.add(requests[0]).step()
    rig.add(*requests[1:])
    while not rig.plans[-1].leg:
        rig.step()
    return rig


def test_a_request_that_leaves_keeps_its_slot_until_the_last_leg():
    stream, leaving, waiting = request(0, 3, 30), request(1, 40, 5), request(2, 40, 5)
    rig = under_way(stream, leaving, waiting, slots=2)
    rig.scheduler.remove(leaving.id)
    assert rig.scheduler.load.running == 1
    rig.drain()
    assert [rig.answer(each) for each in (stream, leaving, waiting)] == [alone(stream), ([], None), alone(waiting)]


def test_a_haul_ends_in_one_leg_once_no_stream_is_left():
    long = request(1, 40, 5)
    rig = under_way(request(0, 3, 30), long)
    rig.scheduler.remove(0)
    assert rig.drain().answer(long) == alone(long)
    assert [(plan.leg.first, plan.leg.stop) for plan in rig.plans if plan.leg] == [(0, 1), (1, 4)]


def test_the_same_prompt_waits_for_the_snapshot_of_a_haul():
    first = request(1, 40, 5)
    rig = under_way(request(0, 3, 30), first, snapshots=2).add(second := Request(2, first.prompt, 5)).drain()
    assert (rig.answer(second), rig.cached(second)) == (alone(second), 39)


@pytest.mark.parametrize("snapshots", [0, 2])
def test_an_eviction_waits_for_the_last_leg(snapshots):
    stream, long = request(0, 3, 40), request(1, 40, 5)
    rig = under_way(stream, long, pages=13, max_model_len=48, layers=12, snapshots=snapshots)
    while not rig.scheduler.load.evictions:
        rig.step()
    assert any(plan.leg and not plan.rows for plan in rig.plans)
    assert [rig.drain().answer(each) for each in (stream, long)] == [alone(stream), alone(long)]


def test_a_grammar_is_started_with_the_haul_and_its_masks_may_be_late():
    stream, long = request(0, 3, 30, grammar=b"stream"), request(1, 40, 5, grammar=b"long")
    rig = under_way(stream, long, drafts=2, lag=lambda seen: 0.02 * (seen % 3 == 2))
    assert b"long" in rig.spies
    assert [rig.drain().answer(each) for each in (stream, long)] == [alone(stream), alone(long)]
    assert any(masks.late for masks in rig.masks)


def test_hauls_end_once_decoding_has_become_slow():
    costs = [card()]
    rig = streaming(lambda plan: costs[-1](plan)).add(request(1, 200_000, 1))
    while not rig.plans[-1].leg:
        rig.step()
    costs.append(card(decode=0.03))
    began = rig.now
    while rig.now < began + 4:
        rig.step()
    assert not rig.updates[1] and rig.plans[-1].reading


@pytest.mark.parametrize("cause", ["a grammar", "a busy host", "a busy host, long ago"])
def test_slow_steps_that_are_over_do_not_lengthen_the_gaps(cause):
    costs = [card(decode=0.0047 if cause == "a grammar" else 0.02)]
    rig = large(cost=lambda plan: costs[-1](plan), layers=LAYERS, lag=lambda seen: 0.3)
    rig.add(request(9, 16, 30, grammar=b"slow" if cause == "a grammar" else None)).drain()
    costs.append(card())
    rig.now += 600 * ("long ago" in cause)
    settled = rig.now + (5 if cause == "a busy host" else 1)
    rig.add(request(0, 16, 900), request(1, 250_000, 1)).drain()
    assert rig.times[1][0] > settled + 2
    assert max(later - sooner for sooner, later in pairwise(rig.times[0]) if sooner > settled) < 0.07
